"""Tells a run's record, which `samestep compare` reads, what the run is and does."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from samestep.data.feed import Feed
from samestep.distributed.communicator import Communicator
from samestep.training.state import State
from samestep.training.step import StepRecord


class Recording:
    """Every rank makes one, and makes the same calls, inside `comm.together()`."""

    def __init__(self, directory: Path, comm: Communicator, feed: Feed, state: State) -> None:
        self._directory, self._comm, self._feed, self._state = directory, comm, feed, state

    def open(
        self,
        stack: ExitStack,
        finished_steps: int,
        config: Mapping[str, Any] | None,
        parent: Path | None,
    ) -> None:
        """With the state loaded. `parent` is the run that this one has just branched from."""

    def note_update(self, step: StepRecord, learner: str, result: Mapping[str, Any]) -> None:
        """The update's clipped gradient is still in `.grad`."""

    def end_step(self, step: StepRecord) -> None:
        """Before the feed lets go of the step's samples."""

    def flush(self) -> None:
        """Before a checkpoint is written."""
