"""The order of an epoch's samples, computed for any stretch of it."""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

from samestep.arguments import Integers
from samestep.rng.keys import Keys, Purpose, key, keys

# A Feistel network mixes small ranges poorly, so those are shuffled by sorting their keys.
_SORTED_UP_TO = 1 << 16
_ROUNDS = 6
_BLOCK = 1 << 16
_SWAPS = 24


def permutation(base: int, size: int, start: int, stop: int) -> Integers:
    """Entries `start:stop` of the permutation of `range(size)` that the key `base` picks."""
    if size <= _SORTED_UP_TO:
        return np.argsort(keys(base, np.arange(size))).astype(np.int64)[start:stop]
    result = np.empty(stop - start, np.int64)
    for first in range(start, stop, _BLOCK):
        values = _feistel(base, size, np.arange(first, min(first + _BLOCK, stop)))
        # The network permutes a slightly larger range; walking on leads back into ours.
        while (outside := values >= size).any():
            values[outside] = _feistel(base, size, values[outside])
        result[first - start : first - start + len(values)] = values
    return result


def _feistel(base: int, size: int, values: Integers) -> Integers:
    side = isqrt(size - 1) + 1
    left, right = np.divmod(values, side)
    for turn in range(_ROUNDS):
        shift = (keys(key(base, turn), right) >> np.uint64(1)).astype(np.int64) % side
        left, right = right, (left + shift) % side
    mixed: Integers = left * side + right
    return mixed


def shuffled(bases: Keys, sizes: Integers, places: Integers) -> Integers:
    """For each place, the entry there of the permutation of `range(size)` that its key picks.

    This is the swap-or-not shuffle, which suits any size, so one call serves many permutations.
    """
    for turn in range(_SWAPS):
        own = keys(bases, np.full(1, turn))
        partners = ((own >> np.uint64(1)).astype(np.int64) - places) % sizes
        swaps = keys(own, np.maximum(places, partners)) >> np.uint64(63)
        places = np.where(swaps, partners, places)
    return places


class Order:
    """Maps an epoch's positions to dataset indices. Epochs count from 0 here."""

    def __init__(
        self, size: int, seed: int, shuffle: bool, weights: NDArray[np.float64] | None
    ) -> None:
        self.size = size
        self.seed = seed
        self.is_random = shuffle
        self._cumulative = None if weights is None else np.cumsum(weights / weights.max())

    def indices(self, epoch: int, start: int, stop: int) -> Integers:
        if self._cumulative is not None:
            draws = keys(key(self.seed, Purpose.DRAW, epoch), np.arange(start, stop))
            uniform = (draws >> np.uint64(11)) * 2.0**-53
            found = np.searchsorted(self._cumulative, uniform * self._cumulative[-1], "right")
            return np.asarray(found, np.int64)
        if self.is_random:
            return permutation(key(self.seed, Purpose.SHUFFLE, epoch), self.size, start, stop)
        return np.arange(start, stop, dtype=np.int64)

    def sitting_out(self, epoch: int, count: int) -> Integers:
        """The first `count` positions to leave out of an epoch, whatever they hold."""
        return permutation(key(self.seed, Purpose.DROP, epoch), self.size, 0, count)
