"""What packed rows cost, and which shape a micro-batch takes. It needs no torch."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

Shape = tuple[int, int]
"""Rows and width."""

WIDEST_BY_LONGEST = 4
_WIDTHS_TRIED = 24
_ROW_COUNTS, _WIDTH_UNIT = 4, 8


class Fixed(NamedTuple):
    """What the few shapes of a compiled model are made from."""

    usual: int
    """A length that few tokens' samples exceed."""
    longest: int
    tokens: int
    """Those of a micro-batch that has no limit."""


@dataclass(frozen=True)
class Packing:
    """Costs are in tokens, as for padded rows."""

    span: float = 1024.0
    """The width at which attention over a whole row costs as much as all the rest."""
    widest: int = 1 << 62
    """Rows stay within this, which the model is known to take. One row may not."""
    is_ours: bool = True
    """Whether `pack` makes the rows, and so takes the shape that it is told."""
    has_rows: bool = True
    """Whether a micro-batch may have several."""
    may_fill: bool = True
    has_boundaries: bool = False
    """Whether the kernel is told the samples' lengths, and so spends nothing between them."""
    fixed: Fixed | None = None
    limit: int | None = None
    """`micro_tokens`, which the fixed shapes keep to."""

    def row_cost(self, width: int, *, is_shared: bool = True) -> int:
        """Rows of one sample each need no mask, and a causal kernel skips half of their work."""
        return width + int(width * width / (self.span if is_shared else 2 * self.span))

    def cost(self, lengths: Sequence[int]) -> int:
        """Of a micro-batch with these samples, in this order."""
        if self.has_boundaries and not self.fixed:
            return sum(self.row_cost(length, is_shared=False) for length in lengths)
        return self.shape_cost(self.shape(lengths), len(lengths))

    def shape(self, lengths: Sequence[int]) -> Shape:
        """The cheapest that holds these samples in this order."""
        ends, longest = list(accumulate(lengths)), max(lengths)
        fitting = [
            (rows, width)
            for rows, width in self.shapes()
            if width >= longest and len(row_edges(ends, width)) <= rows
        ]
        if not fitting and not self.has_rows:
            return 1, ends[-1]
        if not fitting:
            # The cut puts its fullest row first.
            most = min(self.widest, WIDEST_BY_LONGEST * longest)
            widths = [end for end in ends if longest < end <= most][:_WIDTHS_TRIED]
            fitting = [(len(row_edges(ends, width)), width) for width in (longest, *widths)]
        return min(fitting, key=lambda shape: self.shape_cost(shape, len(lengths)))

    def shapes(self) -> list[Shape]:
        """At most six, as dynamo gives up after eight. None, if any shape will do."""
        if self.fixed is None:
            return []
        usual, longest, tokens = self.fixed
        tokens = self.limit or tokens
        if not self.has_rows:
            steps = (-(-tokens * n // _ROW_COUNTS) for n in range(1, _ROW_COUNTS + 1))
            return [(1, width) for width in sorted({*steps, max(tokens, longest)})]
        width = min(-(-usual // _WIDTH_UNIT) * _WIDTH_UNIT, longest, tokens)
        most = tokens // width
        counts = [most, *(1 << n for n in reversed(range((most - 1).bit_length())))]
        wider = sorted({math.isqrt(width * longest), longest} - {width})
        return [(rows, width) for rows in counts[:_ROW_COUNTS]] + [(1, w) for w in wider]

    def shape_cost(self, shape: Shape, samples: int) -> int:
        rows, width = shape
        return rows * self.row_cost(width, is_shared=rows < samples)


def row_edges(ends: list[int], width: int) -> list[int]:
    """Each row's first sample, when a row takes samples until one does not fit."""
    edges, first = [], 0
    while first < len(ends):
        edges.append(first)
        first = max(first + 1, bisect_right(ends, (ends[first - 1] if first else 0) + width, first))
    return edges
