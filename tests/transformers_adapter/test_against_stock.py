"""Ordinary fine-tuning, against the stock Trainer on one process with whole steps as batches."""

import pytest
import torch
import transformers

from samestep.transformers import SameStepTrainer
from tests.reference import assert_close, sentences
from tests.transformers_adapter.support import arguments, collate, logged, quiet, records
from tests.transformers_adapter.test_language_models import SIZES

DATA = records(sentences(43))
SETTINGS = {
    "train_sampling_strategy": "sequential",
    "optim": "sgd",
    "learning_rate": 0.5,
    "warmup_steps": 0.3,
    "lr_scheduler_type": "cosine",
    "max_grad_norm": 0.5,
    "logging_steps": 2,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "load_best_model_at_end": True,
    "metric_for_best_model": "accuracy",
}


def accuracy(prediction):
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right[prediction.label_ids != -100].mean()}


def fine_tune(folder, head, rows, kind, **keywords):
    def collate_for_head(samples):
        batch = collate(samples)
        batch["attention_mask"] = batch["input_ids"] != 0
        return batch | ({"labels": batch["input_ids"][:, 0] % 4} if head == "Sequence" else {})

    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**SIZES, **rates, num_labels=4)
    model = getattr(transformers, f"BertFor{head}Classification")(config).double()
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    args, data = arguments(folder, **SETTINGS, **sizes), (DATA[:32], DATA[32:])
    trainer = quiet(
        kind(model, args, collate_for_head, *data, compute_metrics=accuracy, **keywords)
    )
    trainer.train()
    names = ("loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "eval_accuracy")
    return model.state_dict(), {name: logged(trainer, name) for name in names}


@pytest.mark.parametrize("head", ["Sequence", "Token"])
def test_a_classifier_needs_no_count(ranks, tmp_path, head):
    [expected] = ranks(1, fine_tune, tmp_path / "stock", head, 12, transformers.Trainer)
    for run in ranks(2, fine_tune, tmp_path / "ours", head, 4, SameStepTrainer, batch_size=12):
        # The stock Trainer adds its losses in float32.
        assert_close(run, expected, 1e-6)


class OwnClipping(transformers.Trainer):
    def _clip_grad_norm(self, model):
        self.model.classifier.weight.grad.data.mul_(7)
        return super()._clip_grad_norm(model)


@pytest.mark.parametrize("bases", [(OwnClipping, SameStepTrainer), (SameStepTrainer, OwnClipping)])
def test_a_subclass_that_clips_gets_the_unclipped_gradient(ranks, tmp_path, bases):
    [expected] = ranks(1, fine_tune, tmp_path / "stock", "Token", 12, OwnClipping)
    kind = type("Both", bases, {})
    [run] = ranks(1, fine_tune, tmp_path / "ours", "Token", 4, kind, batch_size=12)
    assert_close(run, expected, 1e-6)


class Unfreezing(transformers.Trainer):
    def compute_loss(self, model, *args, **kwargs):
        self.model.classifier.requires_grad_(self.state.global_step != 1)
        return super().compute_loss(model, *args, **kwargs)


def test_a_loss_that_freezes_and_unfreezes(ranks, tmp_path):
    [expected] = ranks(1, fine_tune, tmp_path / "stock", "Sequence", 12, Unfreezing)
    kind = type("Both", (Unfreezing, SameStepTrainer), {})
    for run in ranks(2, fine_tune, tmp_path / "ours", "Sequence", 4, kind, batch_size=12):
        assert_close(run, expected, 1e-6)
