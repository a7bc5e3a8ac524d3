"""Which source of a mixture gives the k-th sample, found without the samples before it.

`TokenMixer` needs every earlier turn. So the run is divided into blocks, at whose ends the counts
are the rounded shares, and it only orders each block. Checkpoints resume into this order, so
neither it nor the sizes of the blocks ever change.
"""

from bisect import bisect_right
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.arguments import Integers
from samestep.data.mixer import WHOLE, Debts, Shares, TokenMixer, shares_of
from samestep.data.ramp import Ramp, Staged

Exact = NDArray[np.object_]
"""Python's ints, which cannot overflow."""

_SHORTEST_BLOCK = 1024
_BLOCK_FOR_A_SOURCE = 32
_FEWEST_IN_A_BLOCK = 4
_AT_ONCE = 1 << 16


class SampleMixer:
    """The source of a run's k-th sample, from 0, in time and memory that do not grow with k.

    Every step is full. What a stage leaves owed goes on to the next, and no stage affects an
    earlier one. A source with no share gives nothing.
    """

    def __init__(self, mix: Staged[Shares], ramp: Ramp) -> None:
        self._shares = mix.values
        self._starts = [ramp.total(first - 1) for first in mix.firsts]
        nothing = np.zeros(len(mix.values[0]), np.int64)
        self._beginnings = [(nothing, _exact(nothing))]
        """Each stage's counts and debts."""
        self._stages: dict[int, _Sequence] = {}

    def counts(self, position: int) -> Integers:
        """How many of the first `position` samples each source gives."""
        nth = max(bisect_right(self._starts, position - 1) - 1, 0)
        stage = self._stage(nth)
        return self._beginnings[nth][0] + stage.counts(position - self._starts[nth])

    def sources(self, start: int, stop: int) -> Integers:
        parts = [np.empty(0, np.int64)]
        while start < stop:
            nth = bisect_right(self._starts, start) - 1
            first, end = self._starts[nth], min(stop, start + _AT_ONCE, *self._starts[nth + 1 :])
            parts.append(self._stage(nth).sources(start - first, end - first))
            start = end
        return np.concatenate(parts)

    def _stage(self, nth: int) -> "_Sequence":
        while len(self._beginnings) <= nth:
            last = len(self._beginnings) - 1
            (before, owed), length = (
                self._beginnings[last],
                self._starts[last + 1] - self._starts[last],
            )
            counts = self._stage(last).counts(length)
            owed = _owed_after(owed, _exact(self._shares[last]), counts)
            self._beginnings.append((before + counts, owed))
        if nth not in self._stages:
            stage = _Sequence(_exact(self._shares[nth]), self._beginnings[nth][1])
            self._stages = dict([*self._stages.items()][-1:]) | {nth: stage}
        return self._stages[nth]


class _Sequence:
    """Constant shares. An opening block of all sources settles the debts that can be settled.

    After it, the sources that appear in every block go on as `_Blocks`. The rare ones go on as a
    `_Sequence` of their own, at evenly spaced places.
    """

    def __init__(self, shares: Exact, owed: Exact) -> None:
        self._shares, self._owed = shares, owed
        is_active = shares > 0
        self._block = block = max(_SHORTEST_BLOCK, _BLOCK_FOR_A_SOURCE * int(is_active.sum()))
        self._is_rare = is_rare = is_active & (shares * block < _FEWEST_IN_A_BLOCK * WHOLE)
        due = np.zeros_like(owed)
        due[is_active] = _levelled((owed + shares * block)[is_active], block)
        rare, self._phase = divmod(due[is_rare].sum() + WHOLE // 2, WHOLE)
        self._quotas = np.zeros(len(shares), np.int64)
        for members, total in ((is_rare, rare), (is_active & ~is_rare, block - rare)):
            self._quotas[members] = _rounded(due[members], total)
        self._opening = np.empty(0, np.int64)

    def counts(self, position: int) -> Integers:
        if position < self._block:
            return np.bincount(self.sources(0, position), minlength=len(self._shares))
        counts, rare = self._quotas.copy(), self._rare_before(position - self._block)
        amounts = position - self._block - rare, rare
        for (members, group), amount in zip(self._groups, amounts, strict=True):
            if amount:
                counts[members] += group.counts(amount)
        return counts

    def sources(self, start: int, stop: int) -> Integers:
        if start < self._block and len(self._opening) < min(stop, self._block):
            turns = min(2 * stop, self._block)  # A short stage needs few.
            self._opening = _in_turns(self._shares, self._owed, self._quotas, turns)
        opening = self._opening[start:stop]
        if stop <= self._block:
            return opening
        start, stop = max(start - self._block, 0), stop - self._block
        phase = (self._phase + start * self._rare_share) % WHOLE
        is_rare = np.diff((phase + np.arange(stop - start + 1) * self._rare_share) // WHOLE) > 0
        rare, sources = self._rare_before(start), np.empty(stop - start, np.int64)
        for (members, group), first, places in zip(
            self._groups, (start - rare, rare), (~is_rare, is_rare), strict=True
        ):
            if amount := int(places.sum()):
                sources[places] = members[group.sources(first, first + amount)]
        return np.concatenate([opening, sources])

    def _rare_before(self, position: int) -> int:
        return int((self._phase + position * self._rare_share) // WHOLE)

    @cached_property
    def _rare_share(self) -> int:
        return int(self._shares[self._groups[1][0]].sum())

    @cached_property
    def _groups(self) -> list[tuple[Integers, Any]]:
        """The common sources and the rare ones: their numbers, and their order among themselves."""
        shares, is_active = self._shares, self._shares > 0
        owed = _owed_after(self._owed, shares, self._quotas)
        is_common = is_active & ~self._is_rare
        # `_Blocks` can take back nothing from a source that is still far ahead.
        is_common &= owed + shares * self._block >= owed[is_common].max() + 2 * WHOLE
        early = self._phase - WHOLE // 2
        groups: list[tuple[Integers, Any]] = []
        for belongs, kind, shift in (
            (is_common, partial(_Blocks, block=self._block), early),
            (is_active & ~is_common, _Sequence, -early),
        ):
            members = np.flatnonzero(belongs)
            own = _exact(shares_of(shares[members].tolist())) if len(members) else None
            group = None if own is None else kind(own, owed[members] + own * shift // WHOLE)
            groups.append((members, group))
        return groups


class _Blocks:
    """The counts at each block's end are the rounded shares, so a block needs no earlier one."""

    def __init__(self, shares: Exact, owed: Exact, block: int) -> None:
        self._shares, self._block = shares, block
        self._owed = owed
        self._dealt: dict[int, tuple[Integers, Integers]] = {}

    def counts(self, position: int) -> Integers:
        nth, within = divmod(position, self._block)
        before, sources = self._deal(nth)
        return before + np.bincount(sources[:within], minlength=len(before))

    def sources(self, start: int, stop: int) -> Integers:
        first, within = divmod(start, self._block)
        blocks = [self._deal(nth)[1] for nth in range(first, -(-stop // self._block))]
        return np.concatenate(blocks)[within : within + stop - start]

    def _before(self, nth: int) -> Integers:
        if not nth:
            return np.zeros(len(self._shares), np.int64)
        total = nth * self._block
        return _rounded(_levelled(self._owed + self._shares * total, total), total)

    def _deal(self, nth: int) -> tuple[Integers, Integers]:
        if nth not in self._dealt:
            before = self._before(nth)
            owed, quotas = _owed_after(self._owed, self._shares, before), self._before(nth + 1)
            sources = _in_turns(self._shares, owed, quotas - before, self._block)
            # A loader reads a block or two ahead of the log.
            self._dealt = dict([*self._dealt.items()][-7:]) | {nth: (before, sources)}
        return self._dealt[nth]


def _in_turns(shares: Exact, owed: Exact, quotas: Integers, turns: int) -> Integers:
    """The first `turns` sources of a block in which each gives its quota."""
    mixer = TokenMixer(np.where(quotas > 0, shares, 0).tolist(), Debts(owed.tolist()))
    left, sources = quotas.tolist(), []
    for _ in range(turns):
        sources.append(source := mixer.next_source())
        left[source] -= 1
        mixer.take(source, 1, is_last=not left[source])
    return np.array(sources, np.int64)


def _levelled(due: Exact, total: int) -> Exact:
    """Shifts all alike, but none below 0, so that they add up to `total` samples."""
    is_above = np.ones(len(due), np.bool_)
    while True:
        lowered: Exact = due - (due[is_above].sum() - total * WHOLE) // int(is_above.sum())
        if (lowered[is_above] >= 0).all():
            return np.where(is_above, lowered, 0)
        is_above &= lowered >= 0


def _rounded(due: Exact, total: int) -> Integers:
    """Whole samples that add up to `total`: the largest remainders are rounded up."""
    counts: Integers = (due // WHOLE).astype(np.int64)
    by_remainder = np.argsort(-(due % WHOLE).astype(np.int64), kind="stable")
    counts[by_remainder[: total - counts.sum()]] += 1
    return counts


def _owed_after(owed: Exact, shares: Exact, counts: Integers) -> Exact:
    after: Exact = owed + shares * int(counts.sum()) - _exact(counts) * WHOLE
    return after


def _exact(numbers: Any) -> Exact:
    return np.asarray(numbers, np.int64).astype(object)
