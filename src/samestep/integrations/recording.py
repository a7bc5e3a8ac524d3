"""Keeps the record that `samestep compare` reads, for a framework that runs the loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from samestep.data.feed import Feed
from samestep.distributed.communicator import Communicator
from samestep.engine.step_gradient import StepGradient
from samestep.lineage import Lineage
from samestep.record.contents import Evaluated
from samestep.record.facts import Trained
from samestep.record.files import ATTEMPTS
from samestep.record.recorder import Recorder

_NAME = "model"


def has_record(directory: str | Path) -> bool:
    return Path(directory, ATTEMPTS).is_file()


class Recording:
    """It does nothing unless it is open. Every rank makes the same calls."""

    def __init__(self, comm: Communicator, lineage: Lineage, loss: Sequence[Any] = ()) -> None:
        """`loss` holds the functions that compute it, and the objects that hold its settings."""
        self._loss = loss
        self._evaluated = Evaluated()
        self._comm = comm
        self._lineage = lineage
        self._recorder: Recorder | None = None

    def watching(self) -> AbstractContextManager[None]:
        """For a framework that makes its evaluations' loaders before this is open."""
        return self._evaluated.watching()

    def open(
        self, directory: str, feed: Feed, done: int, trained: Trained, earlier: str | Path | None
    ) -> None:
        """`earlier` is the directory of the run whose checkpoint was loaded, if that is known."""
        self._end(None)
        own, parent = Path(directory), Path(earlier) if earlier and done else None
        if parent and (parent.resolve() == own.resolve() or not has_record(parent)):
            parent = None
        self._evaluated.take()  # How far a sanity check has read follows the layout.
        self._recorder = Recorder(own, self._comm, feed, self._evaluated)
        self._recorder.begin(done, {_NAME: trained}, self._lineage.config, parent)

    def add_update(self, gradient: StepGradient, clip_norm: float | None) -> None:
        """Call while the gradient is in `.grad`."""
        if self._recorder:
            self._recorder.add_update(_NAME, gradient.loss, gradient.norm, clip_norm or None)
            self._recorder.note_loss(self._loss)

    def end_step(self, samples: Any) -> None:
        if self._recorder:
            self._recorder.end_step(samples)

    def flush(self) -> None:
        """Call before a checkpoint is written."""
        if self._recorder:
            self._recorder.flush()

    def close(self, error: BaseException | None) -> None:
        self._end(error)
        # The framework keeps this, and may be pickled.
        self._loss, self._evaluated = (), Evaluated()

    def _end(self, error: BaseException | None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.close(error)
