"""Finds the fastest of some limits from one timing a step."""

from collections.abc import Sequence

_REPEATS = 3
# Timings differ by less than this from step to step, so two such in a row end the climb.
_CLEARLY_SLOWER = 1.1


class Search:
    """Climbs while memory allows and speed holds, then times the best and its neighbours."""

    def __init__(self, limits: Sequence[int], steps: int) -> None:
        """`limits` ascend, each about twice the last. At most `steps` are timed."""
        self._limits = list(limits)
        self._steps = steps
        self._times: dict[int, list[float]] = {}
        self._at = 0
        self._fitting = 0
        """The highest that is known or expected to fit."""
        self._is_climbing = True
        self.is_over = len(limits) == 1 or steps < 1

    @property
    def limit(self) -> int:
        """The one to time next, or the choice."""
        return self._limits[self._at]

    def note(self, seconds: float, growth: float) -> None:
        """Of a token at `limit`; and by what factor the memory in use may grow."""
        self._times.setdefault(self._at, []).append(seconds)
        if self._at == max(self._times):
            self._fitting = sum(each <= max(1, growth) * self.limit for each in self._limits) - 1
        self._advance()

    def note_too_large(self, fitting: int) -> None:
        """`limit` ran out of memory, and the step was made with `fitting`."""
        self._limits = [each for each in self._limits[: self._at] if each <= fitting] or [fitting]
        self._times = {at: own for at, own in self._times.items() if at < len(self._limits)}
        self._fitting = self._at = len(self._limits) - 1
        self._is_climbing = False
        self._advance()

    def _advance(self) -> None:
        self._steps -= 1
        # Whatever disturbs a step makes it slower, so the least time is the best guide.
        times = {at: min(own) for at, own in sorted(self._times.items())}
        best = min(times, key=times.__getitem__, default=self._at)
        slower = [at for at in times if at > best and times[at] > _CLEARLY_SLOWER * times[best]]
        self._is_climbing &= self._at < self._fitting and len(slower) < 2
        near = [at for at in (best - 1, best + 1, best) if 0 <= at <= max(self._fitting, best)]
        least = min(near, key=lambda at: len(self._times.get(at, ())))
        if self._is_climbing:
            self._at = min(self._at + (1 if slower else 2), self._fitting)
            self.is_over = self._steps < 1
        else:
            self._at = least
            is_known = len(near) == 1 or len(self._times.get(least, ())) >= _REPEATS
            self.is_over = is_known or self._steps < 1
        if self.is_over:
            self._at = best
