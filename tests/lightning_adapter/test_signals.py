"""Slurm's requeueing and stops, with the signal in the middle of something and on one rank."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from samestep import Plan
from tests import reference
from tests.lightning_adapter.fitting import (
    Tagging,
    assert_curve,
    column,
    fit,
    loader,
    make_trainer,
    on,
)
from tests.reference import assert_close, sentences
from tests.tagging import steps_of

pytestmark = pytest.mark.filterwarnings("ignore:.*has no targets at all")

DATA, VALIDATION = sentences(43), sentences(11, seed=1)
PLAN = Plan(len(DATA), batch_size=9, epochs=2, shuffle=False)


class Signalled(Tagging):
    """The last rank gets `number` once, in `hook`, when `done` steps are done."""

    def __init__(self, number, hook, done):
        super().__init__()
        self.number, self.moment = number, (hook, done)

    def reach(self, hook):
        is_last = self.global_rank == self.trainer.world_size - 1
        if is_last and self.moment == (hook, self.global_step):
            self.moment = None
            signal.raise_signal(self.number)

    def loss(self, batch):
        self.reach("training" if self.training else "validation")
        return super().loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.reach("update")


def run(module, val=None, **options):
    data, val = loader(DATA, 2), val or loader(VALIDATION)
    return fit(module, data, {"batch_size": 9}, val=val, max_epochs=2, **options)


def assert_goes_on(checkpoint, done):
    expected, rows = reference.train(DATA, steps_of(PLAN))
    state, curves = run(Tagging(), resume=checkpoint)
    assert_close(state, expected)
    assert_curve(curves.get("loss_step", []), column(rows, "loss", after=done))


@pytest.fixture
def scontrol(tmp_path):
    """Stands where Slurm's would, and writes down its arguments."""
    (program := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    program.chmod(0o755)


def run_in_slurm(folder, module, requeue_signal):
    """Returns whether SIGTERM ended it."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    variables = {"JOB_ID": 77, "NTASKS": size, "PROCID": rank, "LOCALID": rank, "NODEID": 0}
    variables["NTASKS_PER_NODE"] = size
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"SLURM_{name}", str(value))
        patch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            patch.setenv(name, "1")  # Lightning would otherwise leave its own behind.
        cluster = SLURMEnvironment(requeue_signal=requeue_signal)
        before = signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        try:
            run(module, cluster=cluster, default_root_dir=folder)
        except SIGTERMException:
            return True
        finally:
            signal.signal(signal.SIGUSR1, before)
    return False


@pytest.mark.usefixtures("scontrol")
@pytest.mark.parametrize(
    ("processes", "number", "hook", "done", "saved"),
    [
        (1, signal.SIGUSR1, "training", 2, 3),
        (2, signal.SIGUSR1, "training", 2, 3),
        (3, signal.SIGUSR1, "update", 2, 4),
        (2, signal.SIGUSR1, "validation", 5, 5),
        (2, signal.SIGUSR1, "validation", 10, 10),
        (1, signal.SIGTERM, "training", 6, 7),
        (2, signal.SIGTERM, "training", 6, 7),
    ],
)
def test_slurm_requeues_from_between_steps(ranks, tmp_path, processes, number, hook, done, saved):
    ends = on(
        ranks, processes, lambda: run_in_slurm(tmp_path, Signalled(number, hook, done), number)
    )
    assert ends == [number == signal.SIGTERM] * processes
    assert (tmp_path / "calls").read_text() == "requeue 77\n"
    assert_goes_on(tmp_path / "hpc_ckpt_1.ckpt", saved)


@pytest.mark.usefixtures("scontrol")
@pytest.mark.parametrize("processes", [1, 2])
def test_a_sigterm_right_behind_the_warning_does_not_lose_the_requeue(ranks, tmp_path, processes):
    class Twice(Signalled):
        def on_after_backward(self):
            if self.global_step == 2 and self.global_rank == 0:
                signal.raise_signal(signal.SIGTERM)

    def work():
        return run_in_slurm(tmp_path, Twice(signal.SIGUSR1, "training", 2), signal.SIGUSR1)

    assert on(ranks, processes, work) == [True] * processes
    assert (tmp_path / "calls").read_text() == "requeue 77\n"
    assert_goes_on(tmp_path / "hpc_ckpt_1.ckpt", 3)


def test_sigterm_to_a_forked_rank_ends_the_parent():
    script = """
import signal
from tests.lightning_adapter.test_signals import DATA, Signalled, fit, loader
strategy = {"batch_size": 9, "start_method": "fork"}
fit(Signalled(signal.SIGTERM, "training", 2), loader(DATA), strategy, devices=2, max_epochs=2)
"""
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    ended = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert "terminated with exit code 143" in ended.stderr


@pytest.mark.parametrize(
    ("processes", "hook", "done", "saved"),
    [
        (1, "training", 2, 3),
        (2, "training", 2, 3),
        (3, "update", 2, 4),
        (2, "validation", 5, 5),
        (2, "validation", 10, 10),
    ],
)
def test_sigterm_stops_all_ranks_after_one_step(ranks, tmp_path, processes, hook, done, saved):
    def stop():
        module = Signalled(signal.SIGTERM, hook, done)
        with pytest.raises(SIGTERMException):
            run(module, callbacks=[OnExceptionCheckpoint(tmp_path)])
        return module.global_step

    assert on(ranks, processes, stop) == [saved] * processes
    assert_goes_on(tmp_path / "on_exception.ckpt", saved)


@pytest.mark.parametrize(
    ("processes", "number", "hook", "done", "saving"),
    [
        (1, signal.SIGTERM, "training", 4, {}),
        (2, signal.SIGHUP, "training", 2, {"save_weights_only": True}),
        (2, signal.SIGQUIT, "validation", 5, {}),
        (1, signal.SIGUSR1, "training", 6, {"save_last": "link"}),
        (1, signal.SIGINT, "update", 6, {}),
    ],
)
def test_any_stop_saves_and_is_no_success(ranks, tmp_path, processes, number, hook, done, saving):
    def stop():
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        module = Signalled(number, hook, done)
        with pytest.raises(SystemExit) as ended:
            run(module, callbacks=[ModelCheckpoint(tmp_path, **saving)])
        signal.signal(signal.SIGINT, before)  # Lightning ignores it from then on.
        assert signal.getsignal(signal.SIGQUIT) is signal.SIG_DFL
        return ended.value.code, module.trainer.state.status, module.global_step

    code, status, saved = on(ranks, processes, stop)[0]
    assert (code, status) == (1 if number == signal.SIGINT else 128 + number, "interrupted")
    assert saved in (done, done + 1, done + 2)
    expected, rows = reference.train(DATA, steps_of(PLAN), validation=VALIDATION)
    state, curves = run(Tagging(), resume="last", callbacks=[ModelCheckpoint(tmp_path)])
    assert_close(state, expected)
    assert_curve(curves["loss_step"], column(rows, "loss", after=saved))
    assert_curve(curves["val_loss"], column(rows, "validation", every=5, after=saved - 1))


@pytest.mark.parametrize("persistent", [False, True])
def test_validation_workers_outlive_the_signal_but_not_the_fit(tmp_path, persistent):
    others = set(psutil.Process().children())

    class ToWorkers(Signalled):
        def on_validation_batch_start(self, *_):
            workers = set(psutil.Process().children()) - others
            for worker in workers:
                worker.terminate()
            self.workers = workers or self.workers

    module = ToWorkers(signal.SIGTERM, "validation", 10)
    val = loader(VALIDATION, 1, num_workers=1, persistent_workers=persistent)
    with pytest.raises(SIGTERMException):
        run(module, val, callbacks=[ModelCheckpoint(tmp_path)])
    assert not psutil.wait_procs(module.workers, timeout=20)[1]
    _, rows = reference.train(DATA, steps_of(PLAN), validation=VALIDATION)
    assert_curve(module.logger.curves["val_loss"], {5: rows[4]["validation"]})
    _, curves = run(Tagging(), resume=tmp_path / "last.ckpt")
    assert_curve(curves["val_loss"], {10: rows[9]["validation"]})


def test_a_stopped_validation_is_no_success():
    with pytest.raises(SIGTERMException, match="143"):
        make_trainer({"batch_size": 9}).validate(
            Signalled(signal.SIGTERM, "validation", 0), loader(VALIDATION)
        )
