"""A dataset with a length, as a source beside streams. Its records are its indices."""

from typing import Any

import numpy as np

from samestep.data.mixture import Sources
from samestep.data.streams.lane import Measure, length_of
from samestep.rng import seeds
from samestep.rng.generators import seed_all

_AHEAD = 1024


class IndexedCursor:
    """It has the order that it would have in a mixture without streams."""

    def __init__(
        self, dataset: Any, source: int, order: Sources, seed: int, measure: Measure | None
    ) -> None:
        self.size = len(dataset)
        self._dataset, self._source, self._order = dataset, source, order
        self._seed, self._measure = seed, measure
        self._before = int(order.sizes[:source].sum())
        self.restore(0)

    def peek(self, place: int) -> tuple[Any, int]:
        """`place` is the one that the sample would have in the run, which keys what it draws."""
        index = self._index()
        if self._measure is None:
            return index, 0
        seed_all(int(seeds.samples(self._seed, 0, np.array([place]))[0]))
        return index, length_of(self._measure, self._dataset[index])

    def take(self, count: int = 1) -> list[Any]:
        taken = []
        for _ in range(count):
            taken.append(self._index())
            self._taken += 1
        return taken

    def position(self) -> Any:
        return self._taken

    def restore(self, position: Any) -> bool:
        self._taken = self._first = int(position)
        self._ahead: list[int] = []
        return True

    def _index(self) -> int:
        if self._taken == self._first + len(self._ahead):
            self._first = self._taken
            ordinals = self._first + np.arange(_AHEAD)
            found = self._order.indices(np.full(_AHEAD, self._source), ordinals)
            self._ahead = (found - self._before).tolist()
        return self._ahead[self._taken - self._first]
