"""Keeps Lightning's counters on the plan. The whole position is `global_step`.

Lightning assumes that all epochs are equally long, and works out a resumed position from the
hook that saved it. It has no public way to be told otherwise, so what touches the private state
of its loops is kept in this file.
"""

from bisect import bisect_right
from functools import cache
from typing import Any

from samestep.data.plan import PlanSpec
from samestep.errors import InputError


class Clock:
    """Epochs and places in them, counted from 0 as Lightning does."""

    def __init__(self, trainer: Any, plan: PlanSpec) -> None:
        self._trainer = trainer
        self._schedule = plan.schedule
        self._starts = [0]

    def start(self, epoch: int) -> int:
        """The `global_step` at which an epoch starts."""
        limit = self._trainer.limit_train_batches
        while len(self._starts) <= epoch:
            steps = self.planned(len(self._starts) - 1)
            steps = min(steps, limit) if isinstance(limit, int) else int(steps * limit)
            self._starts.append(self._starts[-1] + max(1, steps))
        return self._starts[epoch]

    def planned(self, epoch: int) -> int:
        """An epoch's steps, before `limit_train_batches`."""
        return self._schedule.steps_before(epoch + 1) - self._schedule.steps_before(epoch)

    def position(self) -> tuple[int, int]:
        """The epoch of the coming step, and its place there."""
        done = self._trainer.global_step
        while self._starts[-1] <= done:
            self.start(len(self._starts))
        epoch = bisect_right(self._starts, done) - 1
        return epoch, done - self._starts[epoch]

    def number(self, epoch: int, place: int) -> int:
        """The plan's number of a step."""
        return self._schedule.steps_before(epoch) + place + 1

    def set_epoch(self, _: int) -> None:
        """Lightning calls this on a loader's sampler before an epoch and its hooks."""
        trainer, (epoch, _) = self._trainer, self.position()
        if epoch != trainer.fit_loop.epoch_progress.current.processed:
            raise InputError(
                f"Epoch {epoch} was ended after {trainer.global_step} steps in all, before its "
                "last one, so epochs would drift from the plan. Do not return -1 from "
                "`on_train_batch_start`; use `limit_train_batches` or `trainer.should_stop`."
            )
        steps = trainer.fit_loop.max_batches = self.start(epoch + 1) - self.start(epoch)
        if isinstance(fraction := _interval(trainer), float):
            trainer.val_check_batch = max(1, int(steps * fraction))

    def restore_epoch(self) -> None:
        loop, (epoch, place) = self._trainer.fit_loop, self.position()
        for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
            tracker.ready = tracker.started = epoch + bool(place)
            tracker.processed = tracker.completed = epoch
        loop.epoch_loop.batch_progress.is_last_batch = False
        loop.epoch_loop._batches_that_stepped = self._trainer.global_step

    def start_training(self) -> None:
        """Put the loops just before the coming step, whichever hook saved the checkpoint."""
        loop = self._trainer.fit_loop
        self.restore_epoch()
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()
        if self.position()[1]:
            loop._restart_stage = "restarted_mid_epoch"  # This epoch's start hooks have run.

    def enter_epoch(self, place: int) -> None:
        """Call while the first batch of an epoch, or of what is left of it, is being fetched."""
        loop = self._trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        progress.reset()
        progress.current.increment_by(place)
        progress.total.increment_by(self._trainer.global_step)
        loop._data_fetcher.fetched, loop._data_fetcher.length = place, loop.max_batches


def count_uneven_epochs(trainer: Any) -> None:
    """Correct `estimated_stepping_batches`, a property that multiplies one epoch's length."""
    if not hasattr(trainer, "_counts_uneven_epochs"):
        trainer.__class__ = _counting(trainer.__class__)


@cache
def _counting(base: Any) -> type:
    def estimated_stepping_batches(trainer: Any) -> Any:
        estimate = base.estimated_stepping_batches.fget(trainer)  # This sets up the loader.
        clock = getattr(trainer.train_dataloader, "sampler", None)
        if trainer.max_epochs == -1 or not isinstance(clock, Clock):
            return estimate
        for epoch in range(1, trainer.max_epochs + 1):
            if 0 <= trainer.max_steps <= clock.start(epoch):
                return trainer.max_steps
        return clock.start(max(1, trainer.max_epochs))

    members = {
        "estimated_stepping_batches": property(estimated_stepping_batches),
        "_counts_uneven_epochs": True,
    }
    return type(base.__name__, (base,), members)


def _interval(trainer: Any) -> Any:
    return getattr(trainer, "val_check_interval", None)  # An interval in time leaves it unset.


def count_validation_in_steps(trainer: Any) -> None:
    """By default a whole-number `val_check_interval` starts counting anew in each epoch."""
    if not isinstance(_interval(trainer), int):
        return
    if trainer.check_val_every_n_epoch not in (None, 1):
        raise InputError(
            f"`val_check_interval={trainer.val_check_interval}` counts steps over the whole run, "
            f"so it cannot go with `check_val_every_n_epoch={trainer.check_val_every_n_epoch}`. "
            "Remove one of the two."
        )
    trainer.check_val_every_n_epoch = None
