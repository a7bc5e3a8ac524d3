"""A number for a value that a reading holds, which is the same in any process if the value is."""

import itertools
import pickle
import random
import sys
import warnings
import zlib
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from samestep.data.readings import SCALARS

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
UNKNOWN = -1
"""Of something that has changed, and cannot be compared."""

_COMPARED_BYTES = 1 << 16
_ITEMS = 16
# All that these keep of earlier items shows in their next one, and so in the records after a seek.
_PASSING = {
    *("map", "filter", "zip", "callable_iterator", "chain", "starmap", "filterfalse", "compress"),
    *("zip_longest", "takewhile", "dropwhile", "batched", "pairwise", "groupby", "_grouper"),
}

# To pickle a model for each buffer would cost more than reading it.
_not_small: set[type] = set()


def of_scalar(value: Any) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


def of_generator(generator: Any) -> int | None:
    if isinstance(generator, random.Random):
        return (
            None if isinstance(generator, random.SystemRandom) else of_scalar(generator.getstate())
        )
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().tobytes())
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return of_object(state)


def of_collection(value: Any) -> int | None:
    """Its size, and if it is a few flags or numbers, those."""
    if isinstance(value, bytearray):  # As the bits of a Bloom filter, these never grow.
        return zlib.crc32(value[:_COMPARED_BYTES])
    if isinstance(value, np.ndarray):
        return int(np.count_nonzero(value.flat[:_COMPARED_BYTES]))
    if isinstance(value, dict | list) and len(value) <= _ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        known = [(name, each) for name, each in items if {type(name), type(each)} <= SCALARS]
        return of_scalar((len(value), sorted(map(repr, known))))
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # A tensor with no dimensions, or a progress bar with no total.
        return None


def of_iterator(iterator: Any) -> int | None:
    """Of Python's own. By what is left, which is the same wherever a right reading began."""
    if isinstance(iterator, itertools.islice):
        return _of_islice(iterator)
    if isinstance(iterator, itertools.count):
        return of_scalar(iterator)
    if isinstance(iterator, enumerate):
        return of_scalar(iterator.__reduce__()[1][1])
    if hasattr(iterator, "__length_hint__"):
        with suppress(TypeError):  # An endless `repeat`.
            return of_scalar(iterator.__length_hint__())
        return None
    return None if type(iterator).__name__ in _PASSING else UNKNOWN


def _of_islice(iterator: Any) -> int:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            _, (_, *bounds), taken = iterator.__reduce__()
    except TypeError:  # From Python 3.14, nothing shows its count.
        return UNKNOWN
    return of_scalar([None if each is None else each - taken for each in bounds[:2]])


def of_object(value: Any, *, only_if_small: bool = False) -> int | None:
    """By the start of its pickle. None if it has none. SQLite tells whether it was written to."""
    connection: Any = getattr(sys.modules.get("sqlite3"), "Connection", ())
    if isinstance(value, connection):
        with suppress(Exception):  # It may be closed.
            return UNKNOWN if value.total_changes else 0
    if only_if_small and type(value) in _not_small:
        return None
    pickler = pickle.Pickler(start := _Start(), 5)
    pickler.fast = True  # No memo, so it does not matter which parts are one object.
    with suppress(Exception):  # A library's object may refuse in any way.
        pickler.dump(value)
        return start.checksum
    _not_small.add(type(value))
    return start.checksum if start.size >= _COMPARED_BYTES and not only_if_small else None


class _Start:
    """A file that takes only so much."""

    checksum = size = 0

    def write(self, data: Any) -> None:
        part = pickle.PickleBuffer(data).raw()[: _COMPARED_BYTES - self.size]
        self.checksum, self.size = zlib.crc32(part, self.checksum), self.size + len(part)
        if self.size >= _COMPARED_BYTES:
            raise EOFError
