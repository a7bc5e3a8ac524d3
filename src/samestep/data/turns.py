"""The order within one block of a mixture of samples. It is stored data, and never changes."""

from functools import partial
from heapq import heapify, heappop, heappush

import numpy as np

from samestep.arguments import Integers
from samestep.data.mixer import WHOLE

_LATER = WHOLE * 4 // 3


def in_turns(shares: Integers, owed: Integers, quotas: Integers) -> Integers:
    """The sources of a block in which each gives its quota."""
    gap = partial(widest_gap, shares, owed)
    if gap(strict := _by_deadline(shares, owed, quotas, WHOLE)) < _LATER:
        return strict
    # Many fell due at once, and held up the rest.
    return min(strict, _by_deadline(shares, owed, quotas, _LATER), key=gap)


def widest_gap(shares: Integers, owed: Integers, sources: Integers) -> int:
    """The furthest that a source with a share is from it, while `sources` give in turn."""
    rates, counts = shares[sources], np.bincount(sources, minlength=len(shares))
    behind = owed[sources] + rates * np.arange(len(sources)) - ordinals_of(sources) * WHOLE
    at_end = abs(owed + shares * len(sources) - counts * WHOLE)[shares > 0]
    return int(max(behind.max(), (WHOLE - rates - behind).max(), at_end.max()))


def ordinals_of(sources: Integers) -> Integers:
    """For each of `sources`, how often it has come before."""
    ranks, counts = np.empty_like(sources), np.bincount(sources)
    ranks[np.argsort(sources, kind="stable")] = np.arange(len(sources))
    ordinals: Integers = ranks - (counts.cumsum() - counts)[sources]
    return ordinals


def _by_deadline(shares: Integers, owed: Integers, quotas: Integers, late: int) -> Integers:
    """Of those behind, the next would first be `late` behind. If none is, it is the least ahead."""
    rates, debts, left = shares.tolist(), owed.tolist(), quotas.tolist()
    ahead = sorted((-debts[each] // rates[each], each) for each in np.flatnonzero(quotas).tolist())
    behind: list[tuple[int, int]] = []
    sources = []
    for turn in range(sum(left)):
        while ahead and ahead[0][0] <= turn:
            source = heappop(ahead)[1]
            heappush(behind, ((late - 1 - debts[source]) // rates[source], source))
        if behind:
            source = heappop(behind)[1]
        else:
            _, source = min((-debts[each] - rates[each] * (turn + 1), each) for _, each in ahead)
            ahead = [entry for entry in ahead if entry[1] != source]
            heapify(ahead)
        sources.append(source)
        debts[source] -= WHOLE
        left[source] -= 1
        if left[source]:
            heappush(ahead, (-debts[source] // rates[source], source))
    return np.array(sources, np.int64)
