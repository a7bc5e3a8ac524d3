"""A resumed `train` against an unbroken one."""

import signal

import numpy as np
import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from samestep import SamestepWarning
from samestep.errors import CheckpointError
from samestep.transformers import SameStepTrainer
from tests.reference import sentences
from tests.transformers_adapter.support import Tagger, arguments, collate, quiet, records, targets

pytestmark = pytest.mark.filterwarnings("ignore:EarlyStoppingCallback had ended")

EACH_STEP = {"save_strategy": "steps", "save_steps": 1}
WORSENING = {"metric_for_best_model": "step", "greater_is_better": False}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}


class Ends(TrainerCallback, ExportableState):
    def __init__(self):
        self.steps = []

    def on_epoch_end(self, args, state, control, **_):
        self.steps.append(state.global_step)

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}


def make(folder, args, patience=None, **keywords):
    """Three steps an epoch."""
    torch.manual_seed(0)
    trainer = SameStepTrainer(
        Tagger().double(),
        arguments(folder, **{"learning_rate": 0.1, "lr_scheduler_type": "constant"} | args),
        collate,
        records(sentences(30)),
        records(sentences(4, seed=1)),
        compute_metrics=lambda _: {"step": trainer.state.global_step},
        callbacks=[Ends(), *([EarlyStoppingCallback(patience)] if patience else [])],
        **{"batch_size": 12, "count": targets} | keywords,
    )
    return quiet(trainer)


def run(folder, args, resume=None, **keywords):
    trainer = make(folder, args, **keywords)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    names = ("step", "loss", "grad_norm", "learning_rate", "eval_loss")
    rows = [[row.get(name) for name in names] for row in trainer.state.log_history[:-1]]
    weights = [weight.tolist() for weight in trainer.model.parameters()]
    ends = trainer.pop_callback(Ends).steps
    return trainer.state.global_step, ends, rows, weights, trainer.state.best_metric


@pytest.mark.parametrize("more", [{}, {"max_steps": 7}, {"eval_on_start": True}])
def test_an_epochs_end_is_made_up(tmp_path, more):
    args = EACH_STEP | WORSENING | PLATEAU | {"num_train_epochs": 3} | more
    args |= {"eval_strategy": "epoch", "logging_strategy": "epoch"}
    unbroken = run(tmp_path, args)
    for step in (unbroken[0], 6, 4):
        assert run(tmp_path, args, step) == unbroken, step


def test_what_is_due_is_made_up_on_another_layout(ranks, tmp_path):
    args = EACH_STEP | WORSENING | PLATEAU | {"eval_strategy": "epoch", "num_train_epochs": 3}
    unbroken = run(tmp_path, args)
    for resumed in ranks(2, run, tmp_path, args, 6):
        assert resumed[:2] == unbroken[:2]
        np.testing.assert_allclose(*(np.array(r[2], float) for r in (resumed, unbroken)), rtol=1e-9)


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("saving", [EACH_STEP, {"save_strategy": "epoch"}])
def test_early_stopping_goes_on_counting(tmp_path, saving, restores):
    args = saving | WORSENING | {"eval_strategy": "epoch", "num_train_epochs": 6}
    args |= {"restore_callback_states_from_checkpoint": restores}
    unbroken = run(tmp_path, args, patience=2)
    assert unbroken[0] == 9
    for step in (9, 6):
        assert run(tmp_path, args, step, patience=2) == unbroken


def test_a_run_that_stopped_early_needs_more_patience_to_go_on(tmp_path):
    args = EACH_STEP | WORSENING | {"eval_strategy": "steps", "eval_steps": 2}
    unbroken = run(tmp_path, args, patience=1)
    with pytest.warns(SamestepWarning, match="stays ended"):
        assert run(tmp_path, args, 4, patience=1) == unbroken
    assert run(tmp_path, args, 4, patience=2)[0] == 6


def test_a_changed_rate_or_schedule_stops_a_resume(tmp_path):
    linear = EACH_STEP | {"lr_scheduler_type": "linear"}
    run(tmp_path, linear)
    for change, message in (
        ({"learning_rate": 0.01}, r"lr was 0\.1, now 0\.01"),
        ({"weight_decay": 0.5}, "weight_decay was 0.0, now 0.5"),
        ({"num_train_epochs": 3}, "function 1 at update"),
        ({"lr_scheduler_type": "cosine"}, "function 1 at update"),
        ({"warmup_steps": 2}, "was"),
    ):
        with pytest.raises(CheckpointError, match=message):
            run(tmp_path, linear | change, 4)


def test_a_trainer_that_has_trained_may_resume(tmp_path):
    trainer = make(tmp_path, EACH_STEP | WORSENING | PLATEAU | {"eval_strategy": "steps"})
    trainer.train()
    expected = [weight.tolist() for weight in trainer.model.parameters()]
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert [weight.tolist() for weight in trainer.model.parameters()] == expected


def test_changed_intervals_take_effect(tmp_path):
    run(tmp_path, EACH_STEP)
    assert [row[0] for row in run(tmp_path, {"logging_steps": 3}, 1)[2]] == [1, 3, 6]


@pytest.mark.parametrize("records_what_is_due", [True, False])
def test_extending_a_carried_run_skips_no_sample(tmp_path, records_what_is_due):
    run(tmp_path, EACH_STEP | {"num_train_epochs": 1}, tail="carry")
    for path in () if records_what_is_due else tmp_path.glob("*/samestep_resume.json"):
        path.unlink()
    with pytest.raises(CheckpointError, match=r"step 3 was cut short.* 6 more sample"):
        run(tmp_path, {}, 3, tail="carry")
    assert run(tmp_path, {}, 2, tail="carry") == run(tmp_path, {}, tail="carry")


def test_a_checkpoint_without_its_optimizer_is_refused(tmp_path):
    run(tmp_path, EACH_STEP | {"save_only_model": True})
    with pytest.raises(CheckpointError, match="save_only_model"):
        run(tmp_path, {}, 2)


def stopped(folder, args, number, training, done):
    """The status of a run whose last rank is signalled in a forward pass after `done` steps."""
    before, numbers = signal.getsignal(signal.SIGTERM), [number]
    trainer = make(folder, args)

    def send(model, _):
        is_last = trainer.args.process_index + 1 == trainer.args.world_size
        if is_last and numbers and (model.training, trainer.state.global_step) == (training, done):
            signal.raise_signal(numbers.pop())

    trainer.model.register_forward_pre_hook(send)
    with pytest.raises((SystemExit, KeyboardInterrupt)) as ended:
        trainer.train()
    signal.signal(signal.SIGTERM, before)
    return getattr(ended.value, "code", 130)


@pytest.mark.parametrize(
    ("number", "training", "done", "more"),
    [
        (signal.SIGTERM, True, 0, {"save_only_model": True}),
        (signal.SIGTERM, True, 1, {"enable_jit_checkpoint": True, "save_strategy": "no"}),
        (signal.SIGHUP, True, 2, {"eval_strategy": "epoch"}),
        (signal.SIGQUIT, False, 3, {"eval_strategy": "epoch"}),
        (signal.SIGUSR1, False, 4, {}),
        (signal.SIGINT, False, 6, {}),
    ],
)
def test_a_stop_loses_nothing_and_is_no_success(tmp_path, number, training, done, more):
    args = WORSENING | PLATEAU | {"eval_strategy": "steps", "eval_steps": 2}
    args |= {"save_strategy": "steps", "per_device_eval_batch_size": 1} | more
    assert stopped(tmp_path, args, number, training, done) == 128 + number
    args |= {"enable_jit_checkpoint": False}
    assert run(tmp_path, args, done + training) == run(tmp_path / "unbroken", args)


@pytest.mark.parametrize("training", [True, False])
def test_a_signal_to_one_rank_stops_all(ranks, tmp_path, training):
    args = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
    args |= {"per_device_eval_batch_size": 1}
    assert ranks(2, stopped, tmp_path, args, signal.SIGHUP, training, 2) == [129, 129]
    resumed, unbroken = run(tmp_path, args, 2 + training), run(tmp_path / "unbroken", args)
    np.testing.assert_allclose(*(np.array(r[2], float) for r in (resumed, unbroken)), rtol=1e-9)
