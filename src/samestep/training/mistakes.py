"""What the user's loop must not do between updates, on any layout.

Every rank runs the same loop, so all raise alike, and before the update or the save.
"""

from collections.abc import Collection
from typing import Any

from samestep.checkpoint.compat import with_inner
from samestep.engine.findings import STEPPED_TWICE, UNSAVED_STATE, how_to_accept
from samestep.errors import InputError
from samestep.training.applied import AppliedGradients
from samestep.training.learner import LearnerRecord
from samestep.training.state import State
from samestep.training.unsaved import Unsaved
from samestep.training.unsaved_weights import UnsavedWeights


class Mistakes:
    """Make it when the first step begins, after any resume."""

    def __init__(self, state: State, accept: Collection[str], *, is_saved: bool) -> None:
        # With no checkpoints there is no resume, and so nothing to lose.
        watches = is_saved and UNSAVED_STATE not in accept
        self.unsaved = Unsaved(state) if watches else None
        self.weights = UnsavedWeights(state) if watches else None
        self._parts = {
            record: [] if STEPPED_TWICE in accept else with_inner(record.schedulers)
            for record in state.learners.values()
        }
        watched = [] if STEPPED_TWICE in accept else state.learners.values()
        self._applied = AppliedGradients({each for record in watched for each in record.optimizers})
        self._clocks: dict[int, Any] = {}
        """Where samestep left each scheduler. By id, since learners may share one."""
        for record in self._parts:
            self._note_clocks(record)

    def before_update(self, number: int, name: str, record: LearnerRecord) -> None:
        for part in self._parts[record]:
            before, now = self._clocks[id(part)], _clock(part)
            # The loop may turn one back, to restart it or to undo some steps.
            if before is not None and now is not None and now > before:
                raise InputError(
                    f"Step {number}: the loop has stepped the {type(part).__name__} of "
                    f'"{name}", which its learner steps after each update, so the schedule would '
                    "run too fast. Remove that `step()`. For a schedule in epochs, put the "
                    "scheduler in the run's `state` and not in the `Learner`. "
                    + how_to_accept(STEPPED_TWICE)
                )
        if self.unsaved:
            self.unsaved.check(number)
        for optimizer in record.optimizers:
            self._applied.forget(optimizer)

    def after_update(self, number: int, name: str, record: LearnerRecord, *, applied: bool) -> None:
        for optimizer in record.optimizers:
            self._applied.note(number, name, optimizer)
        self._note_clocks(record)
        if not applied:  # The loop may step the schedulers in its place.
            self._clocks |= dict.fromkeys(map(id, self._parts[record]))
        if self.unsaved:
            self.unsaved.note_update()

    def before_save(self, number: int) -> None:
        if self.unsaved and self.weights:
            self.unsaved.check(number)
            self.weights.check(number)

    def _note_clocks(self, record: LearnerRecord) -> None:
        for part in self._parts[record]:
            self._clocks[id(part)] = _clock(part)


def _clock(scheduler: Any) -> Any:
    return getattr(scheduler, "last_epoch", None)
