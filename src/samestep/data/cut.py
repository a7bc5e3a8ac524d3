"""Divides a step into micro-batches and deals them to the ranks.

The cut is a pure function of the step's lengths and the layout. A piece costs its padded tokens
(rows x longest) plus a fixed amount for the call.

The cheapest cut often has one huge piece, of the samples that were truncated to one length. It
would set the peak memory, and put all the dearest tokens on one rank, so it is split.
"""

import heapq
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from samestep.arguments import Integers
from samestep.data.groups import group_sizes

# What one more forward and backward call costs, in tokens. A GPU idles on small pieces.
CPU_CALL_COST = 48
GPU_CALL_COST = 1024

# A piece is split above this many times the average piece, and this many times a call's cost.
_OUTLIER_RATIO, _OUTLIER_CALLS = 1.5, 24
# In bitwise mode a rank holds a gradient for each run of pieces that it cannot add up alone.
_MOST_SCATTERED_PIECES = 4
_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Layout:
    """The machine's side of a step."""

    processes: int = 1
    micro_batch: int | None = None
    micro_tokens: int | None = None
    call_cost: int = CPU_CALL_COST
    least_rows: int = 1
    """2 for models with BatchNorm. The limits above come first."""
    bitwise: bool = False
    """Whether the pieces must not depend on `processes`."""
    norm_group: int | None = None
    """The plan's. Pieces and ranks then hold whole groups, in the step's order."""
    groups_apart: bool = False
    """Whether a piece holds only one group."""

    def most_rows(self, longest: int) -> int:
        by_tokens = self.micro_tokens // longest if self.micro_tokens else _UNLIMITED
        return max(1, min(by_tokens, self.micro_batch or _UNLIMITED))

    def halved(self, rows: int, longest: int | None) -> "Layout":
        """The limits to try after a piece of this shape ran out of memory."""
        half = (rows + 1) // 2
        if self.norm_group:
            half = (len(group_sizes(rows, self.norm_group)) + 1) // 2 * self.norm_group
        if longest is None:
            return replace(self, micro_batch=half)
        return replace(self, micro_tokens=half * longest)


class Piece(NamedTuple):
    """One micro-batch."""

    ordinal: int
    """Its place among the step's pieces on all ranks."""
    positions: Integers
    """Its samples' places in the step."""


def cut(rows: int, lengths: Integers | None, layout: Layout) -> list[list[Piece]]:
    """Each rank's pieces of a step of `rows` samples; not to be changed. Rank 0 has one."""
    return _cut_without_lengths(rows, layout) if lengths is None else _cut(rows, lengths, layout)


@lru_cache(maxsize=8)
def _cut_without_lengths(rows: int, layout: Layout) -> list[list[Piece]]:
    return _cut(rows, None, layout)


def _cut(rows: int, lengths: Integers | None, layout: Layout) -> list[list[Piece]]:
    processes = 1 if layout.bitwise else layout.processes
    if layout.norm_group:
        shares = _grouped_cut(group_sizes(rows, layout.norm_group), lengths, layout, processes)
    elif lengths is None or lengths.min() == lengths.max():
        shares = _equal_cut(rows, 1 if lengths is None else int(lengths[0]), layout, processes)
    else:
        shares = _ragged_cut(lengths, layout, processes)
    ordinals = iter(range(rows))
    numbered = [[Piece(next(ordinals), positions) for positions in share] for share in shares]
    if processes < layout.processes:
        return _deal_whole(numbered[0], lengths, layout)
    return numbered + [[] for _ in range(processes - len(numbered))]


def cost(positions: Integers, lengths: Integers | None, layout: Layout) -> int:
    if lengths is None:
        return len(positions)
    return layout.call_cost + len(positions) * int(lengths[positions].max())


def _grouped_cut(
    sizes: list[int], lengths: Integers | None, layout: Layout, processes: int
) -> list[list[Integers]]:
    """A group is never split, whatever the limits."""
    groups = np.split(np.arange(sum(sizes), dtype=np.int64), list(accumulate(sizes[:-1])))
    costs = [cost(group, lengths, layout) for group in groups]
    shares = []
    for start, stop in _unbroken_runs(costs, min(processes, len(groups))):
        pieces = groups[start:stop][:1]
        for group in groups[start + 1 : stop]:
            if _go_together(pieces[-1], group, lengths, layout):
                pieces[-1] = np.concatenate([pieces[-1], group])
            else:
                pieces.append(group)
        shares.append(pieces)
    return [share for share in shares if share]


def _go_together(
    piece: Integers, group: Integers, lengths: Integers | None, layout: Layout
) -> bool:
    both = np.concatenate([piece, group])
    longest = 1 if lengths is None else int(lengths[both].max())
    apart = cost(piece, lengths, layout) + cost(group, lengths, layout)
    fits = len(both) <= layout.most_rows(longest)
    return fits and not layout.groups_apart and cost(both, lengths, layout) <= apart


def _equal_cut(rows: int, length: int, layout: Layout, processes: int) -> list[list[Integers]]:
    most = layout.most_rows(length)
    least = min(layout.least_rows, most)
    ranks = max(1, min(processes, rows // least))
    # With at most two rows a piece, every odd share would end in a single row.
    unit = 2 if least == most == 2 else 1
    shares = []
    for first, last in _even_edges(0, -(-rows // unit), ranks):
        start, stop = first * unit, min(last * unit, rows)
        pieces = _even_edges(start, stop, -(-(stop - start) // most))
        shares.append([np.arange(*edges, dtype=np.int64) for edges in pieces])
    return shares


def _even_edges(start: int, stop: int, parts: int) -> "pairwise[tuple[int, int]]":
    size, larger = divmod(stop - start, parts)
    return pairwise(start + part * size + min(part, larger) for part in range(parts + 1))


def _ragged_cut(lengths: Integers, layout: Layout, processes: int) -> list[list[Integers]]:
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
    for own_runs in _balance(runs, descending.tolist(), layout, processes):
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
    size, least = len(lengths), layout.least_rows
    single_row_penalty = (layout.call_cost + lengths[0]) * size if least > 1 else 0
    best, starts = [0] * (size + 1), [0] * (size + 1)
    # Each line: the first `stop` that it is best for, start, intercept, slope, the last `stop`.
    lines: deque[tuple[int, int, int, int, int]] = deque()
    for stop in range(1, size + 1):
        if (start := stop - least) >= 0:
            slope = lengths[start]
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
            lines.append((takeover, start, intercept, slope, start + layout.most_rows(slope)))
        while len(lines) > 1 and lines[1][0] <= stop:
            lines.popleft()
        cheapest, start = best[stop - 1] + lengths[stop - 1] + single_row_penalty, stop - 1
        if lines and lines[0][4] >= stop and lines[0][2] + lines[0][3] * stop <= cheapest:
            cheapest, start = lines[0][2] + lines[0][3] * stop, lines[0][1]
        best[stop], starts[stop] = cheapest + layout.call_cost, start
    edges = [size]
    while edges[-1]:
        edges.append(starts[edges[-1]])
    return list(pairwise(reversed(edges)))


def _balance(
    runs: list[tuple[int, int]], lengths: list[int], layout: Layout, processes: int
) -> list[list[tuple[int, int]]]:
    """Deal `runs` to the ranks, splitting some, so that the slowest rank is as fast as can be."""

    def deal(ceiling: int) -> list[list[tuple[int, int]]] | None:
        shares: list[list[tuple[int, int]]] = [[] for _ in range(processes)]
        loads = [(0, rank) for rank in range(processes)]
        for start, stop in runs:
            while start < stop:
                load, rank = loads[0]
                rows = min(stop - start, (ceiling - load - layout.call_cost) // lengths[start])
                if rows < stop - start:
                    rows = min(rows, stop - start - layout.least_rows)
                if rows < min(layout.least_rows, stop - start):
                    return None
                heapq.heapreplace(loads, (load + layout.call_cost + rows * lengths[start], rank))
                shares[rank].append((start, start + rows))
                start += rows
        return shares

    total = sum(layout.call_cost + (stop - start) * lengths[start] for start, stop in runs)
    too_low = sum(lengths) // processes
    ceiling = total // processes + layout.call_cost + lengths[0]
    while (best := deal(ceiling)) is None:
        too_low, ceiling = ceiling, 2 * ceiling
    while ceiling - too_low > max(1, ceiling // 200):
        middle = (too_low + ceiling) // 2
        if (shares := deal(middle)) is None:
            too_low = middle
        else:
            best, ceiling = shares, middle
    return best


def _deal_whole(pieces: list[Piece], lengths: Integers | None, layout: Layout) -> list[list[Piece]]:
    """Deal fixed pieces: dearest first when they are few, otherwise in unbroken runs."""
    costs = [cost(piece.positions, lengths, layout) for piece in pieces]
    shares: list[list[Piece]] = [[] for _ in range(layout.processes)]
    if len(pieces) <= _MOST_SCATTERED_PIECES * layout.processes:
        loads = [(0, rank) for rank in range(layout.processes)]
        for piece in sorted(pieces, key=lambda piece: -costs[piece.ordinal]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[piece.ordinal], rank))
            shares[rank].append(piece)
        return [sorted(share, key=lambda piece: piece.ordinal) for share in shares]
    return [pieces[start:stop] for start, stop in _unbroken_runs(costs, layout.processes)]


def _unbroken_runs(costs: list[int], parts: int) -> "pairwise[tuple[int, int]]":
    """The edges of runs that cost about the same. The first is not empty."""
    ends = list(accumulate(costs))
    middles = [end - own / 2 for end, own in zip(ends, costs, strict=True)]
    edges = [max(1, bisect_left(middles, ends[-1] * part / parts)) for part in range(1, parts + 1)]
    return pairwise([0, *edges])
