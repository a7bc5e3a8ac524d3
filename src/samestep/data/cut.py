"""Divides a step into micro-batches and deals them to the ranks.

The cut is a pure function of the step's lengths and the layout, which says what a piece costs.
"""

import heapq
from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from samestep.arguments import Integers
from samestep.data.groups import group_sizes
from samestep.data.layout import Layout
from samestep.data.packed_cut import packed_cut
from samestep.data.ragged_cut import ragged_cut

# In bitwise mode a rank holds a gradient for each run of pieces that it cannot add up alone.
_MOST_SCATTERED_PIECES = 4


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
    elif lengths is not None and layout.packing:
        shares = packed_cut(lengths, layout, processes)
    elif lengths is None or lengths.min() == lengths.max():
        shares = _equal_cut(rows, 1 if lengths is None else int(lengths[0]), layout, processes)
    else:
        shares = ragged_cut(lengths, layout, processes)
    ordinals = iter(range(rows))
    numbered = [[Piece(next(ordinals), positions) for positions in share] for share in shares]
    if processes < layout.processes:
        return _deal_whole(numbered[0], lengths, layout)
    return numbered + [[] for _ in range(processes - len(numbered))]


def cost(positions: Integers, lengths: Integers | None, layout: Layout) -> int:
    if lengths is None:
        return len(positions)
    return layout.cost(lengths[positions].tolist())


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
