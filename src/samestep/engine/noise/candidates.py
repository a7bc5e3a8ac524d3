"""The samples that trial passes are made of. No layout enters their choice."""

from contextlib import suppress
from itertools import count, islice
from typing import Any

import numpy as np

from samestep.data.batches import copied, stack
from samestep.data.plan import StepSamples
from samestep.data.planned import PlannedStep
from samestep.data.source import Request
from samestep.engine.audit.samples import Rows, read_samples, shape_of
from samestep.rng import seeds

_READ, _CHOSEN, _MOST_ADDED = 24, 4, 12


class Candidates:
    """Rows are numbered as they are read."""

    def __init__(self, step: PlannedStep) -> None:
        self._feed = step.feed
        self._indices: list[int] = []
        self._samples: list[Any] = []
        self._own = np.array(step.samples())
        lengths = self._feed.plan.lengths
        rows = self._add(self._spread(self._own))
        if len({self._size(row) for row in rows}) < 3:
            # Which side is padded must be known before the first step that needs it.
            with suppress(Exception):  # A sample that is broken fails in its own step.
                rows += self._add(self._early() if lengths is None else self._spread(None))
        self.chosen = self._unlike(rows, _CHOSEN)
        """The smallest first, and at least two."""

    @property
    def lengths(self) -> Any:
        """Of each row, if the plan has them."""
        return self._feed.plan.lengths_of(self._indices)

    def among(self, positions: list[int]) -> list[int]:
        """Some rows for the samples at these places of the step, the extremes first."""
        rows = self._unlike(self._add(self._own[positions]), _MOST_ADDED, least=_MOST_ADDED)
        return list(dict.fromkeys([rows[-1], *rows]))

    def collated(self, rows: Rows, reading: int = 0) -> Any:
        source = self._feed.source
        if len(self._samples) == len(self._indices):
            samples = [copied(self._samples[row]) for row in rows]
        else:  # `__getitems__` gives a batch.
            samples = source.samples(self._request(np.array(self._indices)[list(rows)]))
        return (source.collate or stack)(samples)

    def _spread(self, indices: Any) -> Any:
        """Of these or of all, a few whose lengths differ, if those are known."""
        plan = self._feed.plan
        lengths = plan.lengths if indices is None else plan.lengths_of(indices)
        if lengths is None:
            return indices[:_READ]
        _, first = np.unique(lengths, return_index=True)
        places = np.array(_evenly(first.tolist(), 2 * _CHOSEN))
        return places if indices is None else np.union1d(indices[places], indices[:2])

    def _early(self) -> Any:
        plan = self._feed.plan
        numbers = islice(count(1), min(plan.steps, _READ))
        indices = (index for number in numbers for index in StepSamples(plan, number).indices)
        return np.array(list(islice(indices, 2 * _READ)))

    def _add(self, indices: Any) -> list[int]:
        new = [n for n in dict.fromkeys(indices.tolist()) if n not in self._indices]
        if new:
            feed = self._feed
            samples = read_samples(feed.source, feed.workers, self._request(np.array(new)))
            if isinstance(samples, list) and len(samples) == len(new):
                self._samples += samples
            self._indices += new
        return [self._indices.index(index) for index in dict.fromkeys(indices.tolist())]

    def _request(self, indices: Any) -> Request:
        keys = seeds.evaluation_samples(self._feed.plan.seed, indices)
        return Request(indices, lambda: keys, 0)

    def _size(self, row: int) -> tuple[Any, ...]:
        shape = shape_of(self._samples[row]) if len(self._samples) == len(self._indices) else ()
        lengths = self._feed.plan.lengths_of([self._indices[row]])
        return 0 if lengths is None else lengths[0], sum(map(sum, shape)), shape

    def _unlike(self, rows: list[int], most: int, least: int = 2) -> list[int]:
        by_size = {self._size(row): row for row in reversed(rows)}
        chosen = _evenly([by_size[size] for size in sorted(by_size)], most)
        others = [row for row in dict.fromkeys(rows) if row not in chosen]
        return chosen + others[: max(0, least - len(chosen))]


def _evenly(items: list[int], most: int) -> list[int]:
    places = np.linspace(0, len(items) - 1, min(len(items), most))
    return [items[round(place)] for place in places]
