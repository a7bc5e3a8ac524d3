"""Tells a run's record, which `samestep compare` reads, what the run is and does."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samestep.config import Config
from samestep.data.feed import Feed
from samestep.distributed.communicator import Communicator
from samestep.losses.terms import Loss
from samestep.record.contents import Evaluated
from samestep.record.facts import Trained
from samestep.record.recorder import Recorder
from samestep.training.entries import ModuleEntry
from samestep.training.state import State
from samestep.training.step import StepRecord


class Recording:
    """Every rank makes one, and makes the same calls, inside `comm.together()`."""

    def __init__(
        self, directory: Path, comm: Communicator, feed: Feed, state: State, config: Config | None
    ) -> None:
        self._state = state
        self._config = config
        self._evaluated = Evaluated()
        self._recorder = Recorder(directory, comm, feed, self._evaluated)

    def open(self, stack: ExitStack, finished_steps: int, parent: Path | None) -> None:
        """With the state loaded. `parent` is the run that this one has just branched from."""
        learners = self._state.learners
        entries = self._state.entries
        beside = [
            s for n, entry in entries.items() if n not in learners for s in entry.schedulers()
        ]
        trained = {}
        for name, each in learners.items():
            stepped_by_loop = [s for s in beside if any(s.optimizer is o for o in each.optimizers)]
            schedulers = [*each.schedulers, *stepped_by_loop]
            trained[name] = Trained(each.model, each.optimizers, schedulers, each.precision)
        for name, entry in entries.items():
            if isinstance(entry, ModuleEntry) and name not in learners:
                trained[name] = Trained(entry.model)
        self._recorder.begin(finished_steps, trained, self._config, parent)
        stack.push(lambda _, error, __: self._recorder.close(error))
        for name, learner in learners.items():
            # After the step the rates are the next update's, and some kernels have used up `.grad`.
            hook = torch.compiler.disable(partial(self._before_step, name))
            with suppress(AttributeError):  # A wrapper that never ran `Optimizer.__init__`.
                stack.enter_context(learner.optimizers[0].register_step_pre_hook(hook))

    def _before_step(self, name: str, *_: Any) -> None:
        self._recorder.take_gradient(name)

    @contextmanager
    def evaluating(self, step: StepRecord | None) -> Iterator[None]:
        """Wraps an evaluation, also one before the run is entered or after it is left."""
        with self._evaluated.watching():
            yield
        self._recorder.share_evaluated(step.number if step else None)

    def note_update(self, step: StepRecord, learner: str, result: Mapping[str, Any]) -> None:
        """The update's clipped gradient is still in `.grad`."""
        limit = self._state.learners[learner].clip_norm
        self._recorder.add_update(learner, result["loss"], result["grad_norm"], limit)

    def note_loss(self, loss: Loss) -> None:
        self._recorder.note_loss([loss])

    def end_step(self, step: StepRecord) -> None:
        """Before the feed lets go of the step's samples."""
        self._recorder.end_step(step.samples)

    def flush(self) -> None:
        """Before a checkpoint is written."""
        self._recorder.flush()
