"""What the trainers assume of the installed TRL."""

import inspect
import re

import pytest
from trl import DPOTrainer, SFTTrainer

from samestep import SamestepError
from samestep.trl import compat
from tests.trl_adapter.support import trainer_of


def test_every_loss_of_dpo_is_known():
    kinds = set(re.findall(r'loss_type == "(\w+)"', inspect.getsource(DPOTrainer)))
    assert "sigmoid" in kinds
    assert kinds <= {*compat.PAIR_LOSSES, *compat.SORTING_LOSSES, compat.TOKEN_LOSS}


@pytest.mark.parametrize("kind", [SFTTrainer, DPOTrainer])
def test_their_training_step_only_offloads(kind):
    _, *body = map(str.strip, inspect.getsource(kind.training_step).strip().splitlines())
    assert body == [
        "with self.maybe_activation_offload_context:",
        "return super().training_step(*args, **kwargs)",
    ]


def test_a_missing_name_stops_the_start_and_names_the_version(tmp_path, monkeypatch):
    stock = DPOTrainer.__init__

    def renamed(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        self.weights_of_losses = vars(self).pop("loss_weights")

    monkeypatch.setattr(DPOTrainer, "__init__", renamed)
    with pytest.raises(SamestepError, match=r"TRL \d.* has no `loss_weights`"):
        trainer_of(tmp_path, "DPO", {}, 2)


def test_the_config_is_left_as_it_was_and_lengths_are_the_datas(tmp_path):
    trainer = trainer_of(tmp_path, "SFT", {"shuffle_dataset": True, "eval_strategy": "no"}, 2)
    assert list(trainer._lengths_of(trainer.train_dataset)) == [
        len(row["input_ids"]) for row in trainer.train_dataset
    ]
    config = trainer.args
    config.gradient_accumulation_steps = 4
    keywords = {"train_dataset": trainer.train_dataset, "batch_size": 7}
    type(trainer)(trainer.model, config, processing_class=trainer.processing_class, **keywords)
    assert config.gradient_accumulation_steps == 4
