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
    arrange = _in_fixed_shapes if packing.fixed else _in_rows if packing.has_rows else _in_one_row
    cuts = [[arrange(own, sizes, layout) for own in _dealt(longest_first, costs, processes)]]
    if packing.has_rows and not packing.fixed:
        # Long samples do best with a row each, among others of their length from the whole step.
        cuts.append([[p.tolist() for p in own] for own in ragged_cut(lengths, layout, processes)])
    cuts = [[_within_rows(own, layout.micro_batch) for own in shares] for shares in cuts]
    best = min(cuts, key=lambda shares: max(_cost(own, sizes, layout) for own in shares))
    return [[np.array(piece, np.int64) for piece in own] for own in best]


def _cost(pieces: list[Places], sizes: list[int], layout: Layout) -> int:
    return sum(layout.cost([sizes[n] for n in piece]) for piece in pieces)


def _dealt(longest_first: Places, costs: Sequence[int], parts: int) -> list[Places]:
    """Each goes to the part that has least so far. No part is empty."""
    dealt: list[Places] = [[] for _ in range(min(parts, len(longest_first)))]
    loads = [(0, part) for part in range(len(dealt))]
    for place in longest_first:
        load, part = loads[0]
        heapq.heapreplace(loads, (load + costs[place], part))
        dealt[part].append(place)
    return dealt


def _within_rows(pieces: list[Places], most: int | None) -> list[Places]:
    """`micro_batch` counts samples."""
    if most is None:
        return pieces
    parts = (np.array_split(piece, -(-len(piece) // most)) for piece in pieces)
    return [part.tolist() for own in parts for part in own]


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


def _in_rows(own: Places, sizes: list[int], layout: Layout) -> list[Places]:
    """Shorter samples share rows of one width, and those rows are cut as padded samples are."""

    def pieces(width: int) -> list[Places]:
        rows = _evenly_filled(own, sizes, width)
        filled = np.array([sum(sizes[n] for n in row) for row in rows])
        [share] = ragged_cut(filled, layout, 1)
        return [[n for row in piece.tolist() for n in rows[row]] for piece in share]

    tried = map(pieces, _widths([sizes[n] for n in own], layout))
    return min(tried, key=lambda each: _cost(each, sizes, layout))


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
        if packing.has_rows:
            fitting = [shape for shape in fitting if shape[1] == fitting[0][1]]
        rows, width = max(fitting, key=worth)
        room = int(max(longest, min(width, limit)))
        pieces.append([n for _ in range(rows) for n in left.row(room)])
        tokens -= sum(sizes[n] for n in pieces[-1])
    return pieces
