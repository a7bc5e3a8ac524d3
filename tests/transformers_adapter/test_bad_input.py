"""What would defeat the promise stops, with the cause and the fix."""

import importlib
import os
import sys

import pytest
import torch
from torch.utils.data import WeightedRandomSampler
from transformers import (
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_linear_schedule_with_warmup,
)

from samestep import SamestepWarning
from samestep.errors import InputError
from samestep.transformers import SameStepTrainer
from tests.reference import CLASS_WEIGHTS, sentences
from tests.transformers_adapter.support import Tagger, records, tagging_trainer, targets

DATA = sentences(30)


class Weighted(SameStepTrainer):
    def _get_train_sampler(self, dataset=None):
        return WeightedRandomSampler([1.0] * 30, 30, replacement=False)


class OwnBatches(SameStepTrainer):
    def get_batch_samples(self, *args):
        return super().get_batch_samples(*args)


class OwnEvaluation(Trainer):
    def evaluation_loop(self, *args, **kwargs):
        return super().evaluation_loop(*args, **kwargs)


class MixedIn(SameStepTrainer, OwnEvaluation):
    pass


class Logs(SameStepTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        self.log({"rows": len(inputs["labels"])})
        return super().compute_loss(model, inputs, **kwargs)


class Gathers(SameStepTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        self.accelerator.gather_for_metrics(inputs["labels"].float().std())
        return super().compute_loss(model, inputs, **kwargs)


def summed(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs["logits"].mT, labels, reduction="sum")


class EndsEpoch(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = True


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ({"gradient_accumulation_steps": 4}, {}, "Remove it; `batch_size=12`"),
        ({}, {"batch_size": None}, r"Pass `batch_size` \(3 is"),
        ({}, {"batch_tokens": 50}, "exactly one of"),
        ({"train_sampling_strategy": "group_by_length"}, {}, "LengthGroupedSampler.*`lengths`"),
        ({"train_sampling_strategy": "batch_rebalance"}, {}, "BatchRebalanceSampler.*`lengths`"),
        ({}, {"kind": Weighted}, "WeightedRandomSampler.*`sampling_weights`"),
        ({}, {"kind": OwnBatches}, "OwnBatches overrides `get_batch_samples`.*`count`"),
        ({}, {"kind": MixedIn}, "OwnEvaluation overrides `evaluation_loop`.*never run"),
        ({}, {"compute_loss_func": summed}, "wrong count .`summed`.*sum must not"),
        ({"optim": "lomo"}, {}, "during each backward pass"),
        ({"dataloader_drop_last": True}, {"tail": "carry"}, "contradict `dataloader_drop_last`"),
        ({"max_steps": 3}, {"epochs": 2}, "contradict `max_steps`"),
        ({}, {"epochs": 1}, "contradict `num_train_epochs`"),
        ({}, {"count": 3}, "Pass a function"),
        ({}, {"count": lambda batch: batch["labels"] != -100}, "Return one number"),
        ({}, {"count": None}, "wrong count .`forward`"),
        ({}, {"count": None, "audit": False}, "would depend on the layout. Pass `count`"),
        ({}, {"weighted": True, "count": targets}, "if classes are weighted"),
        ({}, {"micro_tokens": 20}, "needs each sample's length"),
        ({}, {"lengths": [3]}, "1 entries"),
        ({}, {"callbacks": [EndsEpoch()]}, "cannot skip steps"),
    ],
)
def test_refusals(tmp_path, args, keywords, message):
    with pytest.raises(InputError, match=message):
        tagging_trainer(tmp_path, DATA, args, **keywords).train()


@pytest.mark.parametrize(
    "args",
    [
        {"ignore_data_skip": True},
        {"average_tokens_across_devices": False},
    ],
)
def test_unused_settings_are_named(tmp_path, args):
    with pytest.warns(SamestepWarning, match=next(iter(args))):
        tagging_trainer(tmp_path, DATA, args)


def test_a_replaced_per_device_size_is_named(tmp_path):
    with pytest.warns(SamestepWarning, match="per_device_train_batch_size=3` is not used"):
        tagging_trainer(tmp_path, DATA, {"max_steps": 1}, micro_batch=5).train()


def test_generation_needs_the_seq2seq_trainer(tmp_path):
    args = Seq2SeqTrainingArguments(tmp_path, use_cpu=True, predict_with_generate=True)
    with pytest.raises(InputError, match=r"Both\(SameStepTrainer, Seq2SeqTrainer\)"):
        SameStepTrainer(Tagger(), args, batch_size=4)


def test_logging_a_micro_batch_is_refused(tmp_path):
    whole = {"max_steps": 1, "per_device_train_batch_size": 12}
    tagging_trainer(tmp_path, DATA, whole, kind=Logs).train()
    with pytest.raises(InputError, match=r"`log` was called inside `compute_loss`.* 4 micro"):
        tagging_trainer(tmp_path, DATA, {"max_steps": 1}, kind=Logs).train()


def test_a_schedule_sized_by_the_loader_is_named(tmp_path):
    trainer = tagging_trainer(tmp_path, DATA, {"num_train_epochs": 1})
    total = len(trainer.get_train_dataloader())
    trainer.lr_scheduler = get_linear_schedule_with_warmup(trainer.optimizer, 2, total)
    trainer.create_scheduler = lambda num_training_steps: None
    with pytest.warns(SamestepWarning, match="made for 10 steps, but the run has 3"):
        trainer.train()


def test_a_doubtful_default_count_is_named(tmp_path):
    def halved(module, inputs, output):
        return {"loss": output["loss"].nan_to_num() / 2}

    trainer = tagging_trainer(tmp_path, DATA, {"max_steps": 1}, count=None, audit=False)
    trainer.model.register_forward_hook(halved)
    with pytest.warns(SamestepWarning, match="taken to be a mean over samples"):
        trainer.train()


def test_the_default_count_suits_targets_of_equal_number(tmp_path):
    data = [(words[:1].repeat(3), torch.tensor([0, 1, 2])) for words, _ in DATA]
    default = tagging_trainer(tmp_path, data, count=None, micro_batch=5)
    default.model.weights = CLASS_WEIGHTS
    counted = tagging_trainer(tmp_path, data, weighted=True)
    assert default.train().training_loss == pytest.approx(counted.train().training_loss, rel=1e-12)


def fail_on_last_rank(folder):
    def count(batch):
        if os.environ["RANK"] == "1":
            raise KeyError("a typo")
        return targets(batch)

    tagging_trainer(folder, DATA, count=count).train()


def gather_in_the_loss(folder):
    tagging_trainer(folder, DATA, kind=Gathers).train()


def miscount(folder):
    tagging_trainer(folder, DATA, count=None).train()


def differ(folder):
    tagging_trainer(folder, DATA[torch.distributed.get_rank() :]).train()


def train_unaware(folder):
    args = TrainingArguments(folder, use_cpu=True)
    SameStepTrainer(Tagger(), args, train_dataset=records(DATA), batch_size=4).train()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fail_on_last_rank, "a typo"),
        (gather_in_the_loss, "no sum, mean or extreme"),
        (miscount, "wrong count"),
        (differ, "ranks differ"),
        (train_unaware, "use_cpu=True"),
    ],
)
def test_every_rank_stops(ranks, tmp_path, function, message):
    for error in ranks.errors(2, function, tmp_path):
        assert message in str(error)


@pytest.mark.parametrize("missing", ["transformers", "accelerate"])
def test_a_missing_extra_names_the_install_command(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, "samestep.transformers")
    with pytest.raises(ImportError, match=r'pip install "\.\[transformers\]"'):
        importlib.import_module("samestep.transformers")
