"""Deals the samples of a packed step to ranks, micro-batches and rows.

A micro-batch lists its samples row by row, the fullest row first, so that `pack` finds the same
rows again from their order alone.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from samestep.arguments import Integers
from samestep.data.layout import Layout
from samestep.data.packing import WIDEST_BY_LONGEST
from samestep.data.ragged_cut import ragged_cut

Places = list[int]
"""Samples, by their place in the step."""

_NARROWER = 0.75


def packed_cut(lengths: Integers, layout: Layout, processes: int) -> list[list[Integers]]:
    packing, sizes = layout.packing, lengths.tolist()
    assert packing is not None
    costs = [packing.row_cost(size, is_shared=False) for size in sizes]
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    dealt = _dealt(longest_first, costs, processes)
    if packing.fixed or not packing.has_rows:
        arrange = _in_fixed_shapes if packing.fixed else _in_one_row
        shares = [arrange(own, sizes, layout) for own in dealt]
    else:
        shares = _cheapest_rows(dealt, lengths, layout)
    return [_within_rows(own, layout.micro_batch) for own in shares]


def _dealt(longest_first: Places, costs: Sequence[int], parts: int) -> list[Places]:
    """Each goes to the part that has least so far. No part is empty."""
    dealt: list[Places] = [[] for _ in range(min(parts, len(longest_first)))]
    loads = [(0, part) for part in range(len(dealt))]
    for place in longest_first:
        load, part = loads[0]
        heapq.heapreplace(loads, (load + costs[place], part))
        dealt[part].append(place)
    return dealt


def _within_rows(pieces: list[Places], most: int | None) -> list[Integers]:
    """`micro_batch` counts samples."""
    arrays = [np.array(piece, np.int64) for piece in pieces]
    if most is None:
        return arrays
    return [part for each in arrays for part in np.array_split(each, -(-len(each) // most))]


def _in_one_row(own: Places, sizes: list[int], layout: Layout) -> list[Places]:
    assert layout.packing is not None
    limit = layout.micro_tokens or math.inf
    alone = [[n] for n in own if sizes[n] > limit]
    rest = own[len(alone) :]
    total = sum(sizes[n] for n in rest)
    # Here one more call costs as much as the attention that it saves.
    ideal = math.inf if layout.packing.has_boundaries else layout.call_cost * layout.packing.span
    count = max(1, math.ceil(total / limit), round(total / math.sqrt(ideal)))
    count = max(count, -(-len(rest) // (layout.micro_batch or len(own))))
    while True:
        pieces = _dealt(rest, sizes, count)
        if all(sum(sizes[n] for n in piece) <= limit for piece in pieces):
            return alone + pieces
        count += 1 + count // 16


def _cheapest_rows(dealt: list[Places], lengths: Integers, layout: Layout) -> list[list[Places]]:
    sizes = lengths.tolist()
    # The ranks' samples are much alike, so the first one's choose the width for all.
    widths = _widths([sizes[n] for n in dealt[0]], layout)
    tried = {width: _in_rows(dealt[0], sizes, width, layout) for width in widths}
    width = min(tried, key=lambda width: tried[width][0])
    shared = [tried[width], *(_in_rows(own, sizes, width, layout) for own in dealt[1:])]
    # Long samples do best with a row each, among others of their length from the whole step.
    apart = [
        _priced([(piece.tolist(), len(piece), sizes[piece[0]]) for piece in own], layout)
        for own in ragged_cut(lengths, layout, len(dealt))
    ]
    best = min(shared, apart, key=lambda shares: max(cost for cost, _ in shares))
    return [pieces for _, pieces in best]


def _in_rows(own: Places, sizes: list[int], width: int, layout: Layout) -> tuple[int, list[Places]]:
    """Shorter samples share rows, and those rows are cut as padded samples are."""
    rows = _evenly_filled(own, sizes, width)
    filled = [sum(sizes[n] for n in row) for row in rows]
    [share] = ragged_cut(np.array(filled), layout, 1)
    pieces = [([n for row in p.tolist() for n in rows[row]], len(p), filled[p[0]]) for p in share]
    return _priced(pieces, layout)


def _priced(pieces: list[tuple[Places, int, int]], layout: Layout) -> tuple[int, list[Places]]:
    """What pieces of these samples, rows and widths cost, and the samples alone."""
    assert layout.packing is not None
    cost = 0
    for samples, rows, width in pieces:
        calls = -(-len(samples) // (layout.micro_batch or len(samples)))
        cost += calls * layout.call_cost + layout.packing.shape_cost((rows, width), len(samples))
    return cost, [samples for samples, _, _ in pieces]


def _widths(descending: list[int], layout: Layout) -> Iterator[int]:
    """Those of the longest few, any of which may be an outlier; and wider, for even lengths."""
    assert layout.packing is not None
    most = min(layout.packing.widest, layout.micro_tokens or layout.packing.widest)
    widths = [min(most, factor * descending[0]) for factor in (WIDEST_BY_LONGEST, 2)]
    widths += [min(most, descending[(1 << n) - 1]) for n in range(len(descending).bit_length())]
    latest = math.inf
    for width in widths:
        if width <= _NARROWER * latest or (width < latest and width == descending[0]):
            yield (latest := width)


def _evenly_filled(own: Places, sizes: list[int], width: int) -> list[Places]:
    """The same number of rows may do with less width, and then the last is full too."""
    longer = [[n] for n in own if sizes[n] > width]
    if not (rest := own[len(longer) :]):
        return longer
    rows = list(_filled(rest, sizes, width))
    tight = max(sizes[rest[0]], -(-sum(sizes[n] for n in rest) // len(rows)))
    for narrower in (tight, tight + 1 + tight // 32):
        if narrower < width and len(same := list(_filled(rest, sizes, narrower))) <= len(rows):
            return longer + same
    return longer + rows


def _filled(longest_first: Places, sizes: list[int], width: int) -> Iterator[Places]:
    left = _Left(longest_first, sizes)
    while left.longest:
        yield left.row(width)


class _Left:
    """The samples that have no row yet."""

    def __init__(self, longest_first: Places, sizes: list[int]) -> None:
        self._by_size: dict[int, Places] = {}
        for place in reversed(longest_first):
            self._by_size.setdefault(sizes[place], []).append(place)
        self._sizes = list(self._by_size)

    @property
    def longest(self) -> int:
        return self._sizes[-1] if self._sizes else 0

    def row(self, room: int) -> Places:
        """Takes the longest that fits, again and again."""
        row = []
        while at := bisect_right(self._sizes, room):
            size = self._sizes[at - 1]
            row.append(self._by_size[size].pop())
            room -= size
            if not self._by_size[size]:
                del self._sizes[at - 1]
        return row


def _in_fixed_shapes(own: Places, sizes: list[int], layout: Layout) -> list[Places]:
    packing = layout.packing
    assert packing is not None
    shapes, left, pieces = packing.shapes(), _Left(own, sizes), []
    limit, tokens = layout.micro_tokens or math.inf, sum(sizes[n] for n in own)

    def worth(shape: tuple[int, int]) -> float:
        rows, width = shape
        return min(tokens, rows * width) / (layout.call_cost + rows * packing.row_cost(width))

    while longest := left.longest:
        fitting = [(rows, width) for rows, width in shapes if longest <= width]
        fitting = fitting or [(1, longest)]  # A stream's first steps had none so long.
        if packing.has_rows:
            fitting = [shape for shape in fitting if shape[1] == fitting[0][1]]
        rows, width = max(fitting, key=worth)
        room = int(max(longest, min(width, limit)))
        pieces.append([n for _ in range(rows) for n in left.row(room)])
        tokens -= sum(sizes[n] for n in pieces[-1])
    return pieces
