"""Passes over a few samples, with every draw keyed and recorded."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch.autograd.graph import saved_tensors_hooks

from samestep.data.pack import Form, Packer
from samestep.engine.audit.noise import Noise
from samestep.engine.audit.probe import Measured, Probe, Trial
from samestep.engine.audit.samples import Rows
from samestep.engine.noise.candidates import Candidates
from samestep.errors import is_out_of_memory
from samestep.noise import draws
from samestep.noise.recording import Contrast, Recording, Seen
from samestep.noise.rules import Rule, Rules, Site
from samestep.rng.generators import next_on_host, seed_host
from samestep.rng.keys import Purpose

_NO_PART = "no part of the loss"


class Pass(NamedTuple):
    measured: Measured
    seen: list[Seen]
    has_misfit: bool
    host: dict[Site, tuple[float, float]]
    """Where `random` and NumPy ended, in the parts of the pass that drew from them."""
    packer: Packer


class _Unheld(Noise):
    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operation(*args, **kwargs)


class Trials(Probe):
    """A sample's key is its row, so a batch that holds it twice gives it the same noise twice."""

    samples: Candidates  # type: ignore[assignment]

    def __init__(self, *args: Any, modules: Mapping[int, int]) -> None:
        super().__init__(*args)
        self.has_drawn_its_own = False
        """Whether a pass has used a generator object, whose noise is the user's affair."""
        self._modules = modules

    def shapes(self, rows: Rows, rules: Mapping[Site, Rule], form: Form | None = None) -> Pass:
        """If the loss allows, a forward pass that keeps nothing, and so takes little memory."""
        trial = Trial(form=form or Form())
        try:
            with saved_tensors_hooks(lambda _: None, _refuse):
                return self.keyed(rows, rules, (), trial._replace(key=_NO_PART))
        except Exception as error:
            if is_out_of_memory(error):
                raise
        return self.keyed(rows, rules, (), trial)

    def keyed(
        self,
        rows: Rows,
        rules: Mapping[Site, Rule],
        off: Collection[Site],
        trial: Trial,
        contrast: Contrast | None = None,
    ) -> Pass:
        self._rules, self._off, self._contrast = Rules(dict(rules)), off, contrast
        self._recordings: list[Recording] = []
        self._host: dict[Site, tuple[float, float]] = {}
        self.state.restore()
        measured = self.run(rows, trial)
        self._note_host()
        self.has_drawn_its_own |= self.state.has_drawn()
        seen = [each for recording in self._recordings for each in recording.seen]
        has_misfit = any(each.has_misfit for each in self._recordings)
        return Pass(measured, seen, has_misfit, self._host, self.packer)

    def _noise(self, trial: Trial) -> Noise:
        return _Unheld(None)

    def _collating(self, rows: Rows) -> AbstractContextManager[Any]:
        return self._begin(rows, Purpose.COLLATE, 0)

    def _transferring(self, rows: Rows) -> AbstractContextManager[Any]:
        self._note_host()
        recording = self._begin(rows, Purpose.MODEL, self._step.update)
        recording.placement = self.packer.placement
        return recording

    def _computing(self) -> AbstractContextManager[Any]:
        self._recordings[-1].modules = self._modules
        return self._recordings[-1]

    def _begin(self, rows: Rows, purpose: Purpose, update: int) -> Recording:
        step = self._step
        own = draws.Rows(
            step.feed.plan.seed, purpose, step.number, update, np.array(rows), self.samples.lengths
        )
        self._recordings.append(Recording(self._rules, own, self._off, self._contrast))
        # The step's own coins, so that the pass takes the branches that the step does.
        seed_host(self._recordings[-1].step_key)
        return self._recordings[-1]

    def _note_host(self) -> None:
        recording, end = self._recordings[-1], next_on_host()
        seed_host(recording.step_key)
        if end != next_on_host():
            self._host[recording.host] = end


def _refuse(_: Any) -> NoReturn:
    raise RuntimeError("The loss needs a backward pass.")
