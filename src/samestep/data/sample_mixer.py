"""Which source of a mixture gives the k-th sample, found without the samples before it.

A stage is divided into blocks. The counts at a block's edges are found by halving, and only within
it do the sources take turns. Checkpoints resume into this order, so none of its numbers may change.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from samestep.arguments import Integers
from samestep.data.mixer import WHOLE, Shares
from samestep.data.quotas import class_of, quotas_of
from samestep.data.ramp import Ramp, Staged
from samestep.data.turns import in_turns, widest_gap

Exact = NDArray[np.object_]
"""Python's ints, which cannot overflow."""

_BLOCK = 1024
_BOUND = 2 * WHOLE - WHOLE // 100  # The rest is for the rounding of the shares.
_CHECKED_FOR_A_SOURCE = 4
_LASTING_DEBT = WHOLE * 3 // 5
_SHIFTS = range(-16 * WHOLE, 16 * WHOLE, WHOLE >> 24)


class SampleMixer:
    """The source of a run's k-th sample, from 0, in time and memory that do not grow with k.

    Every step is full, and a source with no share gives nothing. What a stage leaves owed goes on
    to the next, so that no stage affects an earlier one. But for any such order there are stages
    that take a source 2 samples from its share. Only with those does it look ahead: it fixes the
    counts of the stages from some earlier one on, and goes further back until that is enough.
    """

    def __init__(self, mix: Staged[Shares], ramp: Ramp) -> None:
        self._shares = mix.values
        self._starts = [ramp.total(first - 1) for first in mix.firsts]
        self._lengths = [stop - start for start, stop in pairwise(self._starts)]
        nothing = np.zeros(len(mix.values[0]), np.int64)
        self._beginnings = [(nothing, nothing)]
        """Each stage's counts and debts."""
        self.quotas: dict[int, Integers] = {}
        """The counts within the stages in which it looks ahead."""
        first, back = self._straying(0), 1
        while first:
            first, back = max(first - back, 0), 2 * back
            found = quotas_of(self._shares[first:], self._lengths[first:])
            self.quotas = dict(enumerate(found, first))
            if not self._straying(first):
                break

    def counts(self, position: int) -> Integers:
        """How many of the first `position` samples each source gives."""
        nth = bisect_right(self._starts, position) - 1
        return self._beginnings[nth][0] + self._stage(nth).counts(position - self._starts[nth])

    def sources(self, start: int, stop: int) -> Integers:
        parts = [np.empty(0, np.int64)]
        while start < stop:
            nth = bisect_right(self._starts, start) - 1
            block, within = divmod(start - self._starts[nth], _BLOCK)
            parts.append(self._stage(nth).block(block)[within : within + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def _straying(self, first: int) -> int:
        """Works out the stages from `first` on, up to one that passes the bound. 0 is none."""
        del self._beginnings[first + 1 :]
        self._stages: dict[int, _Stage] = {}
        for nth in range(first, len(self._shares)):
            stage = self._stage(nth)
            if nth and 0 not in self.quotas and stage.strays():
                return nth
            if nth < len(self._lengths):
                counts = stage.counts(self._lengths[nth])
                self._beginnings.append((self._beginnings[nth][0] + counts, stage.owed(counts)))
        return 0

    def _stage(self, nth: int) -> "_Stage":
        if nth not in self._stages:
            length = self._lengths[nth] if nth < len(self._lengths) else None
            stage = _Stage(
                self._shares[nth], self._beginnings[nth][1], length, self.quotas.get(nth)
            )
            self._stages = dict([*self._stages.items()][-1:]) | {nth: stage}
        return self._stages[nth]


class _Stage:
    """Constant shares. Its length changes no sample, unless its counts are fixed as `quotas`."""

    def __init__(
        self, shares: Shares, owed: Integers, length: int | None, quotas: Integers | None
    ) -> None:
        self._shares, self._owed = np.array(shares, np.int64), owed
        self._length, self._quotas = length, quotas
        self._largest_first = np.argsort(-self._shares, kind="stable")[: np.count_nonzero(shares)]
        sizes = [class_of(shares[source]) for source in self._largest_first]
        self._classes = np.split(self._largest_first, np.flatnonzero(np.diff(sizes)) + 1)
        self._level = owed[self._largest_first].sum() // len(self._largest_first)
        """The mean debt, which only sources at rest could take over."""
        self._edges: dict[int, Integers] = {}
        self._blocks: dict[int, Integers] = {}

    def counts(self, position: int) -> Integers:
        nth, within = divmod(position, _BLOCK)
        sources = self.block(nth)[:within] if within else np.empty(0, np.int64)
        return self._before(nth) + np.bincount(sources, minlength=len(self._shares))

    def owed(self, counts: Integers) -> Integers:
        """Once the sources have given so many."""
        owed: Integers = (self._due(int(counts.sum())) - _exact(counts) * WHOLE).astype(np.int64)
        return owed

    def block(self, nth: int) -> Integers:
        """Its sources, in order."""
        if nth not in self._blocks:
            before = self._before(nth)
            quotas = self._before(nth + 1) - before
            sources = in_turns(self._shares, self.owed(before) - self._level, quotas)
            sources = sources[: self._length and self._length - nth * _BLOCK]
            # A loader reads some blocks ahead of the log.
            self._blocks = dict([*self._blocks.items()][-31:]) | {nth: sources}
        return self._blocks[nth]

    def strays(self) -> bool:
        """Whether the debts that it begins with take a source to the bound."""
        if self._length and abs(self.owed(self.counts(self._length))).max() >= _BOUND:
            return True
        blocks = -(-_CHECKED_FOR_A_SOURCE * len(self._largest_first) // _BLOCK)
        if self._length and self._length <= blocks * _BLOCK:
            blocks = -(-self._length // _BLOCK)
        else:
            # What the commoner classes still owe may last, and each swings about its part of it.
            sizes = np.cumsum(list(map(len, self._classes)))
            together = self.owed(self._before(blocks))[self._largest_first].cumsum()[sizes - 1]
            if (abs(together) >= _LASTING_DEBT * (sizes + 1)).any():
                return True
        sources = np.concatenate([self.block(nth) for nth in range(blocks)])
        return widest_gap(self._shares, self._owed, sources) >= _BOUND

    def _due(self, position: int) -> Exact:
        due: Exact = _exact(self._owed) + _exact(self._shares) * position
        return due

    def _before(self, nth: int) -> Integers:
        """The counts before a block, which lie between those at two edges further apart."""
        if not nth:
            return np.zeros_like(self._shares)
        position, reach = nth * _BLOCK, nth & -nth
        if self._quotas is not None and position >= self._quotas.sum():
            return self._quotas
        if (counts := self._edges.pop(nth, None)) is None:
            if reach < nth:
                least, most = self._before(nth - reach), self._before(nth + reach)
            else:
                least = self._before(nth // 2)
                most = position * np.sign(self._shares) if self._quotas is None else self._quotas
            counts = _by_classes(self._classes, self._due(position), least, most, position)
        self._edges = dict([*self._edges.items()][-63:]) | {nth: counts}
        return counts


def _by_classes(
    classes: list[Integers], due: Exact, least: Integers, most: Integers, total: int
) -> Integers:
    """Counts near `due` that add up to `total`.

    Each class's total is rounded first. Otherwise many rare sources could all be rounded one way,
    and the common ones would have to make up for it until those come again.
    """
    sums = [
        (len(own), due[own].sum(), int(least[own].sum()) * WHOLE, int(most[own].sum()) * WHOLE)
        for own in classes
    ]

    def shifted(shift: int) -> list[int]:
        return [min(max(owed + size * shift, low), high) for size, owed, low, high in sums]

    shift = _SHIFTS[bisect_left(_SHIFTS, total * WHOLE, key=lambda each: sum(shifted(each)))]
    edges = [(edge + WHOLE // 2) // WHOLE for edge in accumulate(shifted(shift), initial=0)]
    counts = np.zeros_like(least)
    for own, (start, stop) in zip(classes, pairwise(edges), strict=True):
        counts[own] = _most_owed(due[own], least[own], most[own], stop - start)
    return counts


def _most_owed(due: Exact, least: Integers, most: Integers, total: int) -> Integers:
    """The counts if, from `least` on, each sample goes to the source that is owed the most."""
    whole, level = (due // WHOLE).astype(np.int64), 0
    counts: Integers
    while (whole + level + 1).clip(least, most).sum() < total:
        level += 1
    while (counts := (whole + level).clip(least, most)).sum() > total:
        level -= 1
    can_grow = np.flatnonzero((whole + level + 1).clip(least, most) > counts)
    by_remainder = np.argsort(-(due[can_grow] % WHOLE).astype(np.int64), kind="stable")
    counts[can_grow[by_remainder[: total - counts.sum()]]] += 1
    return counts


def _exact(numbers: Integers) -> Exact:
    return numbers.astype(object)
