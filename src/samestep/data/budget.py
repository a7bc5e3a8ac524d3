"""Divides a sequence of lengths into steps under a token budget."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

import numpy as np

from samestep.arguments import Integers

Budget = int | Callable[[int], int]
"""The same for all steps, or that of each, counted from 0."""


def _of_each(budget: Budget) -> Callable[[int], int]:
    return budget if callable(budget) else lambda _: budget


def _running_total(lengths: Integers) -> Sequence[int]:
    # bisect is several times faster on a memoryview than on an array, and needs no list.
    return np.concatenate(([0], np.cumsum(lengths))).data


def fill(lengths: Integers, budget: Budget) -> list[int]:
    """The steps' edges, from 0 to the end, when each takes samples until one does not fit."""
    total, room = _running_total(lengths), _of_each(budget)
    edges = [0]
    while edges[-1] < len(lengths):
        edges.append(bisect_right(total, total[edges[-1]] + room(len(edges) - 1), edges[-1]) - 1)
    return edges


def fill_evenly(lengths: Integers, budget: Budget) -> list[int]:
    """As many steps as `fill` makes, with the last one's spare room spread over the others."""
    total = _running_total(lengths)
    rooms = list(map(_of_each(budget), range(len(fill(lengths, budget)) - 1)))
    # Filled from the end, the steps may be fewer, if the last ones are the largest.
    backwards = fill(lengths[::-1], lambda nth: rooms[-1 - nth])
    backwards += [len(lengths)] * (len(rooms) + 1 - len(backwards))
    edges, room_left = [0], sum(rooms)
    for room, rest in zip(rooms, backwards[-2::-1], strict=True):
        used = total[edges[-1]]
        fair_share = max(1, (total[-1] - used) * room // room_left)
        most = bisect_right(total, used + room) - 1
        edges.append(max(len(lengths) - rest, min(most, bisect_left(total, used + fair_share))))
        room_left -= room
    return edges


def fair_drop(lengths: Integers, budget: Budget, candidates: Callable[[int], Integers]) -> Integers:
    """The positions to leave out so that the short last step disappears.

    Leaving out the last step itself would be unfair: it starts with the sample that overflowed
    the step before, which tends to be long. Here samples leave in a random order of their own
    until the rest fits, and whether one leaves never depends on its own length.
    """
    edges = fill(lengths, budget)
    spare = _of_each(budget)(len(edges) - 2) - lengths[edges[-2] :].sum()
    if spare < lengths.min() or len(edges) == 2:
        return candidates(0)

    def fits(count: int) -> bool:
        return len(fill(np.delete(lengths, candidates(count)), budget)) < len(edges)

    enough = edges[-1] - edges[-2]
    while not fits(enough):
        enough = min(2 * enough, len(lengths) - 1)
    return candidates(bisect_left(range(enough), True, key=fits))
