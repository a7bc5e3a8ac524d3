"""Makes a resumed fit equal an unbroken one, whichever hook saved the checkpoint.

A checkpoint is written in the middle of what follows a step. It records how far that had come, and
the resumed fit has Lightning's own loops do the rest.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from samestep.data.batches import to_device
from samestep.lightning import compat
from samestep.lightning.clock import Clock
from samestep.lightning.refusals import is_users, reads

# What lies between an update and the next step, in order.
_BATCH_END, _VALIDATION, _VALIDATION_END, _EPOCH_END, _EPOCH_START = (
    "on_train_batch_end",
    "validation",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_epoch_start",
)


def _owners(trainer: Any, hook: str) -> list[Any]:
    """Whose hook Lightning calls, in its order."""
    kinds = compat.module_of(trainer, "callbacks")
    late = (kinds.EarlyStopping, kinds.Checkpoint) if hook == _EPOCH_END else ()
    last = [each for each in trainer.callbacks if isinstance(each, late)]
    first = [each for each in trainer.callbacks if not isinstance(each, late)]
    return [*first, trainer.lightning_module, *last]


def _key(owner: Any) -> str:
    return getattr(owner, "state_key", "the module")


def _stage(trainer: Any, clock: Clock, hook: compat.Hook | None) -> str | None:
    """The first stage that is not over. None: the next epoch's start, or nothing."""
    loop, (epoch, place) = trainer.fit_loop, clock.position()
    epochs, batches = loop.epoch_progress.total, loop.epoch_loop.batch_progress.total
    name = hook.name if hook else None
    if compat.closed_steps(trainer) < trainer.global_step:
        if batches.completed < batches.processed:
            return _BATCH_END
        if hook and name == "on_validation_epoch_end":
            # Until the module's own has run, it needs what the validation steps collected.
            has_run = hook.owner is trainer.lightning_module and not hook.has_failed
            return _VALIDATION_END if has_run else _VALIDATION
        if name == "lr_scheduler_step":
            return _EPOCH_END
        is_over = name in (_VALIDATION_END, "on_validation_model_train")
        return _VALIDATION_END if is_over else _VALIDATION
    if epochs.ready == epochs.completed or name == "lr_scheduler_step":
        return None
    return _EPOCH_END if place or epochs.completed < epoch else _EPOCH_START


def what_is_due(trainer: Any, clock: Clock) -> dict[str, Any] | None:
    """The stage that a save interrupts, and whose hooks of that stage have not been called."""
    hook = compat.running_hook(trainer)
    if (stage := _stage(trainer, clock, hook)) is None:
        return None
    owners, outputs = _owners(trainer, stage), {}
    if hook and hook.name == stage:
        place = next((n for n, each in enumerate(owners) if each is hook.owner), 0)
        owners = owners[place + (not hook.has_failed) :]
        if stage == _BATCH_END and hook.arguments[0]:
            outputs = _wanted(hook.arguments[0], owners)
    elif stage == _EPOCH_START or (hook and hook.name == "on_validation_model_train"):
        owners = []
    return {"stage": stage, "owners": list(map(_key, owners)), "outputs": outputs}


def _wanted(outputs: Mapping[str, Any], owners: list[Any]) -> dict[str, Any]:
    hooks = [each.on_train_batch_end for each in owners if is_users(each.on_train_batch_end)]
    return {
        name: value.detach().cpu() if isinstance(value, Tensor) else value
        for name, value in outputs.items()
        if _is_plain(value) and (name == "loss" or any(reads(hook, name) for hook in hooks))
    }


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value) in (bool, int, float, str)


def monitored_values(trainer: Any) -> dict[str, Any]:
    """What early stopping, checkpoints and plateau schedulers would read. Every rank must call."""
    hook = compat.running_hook(trainer)
    is_fresh = hook and hook.name.endswith("_epoch_end") and not hook.has_failed
    values = trainer.callback_metrics if is_fresh else compat.monitored(trainer)
    return {name: value for name, value in values.items() if _is_plain(value)}


def make_up(trainer: Any, clock: Clock, due: Mapping[str, Any], batch: Callable[[], Any]) -> None:
    """Do what was due, and leave the loops before the coming step. `batch` loads the last one's."""
    stage, loop = due["stage"], trainer.fit_loop
    try:
        with ExitStack() as undo:
            if stage != _VALIDATION:
                _pass_over_called(trainer, stage, list(due["owners"]), undo)
            if stage == _EPOCH_START:
                clock.set_epoch(0)
                loop.epoch_progress.increment_ready()
                compat.call_hooks(trainer, stage)
                clock.start_training(has_started=True)
                return
            clock.return_to_last_step()
            if stage != _EPOCH_END:
                _finish_step(trainer, due, batch)
            elif _key(trainer.lightning_module) not in due["owners"]:
                compat.mute_loggers(trainer, undo)  # The row was written right after the save.
            if ends_epoch := loop.epoch_loop.done:
                loop.on_advance_end()
    except Exception as error:
        error.add_note(
            f"The checkpoint was saved before `{stage}` was over, so the resumed fit went on from "
            "there. A hook that needs what earlier hooks collected must keep that in the "
            "checkpoint (`on_save_checkpoint`, or a callback's `state_dict`), or do without it."
        )
        raise
    if not (ends_epoch and clock.position()[1]):  # Otherwise the fit has ended within an epoch.
        clock.start_training()


def _pass_over_called(trainer: Any, hook: str, due: list[str], undo: ExitStack) -> None:
    bar = compat.module_of(trainer, "callbacks").ProgressBar
    for owner in reversed(_owners(trainer, hook)):
        # A bar cannot end a validation that it has not begun.
        if _key(owner) in due and not (hook == _VALIDATION_END and isinstance(owner, bar)):
            due.remove(_key(owner))
        else:
            compat.replace(owner, hook, None, undo)


def _finish_step(trainer: Any, due: Mapping[str, Any], batch: Callable[[], Any]) -> None:
    stage, progress = due["stage"], trainer.fit_loop.epoch_loop.batch_progress
    compat.set_closed_steps(trainer, trainer.global_step - 1)
    if stage == _BATCH_END:
        progress.total.completed -= 1
        progress.current.completed -= 1
        outputs = to_device(due["outputs"], trainer.strategy.root_device)
        compat.call_hooks(trainer, stage, outputs, batch(), progress.current.ready - 1)
        compat.end_batch_logs(trainer)
        progress.increment_completed()
    elif stage == _VALIDATION_END:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        compat.call_hooks(trainer, stage)
        trainer.training = True
    compat.close_step(trainer, validates=stage != _VALIDATION_END)


def keep_best_scores(trainer: Any, states: Mapping[str, Any]) -> None:
    """By default each fit gets a new folder, and Lightning then forgets them. All ranks call."""
    kind = compat.module_of(trainer, "callbacks").ModelCheckpoint
    for callback in trainer.callbacks:
        state = states.get(callback.state_key)
        if isinstance(callback, kind) and state and state.get("best_k_models"):
            # It deletes no local file outside that folder.
            exist = trainer.strategy.broadcast(all(map(os.path.isfile, state["best_k_models"])))
            if exist:
                state["dirpath"] = callback.dirpath


class EarlyStops:
    """Which EarlyStopping callbacks have ended the run.

    Other requests to stop, such as a time limit's, are not meant to outlast a resume.
    """

    def __init__(self) -> None:
        self._keys: set[str] = set()

    @property
    def has_stopped(self) -> bool:
        return bool(self._keys)

    def watch(self, trainer: Any, undo: ExitStack) -> None:
        for callback in _stoppers(trainer):
            compat.on_early_stop(callback, partial(self._keys.add, callback.state_key), undo)

    def add_to(self, states: Mapping[str, Any]) -> None:
        """Lightning saves this itself from 2.6 on."""
        for key in self._keys & states.keys():
            states[key].setdefault("stopping_reason", compat.OUT_OF_PATIENCE)

    def load(self, trainer: Any, states: dict[str, Any], *, goes_on: bool) -> None:
        """The script's `patience` holds, and a larger one lets the run go on.

        With `goes_on`, a callback that has ended the run starts anew.
        """
        for callback in _stoppers(trainer):
            if state := states.get(callback.state_key):
                if state["patience"] <= state["wait_count"] < callback.patience:
                    state.pop("stopping_reason", None)
                state["patience"] = callback.patience
                if state.get("stopping_reason") and goes_on:
                    del states[callback.state_key]
                elif state.get("stopping_reason"):
                    self._keys.add(callback.state_key)


def _stoppers(trainer: Any) -> list[Any]:
    kind = compat.module_of(trainer, "callbacks").EarlyStopping
    return [each for each in trainer.callbacks if isinstance(each, kind)]
