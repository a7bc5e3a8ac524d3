"""Each trial of `hyperparameter_search` against a run that is made with its values."""

import pytest
import transformers

from tests.transformers_adapter.test_search import search
from tests.trl_adapter.support import model, trainer_of

LORA = {"peft": ("LoraConfig", {"r": 2, "target_modules": ["q_proj", "v_proj"]})}
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 1}
SHORT = {"eval_strategy": "no", "num_train_epochs": 1}


@pytest.mark.parametrize(
    ("method", "case", "second"),
    [
        ("SFT", LORA, {"seed": 3, "max_length": 6}),
        ("DPO", MOVING, {"beta": 0.5, "learning_rate": 0.02}),
    ],
)
def test_each_trial_is_the_run_with_its_values(tmp_path, method, case, second):
    trials, expected = [{"batch_size": 4}, {"batch_size": 6, **second}, {}], []
    for values in map(dict, trials):
        size = values.pop("batch_size", 7)
        trainer = trainer_of(tmp_path, method, case | SHORT | values, 3, batch_size=size)
        trainer.train()
        expected.append(trainer.evaluate()["eval_loss"])

    class Counting(transformers.TrainerCallback):
        runs = 0

        def on_train_end(self, *_, **__):
            self.runs += 1

    trainer = trainer_of(tmp_path, method, case | SHORT, 3, model=None, model_init=lambda: model())
    trainer.add_callback(counting := Counting())
    assert search(trainer, trials)[1] == expected
    assert len(set(expected)) == counting.runs == 3
