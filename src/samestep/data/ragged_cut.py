"""Cuts rows of unequal length into pieces that need little padding.

The cheapest cut often has one huge piece, of the samples that were truncated to one length. It
would set the peak memory, and put all the dearest tokens on one rank, so it is split.
"""

import heapq
from collections import deque
from dataclasses import replace
from itertools import pairwise

import numpy as np

from samestep.arguments import Integers
from samestep.data.layout import Layout

# A piece is split above this many times the average piece, and this many times a call's cost.
_OUTLIER_RATIO, _OUTLIER_CALLS = 1.5, 24


def ragged_cut(lengths: Integers, layout: Layout, processes: int) -> list[list[Integers]]:
    # Longest first, so that a step that will run out of memory does so at once.
    order = np.argsort(-lengths, kind="stable").astype(np.int64)
    descending = lengths[order]
    runs = _cheapest_runs(descending.tolist(), layout)
    sizes = [(stop - start) * int(descending[start]) for start, stop in runs]
    if max(sizes) > (limit := _outlier_limit(sizes, int(descending[0]), layout)):
        layout = replace(layout, micro_tokens=limit)
        runs = _cheapest_runs(descending.tolist(), layout)
    if processes == 1:
        return [[order[start:stop] for start, stop in runs]]
    shares = []
    for own_runs in _balance(runs, layout.row_costs(descending.tolist()), layout, processes):
        if own_runs:
            own = np.concatenate([np.arange(*run) for run in own_runs])
            recut = _cheapest_runs(descending[own].tolist(), layout)
            shares.append([order[own[start:stop]] for start, stop in recut])
    return shares


def _outlier_limit(sizes: list[int], longest: int, layout: Layout) -> int:
    # With room for three rows, a model with BatchNorm is never left a single one.
    least = (2 * layout.least_rows - 1) * longest
    return max(
        int(_OUTLIER_RATIO * sum(sizes) / len(sizes)), _OUTLIER_CALLS * layout.call_cost, least
    )


def _cheapest_runs(lengths: list[int], layout: Layout) -> list[tuple[int, int]]:
    """The cheapest division of descending `lengths` into consecutive pieces, in linear time.

    The cost of ending at `stop` with a piece that begins at `start` is a line in `stop`. A later
    start has a flatter line and a later limit, so once it is the best, no earlier one is again.
    """
    size, least, costs = len(lengths), layout.least_rows, layout.row_costs(lengths)
    single_row_penalty = (layout.call_cost + costs[0]) * size if least > 1 else 0
    best, starts = [0] * (size + 1), [0] * (size + 1)
    # Each line: the first `stop` that it is best for, start, intercept, slope, the last `stop`.
    lines: deque[tuple[int, int, int, int, int]] = deque()
    for stop in range(1, size + 1):
        if (start := stop - least) >= 0:
            slope = costs[start]
            intercept, takeover = best[start] - start * slope, stop
            while lines:
                since, _, old_intercept, old_slope, old_last = lines[-1]
                takeover = old_last + 1
                if old_slope > slope:
                    takeover = min(takeover, (intercept - old_intercept) // (old_slope - slope) + 1)
                elif intercept < old_intercept:
                    takeover = stop
                if takeover > max(since, stop):
                    break
                lines.pop()
                takeover = max(takeover, stop)
            last = start + layout.most_rows(lengths[start])
            lines.append((takeover, start, intercept, slope, last))
        while len(lines) > 1 and lines[1][0] <= stop:
            lines.popleft()
        cheapest, start = best[stop - 1] + costs[stop - 1] + single_row_penalty, stop - 1
        if lines and lines[0][4] >= stop and lines[0][2] + lines[0][3] * stop <= cheapest:
            cheapest, start = lines[0][2] + lines[0][3] * stop, lines[0][1]
        best[stop], starts[stop] = cheapest + layout.call_cost, start
    edges = [size]
    while edges[-1]:
        edges.append(starts[edges[-1]])
    return list(pairwise(reversed(edges)))


def _balance(
    runs: list[tuple[int, int]], costs: list[int], layout: Layout, processes: int
) -> list[list[tuple[int, int]]]:
    """Deal `runs` to the ranks, splitting some, so that the slowest rank is as fast as can be."""

    def deal(ceiling: int) -> list[list[tuple[int, int]]] | None:
        shares: list[list[tuple[int, int]]] = [[] for _ in range(processes)]
        loads = [(0, rank) for rank in range(processes)]
        for start, stop in runs:
            while start < stop:
                load, rank = loads[0]
                rows = min(stop - start, (ceiling - load - layout.call_cost) // costs[start])
                if rows < stop - start:
                    rows = min(rows, stop - start - layout.least_rows)
                if rows < min(layout.least_rows, stop - start):
                    return None
                heapq.heapreplace(loads, (load + layout.call_cost + rows * costs[start], rank))
                shares[rank].append((start, start + rows))
                start += rows
        return shares

    total = sum(layout.call_cost + (stop - start) * costs[start] for start, stop in runs)
    too_low = sum(costs) // processes
    ceiling = total // processes + layout.call_cost + costs[0]
    while (best := deal(ceiling)) is None:
        too_low, ceiling = ceiling, 2 * ceiling
    while ceiling - too_low > max(1, ceiling // 200):
        middle = (too_low + ceiling) // 2
        if (shares := deal(middle)) is None:
            too_low = middle
        else:
            best, ceiling = shares, middle
    return best
