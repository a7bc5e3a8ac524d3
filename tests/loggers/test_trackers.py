import logging
import shutil
import signal
import subprocess
import sys
import warnings
from unittest.mock import ANY

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import samestep as ss
from samestep.errors import InputError, SamestepWarning
from samestep.loggers.trackers import Trackers
from tests.loggers.readers import (
    offline_wandb,
    tensorboard_curves,
    wandb_curves,
    wandb_files,
    wandb_records,
)

DATA = torch.arange(1.0, 8.0, dtype=torch.float64)
PLAN = {"batch_size": 3, "steps": 6, "shuffle": False}

TIMES = {f"time/{name}": ANY for name in ("elapsed", "seconds_per_step", "samples_per_second")}


class Recorder:
    def __init__(self):
        self.calls = []

    def start(self, first_step):
        self.calls.append(("start", first_step))

    def log(self, step, values):
        self.calls.append((step, values))

    def close(self):
        self.calls.append("close")


@pytest.fixture
def wandb(tmp_path):
    with offline_wandb(tmp_path) as module:
        yield module


def train(directory, loggers, attempt=1):
    """Six steps of the loss w * x, with a checkpoint at step 2."""
    model = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.ones_(model.weight)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.125))
    options = {"micro_batch": 2, "directory": directory, "loggers": loggers, "progress": False}
    with ss.Run(ss.Plan(len(DATA), **PLAN), DATA, state={"net": learner}, **options) as run:
        for step in run:
            step.log(train=step.update(learner, lambda x: ss.Mean(model(x[:, None]))))
            if step.every(2):
                step.log(run={"attempt": attempt})
            if step.number == 2:
                step.save()


def resume_from_step_2(directory, loggers):
    shutil.rmtree(directory / "checkpoints" / "step-00000006")
    train(directory, loggers, attempt=2)


def true_losses():
    weight, curve = 1.0, []
    for step, batch in enumerate(DATA.split(3) * 2, 1):
        curve.append((step, weight * batch.mean().item()))
        weight -= 0.125 * batch.mean().item()
    return curve


@pytest.mark.parametrize("own_writer", [False, True])
def test_tensorboard_shows_each_step_once_after_resuming_from_an_earlier_one(tmp_path, own_writer):
    folder = tmp_path / "tensorboard"
    # One writer serves both runs, as in a notebook, so it must be left open.
    logger = SummaryWriter(folder) if own_writer else "tensorboard"
    train(tmp_path, logger)
    assert tensorboard_curves(folder)["run/attempt"] == [(2, 1), (4, 1), (6, 1)]
    resume_from_step_2(tmp_path, logger)
    curves = tensorboard_curves(folder)
    assert curves["train/loss"] == true_losses()
    assert curves["run/attempt"] == [(2, 1), (4, 2), (6, 2)]
    if own_writer:
        logger.close()


def test_a_new_run_hides_nothing_that_the_user_wrote(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("pretraining", 0.5, 40)
        train(tmp_path / "run", writer)
    assert tensorboard_curves(tmp_path)["pretraining"] == [(40, 0.5)]


def test_wandb_by_name_continues_its_run_on_the_same_axis(tmp_path, wandb):
    train(tmp_path / "a", "wandb")
    [first] = wandb_files(tmp_path / "a")
    assert wandb_curves(first)["train/loss"] == true_losses()
    # Offline, a folder is named by the second and the id, so a quick resume could share it.
    first = first.rename(tmp_path / first.name)
    resume_from_step_2(tmp_path / "a", "wandb")
    [second] = wandb_files(tmp_path / "a")
    assert second.name == first.name
    assert wandb_curves(second)["train/loss"] == true_losses()[2:]
    assert wandb_curves(second)["run/attempt"] == [(4, 2), (6, 2)]
    assert wandb.run is None


def test_the_users_wandb_run_keeps_replayed_steps_and_its_own_charts(tmp_path, wandb):
    with wandb.init() as run:
        run.log({"mine": 7}, step=100, commit=True)
        train(tmp_path / "a", run)
        resume_from_step_2(tmp_path / "a", "wandb")
        run.log({"mine": 8})
    wandb.teardown()  # An older W&B may not have written the file before.
    [file] = wandb_files(tmp_path)
    curves = wandb_curves(file)
    assert curves["train/loss"] == true_losses() + true_losses()[2:]
    assert curves["mine"] == [(100, 7), (111, 8)]


def test_our_wandb_run_is_marked_failed_when_training_fails(tmp_path, wandb):
    plan = ss.Plan(len(DATA), **PLAN)
    with pytest.raises(KeyError), ss.Run(plan, DATA, directory=tmp_path, loggers="wandb"):
        raise KeyError
    [file] = wandb_files(tmp_path)
    assert [r.exit.exit_code for r in wandb_records(file) if r.HasField("exit")] == [1]


def test_a_name_is_no_pattern(tmp_path, wandb):
    row = {"beta*kl": 1, "top*": 2, "*": 3, "p[0]?": 4}
    plan, directory = ss.Plan(len(DATA), **PLAN), tmp_path / "run [1]"
    with wandb.init() as tracker:
        with ss.Run(plan, DATA, directory=directory, loggers=[tracker, "tensorboard"]) as run:
            for step in run:
                step.log(**row)
        tracker.log({"top1": 5}, step=100)
    wandb.teardown()
    curves = {name: [(step, value) for step in range(1, 7)] for name, value in row.items()}
    [file] = wandb_files(tmp_path)
    assert wandb_curves(file) == curves | TIMES | {"top1": [(100, 5)]}
    assert not any(record.metric.glob_name for record in wandb_records(file))
    assert tensorboard_curves(directory / "tensorboard") == curves | TIMES


SIGNALS_ITS_PROCESSES = """
import sys, psutil, samestep as ss
with ss.Run(ss.Plan(8, batch_size=4, steps=9), [0] * 8, directory="run", loggers="wandb") as run:
    for step in run:
        step.log(twice=2 * step.number)
        step.save()
        if step.number == int(sys.argv[1]):
            for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
                process.send_signal(int(sys.argv[2]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_wandb_gets_every_saved_step_though_its_service_was_ended(tmp_path, wandb, number):
    def attempt(signalled_step):
        command = [sys.executable, "-c", SIGNALS_ITS_PROCESSES, str(signalled_step), str(+number)]
        return subprocess.run(command, cwd=tmp_path).returncode

    if number == signal.SIGTERM:
        assert attempt(5) == 128 + number
        steps, exit_code = 5, 128 + number
    else:
        assert (attempt(5), attempt(0)) == (-number, 0)
        steps, exit_code = 9, 0
    file = wandb_files(tmp_path)[-1]
    assert wandb_curves(file)["twice"] == [(step, 2 * step) for step in range(1, steps + 1)]
    assert [r.exit.exit_code for r in wandb_records(file) if r.HasField("exit")] == [exit_code]


def test_a_custom_logger_hears_start_each_step_and_close(tmp_path):
    train(tmp_path, None)
    resume_from_step_2(tmp_path, [None, recorder := Recorder()])
    assert (recorder.calls[0], recorder.calls[-1]) == (("start", 3), "close")
    steps = recorder.calls[1:-1]
    assert [(step, values["train/loss"]) for step, values in steps] == true_losses()[2:]


def test_failing_trackers_warn_once_and_spare_training_and_each_other(tmp_path):
    class Flaky(Recorder):
        def log(self, step, values):
            values.clear()
            if step in (2, 3):
                raise ConnectionError("no route")
            super().log(step, values)

        def close(self):
            raise TimeoutError

    (tmp_path / "tensorboard").write_text("a file where the folder should be")
    flaky, sound = Flaky(), Recorder()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(tmp_path, ["tensorboard", flaky, sound])
    start, log, close = (str(w.message) for w in caught if w.category is SamestepWarning)
    assert "TensorBoard failed to start" in start
    assert "Flaky failed at step 2 with ConnectionError('no route')" in log
    assert "Flaky failed to close" in close
    assert [step for step, _ in flaky.calls[1:]] == [1, 4, 5, 6]
    assert [(step, values["train/loss"]) for step, values in sound.calls[1:-1]] == true_losses()


@pytest.mark.soak
def test_two_processes_write_one_curve_and_feed_torchmetrics_each_sample_once(tmp_path):
    def work():
        from torchmetrics.classification import BinaryStatScores

        data = torch.arange(9.0)
        writer = SummaryWriter(tmp_path / "own") if ss.is_main() else None
        options = {"micro_batch": 2, "directory": tmp_path, "loggers": ["tensorboard", writer]}
        with ss.Run(ss.Plan(9, batch_size=6, epochs=1), data, **options) as run:
            for step in run:
                rows = run.evaluate(
                    data, lambda x: {"guess": ss.Collect(x > 5), "truth": ss.Collect(x % 2 == 0)}
                )
                metric = BinaryStatScores(sync_on_compute=False)
                metric.update(rows["guess"], rows["truth"])
                step.log(val=dict(zip(["tp", "fp", "tn", "fn"], metric.compute(), strict=False)))

    ss.launch(work, processes=2)
    counts = {"val/tp": 2, "val/fp": 1, "val/tn": 3, "val/fn": 3}
    for folder in (tmp_path / "tensorboard", tmp_path / "own"):
        assert len(list(folder.iterdir())) == 1
        curves = tensorboard_curves(folder)
        assert curves == {key: [(1, n), (2, n)] for key, n in (counts | TIMES).items()}


def test_construction_has_no_side_effects(tmp_path, wandb):
    recorder = Recorder()
    Trackers(["tensorboard", "wandb", recorder], tmp_path / "run").close()
    assert (recorder.calls, wandb.run, (tmp_path / "run").exists()) == ([], None, False)


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_names_the_install_command(name, tmp_path, monkeypatch):
    # Only a log folder of that name is left to be found.
    (tmp_path / name).mkdir()
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=f"`pip install {name}`"):
        Trackers(name, tmp_path)


class StepLast:
    def log(self, values, step=None): ...


class NoStep:
    def log(self, values): ...


@pytest.mark.parametrize(
    ("loggers", "message"),
    [
        ("mlflow", "names no tracker"),
        ("tensorboard", "Pass `directory=`"),
        ([Recorder(), 3], "holds 3, which has no `log` method"),
        (Recorder, "a class and not an instance"),
        (logging, "a module"),
        (logging.getLogger("training"), "logging level"),
        (StepLast(), r"`log\(values, step\)`"),
        (NoStep(), r"`log\(values\)`"),
    ],
)
def test_what_is_not_a_tracker_is_refused_before_training(loggers, message):
    with pytest.raises(InputError, match=message):
        Trackers(loggers, None)
