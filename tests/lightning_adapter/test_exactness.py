"""Weights, logs, intervals and resumes against the whole-batch float64 loop."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LearningRateMonitor, ModelCheckpoint

from samestep import Plan
from samestep.errors import CheckpointError
from tests import reference
from tests.lightning_adapter.fitting import (
    Tagging,
    assert_curve,
    column,
    fit,
    loader,
    on,
)
from tests.reference import CLASS_WEIGHTS, assert_close, lengths_of, sentences
from tests.tagging import steps_of

pytestmark = pytest.mark.filterwarnings("ignore:.*has no targets at all")

VALIDATION = sentences(23, seed=1)


def epoch_means(data, steps, rows, ends, weights):
    """{the epoch's last step: the mean over its targets}"""
    count, means, start = Tagging(weights).count, {}, 0
    counts = [float(count(reference.pad([data[i] for i in step]))) for step in steps]
    for end in ends:
        pairs = [(rows[n]["loss"], counts[n]) for n in range(start, end) if counts[n]]
        means[end] = math.fsum(v * c for v, c in pairs) / math.fsum(c for _, c in pairs)
        start = end
    return means


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize(
    ("size", "weights"), [(103, None), (99, CLASS_WEIGHTS), (97, CLASS_WEIGHTS), (97, None)]
)
def test_matches_the_whole_batch_loop(ranks, processes, size, weights):
    data = sentences(size)
    cut = {"lengths": lengths_of(data)} if size == 99 else {}

    def run():
        return fit(
            Tagging(weights),
            loader(data, shuffle=True),
            {"batch_size": 12, **cut},
            val=loader(VALIDATION, 1 if size == 97 else 4),
            max_epochs=2,
            gradient_clip_val=0.5,
            callbacks=[LearningRateMonitor()],
        )

    steps = steps_of(Plan(size, batch_size=12, epochs=2))
    expected, rows = reference.train(
        data, steps, weights=weights, clip_norm=0.5, validation=VALIDATION
    )
    for state, curves in on(ranks, processes, run):
        assert_close(state, expected)
        assert_curve(curves["loss_step"], column(rows, "loss"))
        assert_curve(curves["lr-SGD"], column(rows, "lr"))
        assert_curve(curves["val_loss"], column(rows, "validation", every=9))
        assert_curve(curves["loss_epoch"], epoch_means(data, steps, rows, [9, 18], weights))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_step_with_no_targets_moves_neither_weights_nor_schedule(ranks, processes):
    data = sentences(9)  # The last is wholly masked, and makes a step of its own.

    def run():
        return fit(Tagging(), loader(data), {"batch_size": 4}, max_epochs=2)

    steps = steps_of(Plan(9, batch_size=4, epochs=2, shuffle=False))
    expected, rows = reference.train(data, steps)
    assert math.isnan(rows[2]["loss"])
    for state, curves in on(ranks, processes, run):
        assert_close(state, expected)
        assert_curve(curves["loss_step"], column(rows, "loss"))
        assert_curve(curves["loss_epoch"], epoch_means(data, steps, rows, [3, 6], None))


DATA = sentences(41)
BUDGETS = {"samples": {"batch_size": 9}, "tokens": {"batch_tokens": 64}}


class Epochs(Callback):
    def __init__(self):
        self.starts = []

    def on_train_epoch_start(self, trainer, module):
        self.starts.append((trainer.global_step, trainer.num_training_batches))


@pytest.mark.parametrize("limit", [{"steps": 17}, {"epochs": 4}])
@pytest.mark.parametrize("tail", ["flush", "carry", "drop"])
@pytest.mark.parametrize("budget", BUDGETS)
def test_intervals_count_steps(tmp_path, budget, tail, limit):
    options = BUDGETS[budget] | {"lengths": lengths_of(DATA), "tail": tail, "seed": 3}
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    epochs = Epochs()
    state, curves = fit(
        Tagging(),
        loader(DATA, 5, shuffle=True),
        options,
        val=loader(VALIDATION, 12),
        val_check_interval=7,
        callbacks=[saver, epochs],
        **{f"max_{name}": value for name, value in limit.items()},
    )
    plan = Plan(len(DATA), **options, **limit)
    expected, rows = reference.train(DATA, steps_of(plan), validation=VALIDATION)
    assert_close(state, expected)
    assert_curve(curves["val_loss"], column(rows, "validation", every=7))
    saved = {file.name for file in tmp_path.iterdir()}
    assert saved == {f"step={step}.ckpt" for step in range(4, plan.steps + 1, 4)}
    ends = [Plan(len(DATA), **options, epochs=n + 1).steps for n in range(len(epochs.starts))]
    assert epochs.starts == [(a, b - a) for a, b in zip([0, *ends], ends, strict=False)]


SAVERS = {
    "after a batch": {"every_n_train_steps": 1},
    "after validation": {"save_on_train_epoch_end": False},
    "after an epoch": {"save_on_train_epoch_end": True},
}


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 14}])
@pytest.mark.parametrize("saver", SAVERS)
def test_resumes_from_every_checkpoint(tmp_path, saver, limit):
    options = {"batch_size": 9, "tail": "carry"}

    def run(micro_batch, **more):
        train, val = loader(DATA, micro_batch, shuffle=True), loader(VALIDATION, 23)
        return fit(Tagging(), train, options, val=val, val_check_interval=2, **limit, **more)

    callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **SAVERS[saver])
    run(9, callbacks=[callback])
    plan = Plan(len(DATA), **options, **{name[4:]: value for name, value in limit.items()})
    steps = steps_of(plan)
    expected, rows = reference.train(DATA, steps, validation=VALIDATION)
    means = epoch_means(DATA, steps, rows, [5, 10, 14], None)
    files = {int(file.stem[5:]): file for file in tmp_path.iterdir()}
    assert 10 in files
    for done in files.keys() & {4, 5, 7, 10}:
        state, curves = run(5, resume=files[done])
        assert_close(state, expected)
        assert_curve(curves["loss_step"], column(rows, "loss", after=done))
        # What was still due at the save is made up.
        validated, ended = done - (saver == "after a batch"), done - (saver != "after an epoch")
        assert_curve(curves["val_loss"], column(rows, "validation", every=2, after=validated))
        assert_curve(curves["loss_epoch"], {end: means[end] for end in means if end > ended})


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_resumes_mid_epoch_on_another_layout(ranks, tmp_path, before, after):
    options = {"batch_tokens": 64, "lengths": lengths_of(DATA), "tail": "carry"}

    def run(micro_batch, resume=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
        train = loader(DATA, micro_batch, shuffle=True)
        module = Tagging(CLASS_WEIGHTS)
        return fit(module, train, options, max_epochs=3, callbacks=[saver], resume=resume)

    on(ranks, before, run, 2)
    steps = steps_of(Plan(len(DATA), **options, epochs=3))
    expected, rows = reference.train(DATA, steps, weights=CLASS_WEIGHTS)
    for state, curves in on(ranks, after, run, 5, tmp_path / "step=7.ckpt"):
        assert_close(state, expected)
        assert_curve(curves["loss_step"], column(rows, "loss", after=7))


class Noisy(Tagging):
    def loss(self, batch):
        return super().loss(batch) * (1 + torch.rand(()))

    def configure_optimizers(self):
        optimizer = reference.sgd(self.net)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def test_a_run_stopped_mid_epoch_goes_on_with_its_noise_and_epoch_schedule(tmp_path):
    def run(**options):
        module = Noisy()
        state, _ = fit(module, loader(DATA, shuffle=True), {"batch_size": 9}, **options)
        return module.trainer, state

    run(max_steps=7)[0].save_checkpoint(tmp_path / "stopped.ckpt")
    trainer, state = run(max_epochs=2, resume=tmp_path / "stopped.ckpt")
    assert trainer.global_step == 10
    assert_close(state, run(max_epochs=2)[1], 0)
    with pytest.raises(CheckpointError, match="batch_size was 9, now 8"):
        fit(Noisy(), loader(DATA), {"batch_size": 8}, resume=tmp_path / "stopped.ckpt")
