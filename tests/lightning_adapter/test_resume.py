"""A resumed fit against an unbroken one."""

from collections import Counter

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

from samestep import SamestepWarning
from samestep.errors import CheckpointError
from tests.lightning_adapter.fitting import make_trainer, on

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware")

NUMBERS = torch.arange(10, dtype=torch.float64) / 10
COUNTED = (
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
)
HOOKS = (
    *COUNTED,
    "on_train_batch_start",
    "on_before_optimizer_step",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
)


class Module(L.LightningModule):
    """Its validation gets worse each time. Its history is part of its state."""

    def __init__(self, lr=0.1, decay=0.9, saves_in=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.mean, self.history = tm.MeanMetric(), []
        self.lr, self.decay, self.saves_in = lr, decay, saves_in

    def get_extra_state(self):
        return list(self.history)

    def set_extra_state(self, state):
        self.history = state

    def training_step(self, x, batch_idx):
        loss = (self.weight * x).square().mean()
        self.mean(x)
        self.log("loss", loss, on_epoch=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, x, batch_idx):
        self.log("val", float(self.global_step))

    def note(self, hook, *values):
        self.history.append((hook, self.global_step, self.current_epoch, *values))
        if self.saves_in == hook:
            self.saver.save(self.trainer)

    def on_train_epoch_start(self):
        self.note("on_train_epoch_start")

    def on_train_batch_end(self, outputs, _, batch_idx):
        self.log("late", outputs["loss"], on_step=False, on_epoch=True, sync_dist=True)
        self.note("on_train_batch_end", batch_idx, round(outputs["loss"].item(), 9))

    def on_validation_end(self):
        self.note("on_validation_end")

    def on_train_epoch_end(self):
        values = self.trainer.callback_metrics
        self.note("on_train_epoch_end", *(round(values[n].item(), 5) for n in sorted(values)))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        plateau = {"factor": 0.9, "patience": 0}
        return [optimizer], [
            StepLR(optimizer, 1, self.decay),
            {"scheduler": ReduceLROnPlateau(optimizer, **plateau), "monitor": "val"},
            {
                "scheduler": ReduceLROnPlateau(optimizer, "max", **plateau),
                "monitor": "loss_step",
                "interval": "step",
            },
        ]


class Saver(L.Callback):
    """Saves at every call of a hook, or fails at one."""

    def __init__(self, folder, hook=None, fails_at=None):
        self.folder, self.hook, self.fails_at, self.paths = folder, hook, fails_at, []
        if hook:
            setattr(self, hook, lambda trainer, *_, **__: self.save(trainer))

    def save(self, trainer):
        if self.fails_at == trainer.global_step:
            raise KeyError("failed")
        if self.fails_at is None and not trainer.sanity_checking and trainer.global_step:
            self.paths.append(self.folder / f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1])


class Counting(L.Callback):
    def __init__(self):
        self.calls = Counter()
        for hook in COUNTED:
            setattr(self, hook, lambda *_, hook=hook: self.calls.update([hook]))

    def state_dict(self):
        return dict(self.calls)

    def load_state_dict(self, state):
        self.calls = Counter(state)


class CountingLater(Counting):
    pass


def run(module, *callbacks, resume=None, rows=4, strategy=None, **options):
    """Three steps an epoch."""
    first, last = Counting(), CountingLater()
    options = {"max_epochs": 2, "callbacks": [first, *callbacks, last]} | options
    trainer = make_trainer({"batch_size": 4} | (strategy or {}), **options)
    trainer.fit(module, DataLoader(NUMBERS, rows), DataLoader(NUMBERS, 10), ckpt_path=resume)
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    ends = round(module.weight.item(), 10), rate, trainer.global_step
    return ends, module.history, first.calls, last.calls


@pytest.mark.parametrize("limit", [{}, {"max_steps": 4, "val_check_interval": 2}])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_callback_may_save_in_any_hook(tmp_path, hook, limit):
    saver = Saver(tmp_path, hook)
    unbroken = run(Module(), saver, **limit)
    assert saver.paths
    for path in saver.paths[-4:]:
        assert run(Module(), resume=path, rows=3, **limit) == unbroken, path.name


@pytest.mark.parametrize("hook", COUNTED)
def test_the_module_may_save_in_its_own_hooks(tmp_path, hook):
    module = Module(saves_in=hook)
    module.saver = Saver(tmp_path)
    unbroken = run(module)
    for path in module.saver.paths[:3]:
        assert run(Module(), resume=path) == unbroken, path.name


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_a_hook_that_failed_is_called_again(tmp_path, hook):
    with pytest.raises(KeyError):
        run(Module(), Saver(tmp_path, hook, fails_at=3), OnExceptionCheckpoint(tmp_path))
    assert run(Module(), resume=tmp_path / "on_exception.ckpt") == run(Module())


def test_a_save_while_making_up_resumes_too(tmp_path):
    first, second = Saver(tmp_path / "a", "on_train_batch_end"), Saver(tmp_path, HOOKS[2])
    unbroken = run(Module(), first)
    run(Module(), second, resume=first.paths[2])
    assert run(Module(), resume=second.paths[0]) == unbroken


def test_what_is_due_is_made_up_on_another_layout(ranks, tmp_path):
    def work(resume=None):
        saver = Saver(tmp_path, None if resume else "on_train_batch_end")
        return run(Module(), saver, resume=resume, rows=1, enable_progress_bar=True)

    unbroken = on(ranks, 2, work)[0]
    for nth in (1, 2):
        assert on(ranks, 3, work, tmp_path / f"{nth}.ckpt") == [unbroken] * 3


@pytest.mark.filterwarnings("ignore:EarlyStopping had ended")
@pytest.mark.parametrize("interval", [1.0, 2])
def test_early_stopping_and_the_best_checkpoint_go_on(tmp_path, interval):
    def work(folder, resume=None, patience=2):
        best = ModelCheckpoint(tmp_path / folder, monitor="val")
        each = ModelCheckpoint(tmp_path / "each", "{step}", every_n_train_steps=1, save_top_k=-1)
        late = ModelCheckpoint(tmp_path / "late", "{step}", save_top_k=-1)
        callbacks = [EarlyStopping("val", patience=patience), best]
        callbacks += [] if resume else [each, late]
        options = {"max_epochs": 9, "val_check_interval": interval}
        return run(Module(), *callbacks, resume=resume, **options), best.best_model_score

    unbroken = work("best")
    first, last = (3, 9) if interval == 1 else (2, 6)
    assert (unbroken[0][0][2], unbroken[1]) == (last, first)
    for folder in ("each", "late"):
        for step in (first, last):
            assert work(f"{folder}{step}", tmp_path / folder / f"step={step}.ckpt") == unbroken
    with pytest.warns(SamestepWarning, match="stays ended"):
        work("ended", tmp_path / "late" / f"step={last}.ckpt")
    assert (
        work("more", tmp_path / "late" / f"step={last}.ckpt", patience=3)[0][0][2] == last + first
    )


class Decaying(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        total = self.trainer.estimated_stepping_batches
        linear = LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": linear, "interval": "step"}]


def test_a_changed_rate_or_schedule_stops_a_resume(tmp_path):
    saver = Saver(tmp_path, "on_train_epoch_end")
    run(Module(), saver)
    with pytest.raises(CheckpointError, match=r"lr was 0\.1, now 0\.001"):
        run(Module(lr=0.001), resume=saver.paths[0])
    with pytest.raises(CheckpointError, match=r"gamma was 0\.9, now 0\.5"):
        run(Module(decay=0.5), resume=saver.paths[1])
    assert run(Module(), resume=saver.paths[1], max_epochs=3) == run(Module(), max_epochs=3)
    run(Decaying(), saver)
    with pytest.raises(CheckpointError, match="function 1 at update"):
        run(Decaying(), resume=saver.paths[2], max_epochs=3)


def test_extending_a_carried_run_skips_no_sample(tmp_path):
    saver, carry = Saver(tmp_path, "on_train_batch_end"), {"tail": "carry"}
    module = Module()
    run(module, saver, strategy=carry, max_epochs=1)
    with pytest.raises(CheckpointError, match=r"step 3 was cut short.* 2 more sample"):
        run(Module(), resume=saver.paths[2], strategy=carry)
    assert run(Module(), resume=saver.paths[1], strategy=carry) == run(Module(), strategy=carry)
    module.trainer.fit_loop.max_epochs = 2
    with pytest.raises(CheckpointError, match="step 3 was cut short"):
        module.trainer.fit(module, DataLoader(NUMBERS, 4), DataLoader(NUMBERS, 10))


def test_a_checkpoint_that_records_nothing_due_goes_on_with_the_next_step(tmp_path):
    saver = Saver(tmp_path, "on_train_batch_start")
    unbroken = run(Module(), saver)
    checkpoint = torch.load(saver.paths[0])
    del checkpoint["samestep_resume"]
    torch.save(checkpoint, saver.paths[0])
    assert run(Module(), resume=saver.paths[0])[0] == unbroken[0]
