"""Mixtures, ramps and weighted draws in Trainer, against the whole-batch loop."""

from types import SimpleNamespace

import pytest
from torch.utils.data import ConcatDataset, WeightedRandomSampler

from samestep import Plan, SamestepError
from samestep.transformers import SameStepTrainer
from tests import reference
from tests.tagging import steps_of
from tests.training.test_pretraining import PLANS, SENTENCES
from tests.transformers_adapter.support import logged, records, tagging_trainer

CASES = PLANS | {"dropped": PLANS["ramp"] | {"tail": "drop", "epochs": 3}}


class Weighted(SameStepTrainer):
    def _get_train_sampler(self, dataset=None):
        return WeightedRandomSampler(PLANS["draws"]["sampling_weights"], 9)


def trainer_of(options, folder, **args):
    options = {"batch_size": None, "seed": 0} | options
    del options["size"]
    args |= {"save_strategy": "steps", "save_steps": 1}
    for name, setting in {"epochs": "num_train_epochs", "steps": "max_steps"}.items():
        args |= {setting: options.pop(name)} if name in options else {}
    if options.pop("epoch_size", None):
        options |= {"sampling_weights": None, "kind": Weighted}
    trainer = tagging_trainer(folder, SENTENCES, args, **options)
    trainer.train_dataset = ConcatDataset([records(SENTENCES[:18]), records(SENTENCES[18:])])
    return trainer


def trained(options, folder, resume=None, **args):
    trainer = trainer_of(options, folder, **args)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    curves = {name: logged(trainer, name) for name in ("epoch", "mix/1/samples")}
    return dict(trainer.model.state_dict()), curves


@pytest.mark.parametrize("kind", CASES)
def test_a_resume_on_another_layout_matches_the_whole_batch_loop(ranks, tmp_path, kind):
    steps = steps_of(Plan(**CASES[kind]))
    expected, _ = reference.train(SENTENCES, steps)
    [(weights, curves)] = ranks(1, trained, CASES[kind], tmp_path)
    reference.assert_close(weights, expected)
    for weights, later in ranks(2, trained, CASES[kind], tmp_path, 4):
        reference.assert_close(weights, expected)
        assert later == curves
    if "mix" in CASES[kind]:
        small = [sum(index >= 18 for step in steps[:n] for index in step) for n in range(1, 10)]
        assert curves["mix/1/samples"] == [*small, small[-1]]
    else:
        assert curves["epoch"][-1] == CASES[kind]["epochs"]


def test_only_stages_that_are_still_to_come_may_change(tmp_path):
    trained(PLANS["samples"], tmp_path)
    changed = PLANS["samples"] | {"mix": {1: [7, 3], 5: [0, 1]}, "batch_size": {1: 2, 4: 7, 6: 3}}
    with pytest.raises(SamestepError, match=r"mix was .* differs at step 5"):
        trained(changed, tmp_path, 5)
    expected, _ = reference.train(SENTENCES, steps_of(Plan(**changed)))
    reference.assert_close(trained(changed, tmp_path, 4)[0], expected)


def test_a_mix_needs_a_concat_dataset_and_a_length_in_steps(tmp_path):
    trainer = trainer_of({"size": [18, 5], "mix": [1, 1], "batch_size": 4}, tmp_path)
    with pytest.raises(SamestepError, match="Set `max_steps`"):
        trainer.train()
    trainer.train_dataset = records(SENTENCES)
    with pytest.raises(SamestepError, match="parts of a ConcatDataset"):
        trainer.train()


def test_the_model_card_shows_a_ramp(tmp_path):
    trainer = trainer_of(PLANS["ramp"], tmp_path)
    trainer.model.config = SimpleNamespace()
    trainer.create_model_card()
    assert "- train_batch_size: {1: 2, 4: 7}" in (tmp_path / "README.md").read_text()
