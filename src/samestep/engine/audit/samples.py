"""A few of a step's samples, which the audit collates in any combination."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from samestep.arguments import Integers
from samestep.data.batches import copied, leaves_in, stack
from samestep.data.feed import CutStep, portable
from samestep.data.planned import PlannedStep
from samestep.data.prefetch import Prefetcher, Workers
from samestep.data.source import Request, Source

FEW_ROWS, _CANDIDATES = 6, 12

Rows = tuple[int, ...]


class _ReadOnce(Source):
    def load(self, request: Request) -> Any:
        return self.samples(request)


class _ReadTwice(Source):
    def load(self, request: Request) -> tuple[Any, Any]:
        return copied(self.samples(request)), self.samples(request)


def read_samples(
    source: Source, workers: Workers, request: Request, kind: type[Source] = _ReadOnce
) -> Any:
    """In a worker if the run has any, since a dataset may open files that must not fork."""
    source = kind(source.dataset, None)
    workers = replace(workers, number=min(workers.number, 1))
    with closing(Prefetcher(source, [(0, portable(request))], workers, False)) as loader:
        return next(loader)[1]


class Samples:
    """They are numbered from the smallest. Each `attempt` takes others, if the step has them."""

    def __init__(self, step: PlannedStep, attempt: int) -> None:
        self._step, self._cut = step, step.feed.step(step.number)
        self.limit, self._eligible = _candidates(self._cut, attempt)
        """How many rows a real micro-batch has."""
        # The most unlike of the same candidates would be the same samples again.
        self._positions = self._eligible[
            : min(max(self.limit, 2), FEW_ROWS) if attempt else _CANDIDATES
        ]
        self._readings = self._read(_ReadTwice, self._positions)
        first, count = self._readings[0], len(self._positions)
        self._are_apart = isinstance(first, list) and len(first) == count
        self._shapes = [shape_of(each) for each in first] if self._are_apart else [()] * count
        self._by_size = self._sorted(count)

    def extended(self, wanted: int) -> Rows:
        """As many as are `wanted`, if the step has them."""
        more = self._eligible[len(self._positions) : wanted]
        if len(more) and self._are_apart:
            samples = self._read(_ReadOnce, more)
            self._readings[0].extend(samples)
            self._shapes = [*self._shapes, *map(shape_of, samples)]
        return tuple(self._sorted(min(wanted, len(self._shapes))))

    def _sorted(self, count: int) -> list[int]:
        return sorted(range(count), key=lambda row: sum(map(sum, self._shapes[row])))

    def _read(self, kind: type[Source], positions: Integers) -> Any:
        feed = self._step.feed
        request = self._cut.request(positions, feed.plan.seed)
        return read_samples(feed.source, feed.workers, request, kind)

    def choices(self) -> list[Rows]:
        """Samples as unlike as can be, then two small ones of a shape, for when those fail."""
        order = self._by_size
        places = np.linspace(0, len(order) - 1, min(len(order), max(self.limit, 2), FEW_ROWS))
        pairs = ((a, b) for a in order for b in order if a < b and self.are_alike((a, b)))
        found = [tuple(order[int(place)] for place in places), next(pairs, (order[0], order[0]))]
        # A model may take no row as wide as those are when packed.
        return found + [tuple(order[:2])] * bool(self._step.feed.layout.packing)

    def length_of(self, row: int) -> int:
        """The plan must have lengths."""
        lengths: Any = self._cut.samples.lengths
        return int(lengths[self._positions[row]])

    def are_alike(self, rows: Sequence[int]) -> bool:
        """Whether they have one shape, and so need no padding."""
        return len({self._shapes[row] for row in rows}) == 1

    def collated(self, rows: Rows, reading: int = 0) -> Any:
        source = self._step.feed.source
        if self._are_apart:
            samples = [copied(self._readings[reading][row]) for row in rows]
        else:  # `__getitems__` gives a batch.
            samples = source.samples(self._cut.request(self._positions[list(rows)], 0))
        return (source.collate or stack)(samples)


def _candidates(step: CutStep, attempt: int) -> tuple[int, Integers]:
    pieces = [piece.positions for share in step.shares for piece in share]
    piece = next((p for p in pieces if len(p) > 2), max(pieces, key=len))
    positions, lengths = np.arange(len(step.samples.indices)), step.samples.lengths
    if lengths is not None:
        # No longer than a real micro-batch's; or, if that has one row, the shorter half.
        longest = lengths[piece].max() if len(piece) > 1 else np.sort(lengths)[len(lengths) // 2]
        if step.is_packed:  # A few of them together are no more than its tokens.
            share = lengths[piece].sum() // min(max(len(piece), 2), FEW_ROWS)
            longest = min(longest, max(share, np.sort(lengths)[min(2, len(lengths) - 1)]))
        positions = positions[lengths <= longest]
    return len(piece), np.random.default_rng(attempt).permutation(positions)


def shape_of(sample: Any) -> tuple[tuple[int, ...], ...]:
    """A list of numbers counts by its length, and so does a text."""
    return tuple(
        (len(leaf),) if isinstance(leaf, str | bytes) else tuple(getattr(leaf, "shape", ())) or (1,)
        for leaf in leaves_in(sample)
    )
