"""Divides a sequence of lengths into steps under a token budget."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

import numpy as np

from samestep.arguments import Integers


def _running_total(lengths: Integers) -> Sequence[int]:
    # bisect is several times faster on a memoryview than on an array, and needs no list.
    return np.concatenate(([0], np.cumsum(lengths))).data


def fill(lengths: Integers, budget: int) -> list[int]:
    """The steps' edges, from 0 to the end, when each takes samples until one does not fit."""
    total = _running_total(lengths)
    edges = [0]
    while edges[-1] < len(lengths):
        edges.append(bisect_right(total, total[edges[-1]] + budget, edges[-1]) - 1)
    return edges


def fill_evenly(lengths: Integers, budget: int) -> list[int]:
    """As many steps as `fill` makes, with the last one's spare room spread over the others."""
    total = _running_total(lengths)
    earliest = [len(lengths) - edge for edge in reversed(fill(lengths[::-1], budget))]
    edges = [0]
    for done, least in enumerate(earliest[1:]):
        used = total[edges[-1]]
        fair_share = (total[-1] - used) // (len(earliest) - 1 - done)
        most = bisect_right(total, used + budget) - 1
        edges.append(max(least, min(most, bisect_left(total, used + fair_share))))
    return edges


def fair_drop(lengths: Integers, budget: int, candidates: Callable[[int], Integers]) -> Integers:
    """The positions to leave out so that the short last step disappears.

    Leaving out the last step itself would be unfair: it starts with the sample that overflowed
    the step before, which tends to be long. Here samples leave in a random order of their own
    until the rest fits, and whether one leaves never depends on its own length.
    """
    edges = fill(lengths, budget)
    if budget - lengths[edges[-2] :].sum() < lengths.min() or len(edges) == 2:
        return candidates(0)

    def fits(count: int) -> bool:
        return len(fill(np.delete(lengths, candidates(count)), budget)) < len(edges)

    enough = edges[-1] - edges[-2]
    while not fits(enough):
        enough = min(2 * enough, len(lengths) - 1)
    return candidates(bisect_left(range(enough), True, key=fits))
