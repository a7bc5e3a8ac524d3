"""Which source of a mixture comes next. It needs no dataset.

Shares and debts are whole numbers of 10^-12, so no rounding of floats enters. Checkpoints resume
into this order, so it never changes.
"""

from collections.abc import Sequence
from fractions import Fraction
from heapq import heapify, heappop, heappush
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from samestep import arguments
from samestep.data.ramp import Staged
from samestep.errors import InputError

WHOLE = 10**12
Shares = tuple[int, ...]
"""One for each source. They add up to `WHOLE`."""


def read_mix(given: Any, sources: int) -> Staged[Shares]:
    """From a weight for each source, or from a mapping of first steps to such weights."""

    def read(name: str, values: Any) -> Shares:
        if hasattr(values, "detach"):
            values = values.detach().cpu()
            values = (values.float() if values.element_size() < 4 else values).numpy()
        try:
            weights = np.array(values if isinstance(values, np.ndarray) else list(values))
        except (TypeError, ValueError):
            weights = np.array(None)
        if weights.shape != (sources,) or weights.dtype.kind not in "iuf":
            raise InputError(
                f"`{name}` is {values!r:.60}, but there are {sources:,} source(s). Pass a list "
                "with one number for each, in their order."
            )
        is_bad = ~np.isfinite(weights) | (weights < 0)
        arguments.refuse_first(name, weights, is_bad, "Use finite weights of 0 or more.")
        if not weights.any():
            raise InputError(f"Every weight of `{name}` is 0. Give a source a positive weight.")
        # As written, so that 0.7 is the same weight in float32 and in float64.
        return shares_of([Fraction(str(weight)) for weight in weights])

    return Staged.read("mix", given, read)


def shares_of(weights: Sequence[Any]) -> Shares:
    """`weights` are ints or fractions."""
    total = sum(weights)
    edges = [(2 * edge * WHOLE + total) // (2 * total) for edge in accumulate(weights, initial=0)]
    return tuple(stop - start for start, stop in pairwise(edges))


class Debts(NamedTuple):
    """All that a mixer remembers."""

    owed: Sequence[int]
    """How far each source is behind its share, in 10^-12 of a token."""
    longest: int = 1
    """The longest sample so far."""


class TokenMixer:
    """Keeps each source near its share of the tokens. Call `next_source` and `take` in turn.

    Of the sources that are behind, the next is the one that would first be a whole sample behind.
    If some already are, it is the one that is owed the most. A source with no share gives
    nothing. To change the shares, or to resume, make a new mixer from the `debts`.
    """

    def __init__(self, shares: Sequence[int], debts: Debts | None = None) -> None:
        self._shares = shares
        owed, self._longest = debts or Debts([0] * len(shares))
        self._owed = list(owed)
        """Without what the shares have earned since."""
        self._tokens = 0
        active = [source for source, share in enumerate(shares) if share]
        # While others rest with a debt, all these may be ahead.
        self._level = min(0, sum(owed[source] for source in active) // len(active))
        self._queue(active)

    @property
    def debts(self) -> Debts:
        pairs = zip(self._owed, self._shares, strict=True)
        return Debts([owed + share * self._tokens for owed, share in pairs], self._longest)

    def next_source(self) -> int:
        ahead, behind, now = self._ahead, self._behind, self._tokens
        while ahead and ahead[0][0] <= now:
            source = heappop(ahead)[1]
            room = self._longest * WHOLE - 1 - self._owed[source]
            heappush(behind, (room // self._shares[source], source))
        while behind and behind[0][0] <= now:
            self._overdue.add(heappop(behind)[1])
        if behind and not self._overdue:
            return behind[0][1]
        return max(
            self._overdue or [source for _, source in ahead],
            key=lambda source: (self._owed[source] + self._shares[source] * (now + 1), -source),
        )

    def take(self, source: int, tokens: int) -> None:
        """The source just named has given a sample of this length."""
        if self._overdue:
            self._overdue.remove(source)
        elif self._behind:
            heappop(self._behind)
        else:
            self._ahead.remove((self._falls_behind(source), source))
            heapify(self._ahead)
        self._tokens += tokens
        self._owed[source] -= tokens * WHOLE
        heappush(self._ahead, (self._falls_behind(source), source))
        if tokens > self._longest:
            self._longest = tokens
            self._queue([*self._overdue, *(source for _, source in self._ahead + self._behind)])

    def _queue(self, sources: list[int]) -> None:
        self._ahead = sorted((self._falls_behind(source), source) for source in sources)
        self._behind: list[tuple[int, int]] = []
        self._overdue: set[int] = set()

    def _falls_behind(self, source: int) -> int:
        return (self._level - self._owed[source]) // self._shares[source]
