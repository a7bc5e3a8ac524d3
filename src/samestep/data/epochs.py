"""Where epochs start if no step straddles two. Steps and epochs count from 0 here."""

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

from samestep.data.ramp import Ramp


class Epoch(NamedTuple):
    number: int
    first_step: int
    steps: int
    kept: int
    """How much of it the steps hold."""
    kept_before: int


class Epochs:
    """Each is the fewest steps that hold `size`; with `drops`, the most that it fills.

    Epochs within one stage of the ramp are alike, so only the first of them is stored.
    """

    def __init__(self, ramp: Ramp, size: int, *, drops: bool) -> None:
        self._runs: list[Epoch] = []
        number = first = kept_before = 0
        while True:
            used = ramp.total(first)
            stop = ramp.reaching(used + size + 1) - 1 if drops else ramp.reaching(used + size)
            steps, kept = stop - first, min(size, ramp.total(stop) - used)
            self._runs.append(Epoch(number, first, steps, kept, kept_before))
            later = ramp.stage(first + 1) + 1
            if later == len(ramp.firsts):
                return
            # With `drops`, an epoch's end also depends on the step that does not fit in it.
            alike = max(1, (ramp.firsts[later] - 1 - drops - first) // steps)
            number, first = number + alike, first + alike * steps
            kept_before += alike * kept

    def steps_before(self, epoch: int) -> int:
        run = self._runs[bisect_right(self._runs, epoch, key=attrgetter("number")) - 1]
        return run.first_step + (epoch - run.number) * run.steps

    def holding(self, step: int) -> Epoch:
        run = self._runs[bisect_right(self._runs, step, key=attrgetter("first_step")) - 1]
        number, first, steps, kept, before = run
        later = (step - first) // steps
        return Epoch(number + later, first + later * steps, steps, kept, before + later * kept)
