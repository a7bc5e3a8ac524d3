"""Keeps Lightning's counters on the plan. The whole position is `global_step`.

Lightning assumes that all epochs are equally long, and works out a resumed position from the
hook that saved it.
"""

from bisect import bisect_right
from typing import Any

from samestep.data.plan import PlanSpec
from samestep.errors import InputError
from samestep.lightning import compat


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

    def position(self, back: int = 0) -> tuple[int, int]:
        """The epoch of the coming step, or of one `back` steps earlier, and its place there."""
        done = self._trainer.global_step - back
        while self._starts[-1] <= done:
            self.start(len(self._starts))
        epoch = bisect_right(self._starts, done) - 1
        return epoch, done - self._starts[epoch]

    def number(self, epoch: int, place: int) -> int:
        """The plan's number of a step."""
        return self._schedule.steps_before(epoch) + place + 1

    def last_number(self) -> int:
        """The plan's number of the step taken last, or 0."""
        return self.number(*self.position(back=1)) if self._trainer.global_step else 0

    def set_epoch(self, _: int) -> None:
        """Lightning calls this on a loader's sampler before an epoch and its hooks."""
        trainer, (epoch, _) = self._trainer, self.position()
        if epoch != trainer.fit_loop.epoch_progress.current.processed:
            raise InputError(
                f"Epoch {epoch} was ended after {trainer.global_step} steps in all, before its "
                "last one, so epochs would drift from the plan. Do not return -1 from "
                "`on_train_batch_start`; use `limit_train_batches` or `trainer.should_stop`."
            )
        self._set_length(epoch)

    def _set_length(self, epoch: int) -> None:
        trainer = self._trainer
        steps = trainer.fit_loop.max_batches = self.start(epoch + 1) - self.start(epoch)
        if isinstance(fraction := _interval(trainer), float):
            trainer.val_check_batch = max(1, int(steps * fraction))

    def restore_epoch(self) -> None:
        epoch, place = self.position()
        compat.set_epoch_progress(self._trainer, epoch, has_started=bool(place))

    def start_training(self, *, has_started: bool = False) -> None:
        """Put the loops just before the coming step. `has_started`: its epoch's hooks have run."""
        epoch, place = self.position()
        has_started |= bool(place)
        compat.set_epoch_progress(self._trainer, epoch, has_started=has_started)
        compat.forget_restart(self._trainer, skips_epoch_start=has_started)

    def return_to_last_step(self) -> None:
        """Put the loops just after the step taken last, still in its epoch."""
        epoch, place = self.position(back=1)
        self._set_length(epoch)
        compat.set_epoch_progress(self._trainer, epoch, has_started=True)
        compat.set_batch_progress(self._trainer, place + 1)

    def enter_epoch(self, place: int) -> None:
        """Call while the first batch of an epoch, or of what is left of it, is being fetched."""
        compat.set_batch_progress(self._trainer, place)


def exact_steps(trainer: Any, estimate: Any) -> Any:
    """Corrects `estimated_stepping_batches`, which multiplies one epoch's length."""
    clock = getattr(trainer.train_dataloader, "sampler", None)
    if trainer.max_epochs == -1 or not isinstance(clock, Clock):
        return estimate
    for epoch in range(1, trainer.max_epochs + 1):
        if 0 <= trainer.max_steps <= clock.start(epoch):
            return trainer.max_steps
    return clock.start(max(1, trainer.max_epochs))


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
