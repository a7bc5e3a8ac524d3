"""Notes the state of many objects at once, to tell later whether any has changed."""

import ctypes
import gc
import os
import pickle
import random
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import cache, partial
from multiprocessing.managers import BaseProxy
from operator import attrgetter, is_
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Generator, Size, Tensor, device, nn, strided

SCALARS = {type(None), bool, int, float, complex, str, bytes, range}
COLLECTIONS = (list, tuple, set, frozenset, dict, deque)
WRAPPERS = (MethodType, partial, property, staticmethod, classmethod)
_CODE = (type, ModuleType, FunctionType, CodeType, FrameType)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, Generator)
# Compiled classes with no state but what they refer to.
_TRANSPARENT = {object, CellType, SimpleNamespace, OrderedDict, defaultdict, slice, Size, device}
_TRANSPARENT |= {*SCALARS, *COLLECTIONS, *WRAPPERS}
SMALL_BYTES = 1 << 13
# To compare more would take about as long as to start new workers.
_MOST_OBJECTS = 100_000
_MOST_BYTES = 1 << 25


class Readings:
    """Readings of many objects, each taken without a Python loop over them."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
        """Single values of a namespace."""
        self.holders: list[Any] = []
        """Objects with all that they refer to."""
        self.measured: dict[Callable[[Any], Any], list[Any]] = {}
        self._first: tuple[list[Any], list[Any]] = ([], [])

    def measure(self, measure: Callable[[Any], Any], value: Any) -> None:
        self.measured.setdefault(measure, []).append(value)

    def start(self) -> None:
        self._first = self._read()

    def has_changed(self) -> bool:
        old_objects, old_measures = self._first
        try:
            objects, measures = self._read()
        except ValueError:  # A mapped file was closed.
            return True
        if measures != old_measures or len(objects) != len(old_objects):
            return True
        if all(map(is_, objects, old_objects)):
            return False
        return not all(map(_is_same, objects, old_objects))

    def _read(self) -> tuple[list[Any], list[Any]]:
        objects = [space.get(name) for space, name in self.entries.values()]
        measures = [list(map(measure, values)) for measure, values in self.measured.items()]
        return objects + gc.get_referents(*self.holders), measures


def read_all(roots: list[Any], record: Readings) -> Readings | None:
    """Adds all that `roots` lead to, short of code. None if that cannot be compared."""
    objects, size = 0, 0
    record.measure(dict, os.environ)
    for path in roots:
        if issubclass(type(path), str | PurePath) and os.path.isfile(path):
            record.measure(_file_time, path)
    seen: set[int] = set()
    pending = [(value, True) for value in roots]
    while pending:
        value, is_root = pending.pop()
        kind: Any = type(value)
        if id(value) in seen or issubclass(kind, _CODE):
            continue
        seen.add(id(value))
        if issubclass(kind, Tensor):
            if type(value) not in (Tensor, nn.Parameter) or not _is_plain(value):
                return None
            if is_root or value.is_inference() or value.nbytes > SMALL_BYTES:
                # NumPy and `.data` write to a tensor without counting a version.
                size += value.untyped_storage().nbytes()
                record.measure(_storage_checksum, value)
            else:
                record.measure(version, value)
        elif (nbytes := buffer_size(value)) is not None:
            size += nbytes
            record.measure(checksum, value)
        elif issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            record.measure(_generator_state, value)
        elif issubclass(kind, np.ndarray) and value.size <= _MOST_OBJECTS:
            record.measure(checksum, value)  # Of the addresses, since it holds objects.
            pending.append((value.tolist(), False))
        elif _hides_state(kind) or (issubclass(kind, COLLECTIONS) and len(value) > _MOST_OBJECTS):
            return None
        else:
            record.holders.append(value)
            inner = gc.get_referents(value)
            objects += len(inner)
            pending += [(each, False) for each in inner if type(each) not in SCALARS]
        if objects > _MOST_OBJECTS or size > _MOST_BYTES:
            return None
    record.start()
    return record


@cache
def _hides_state(kind: type) -> bool:
    """As a tokenizer, an open file, a database connection or a manager's proxy does."""
    return issubclass(kind, BaseProxy) or any(
        isinstance(vars(base).get("__new__"), BuiltinFunctionType) and base not in _TRANSPARENT
        for base in kind.__mro__
    )


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def _is_same(new: Any, old: Any) -> bool:
    """A loop may well assign the same value again in every step."""
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple:
        return len(new) == len(old) and all(map(_is_same, new, old))
    return (type(new) in SCALARS or isinstance(new, np.number)) and bool(new == old)


def buffer_size(value: Any) -> int | None:
    """The bytes in an array of numbers, of any library."""
    if issubclass(type(value), np.ndarray):
        return None if value.dtype.hasobject else int(value.nbytes)
    try:
        with memoryview(value) as view:
            return view.nbytes
    except (TypeError, ValueError, BufferError):
        return None


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == strided and not tensor.is_nested


def checksum(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return zlib.crc32(np.asarray(array).tobytes())  # A view cannot hold every dtype.
    return zlib.crc32(memoryview(array).tobytes())


def _storage_checksum(tensor: Tensor) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return tensor.shape, tensor.storage_offset(), zlib.crc32(memory)


def _file_time(path: str | PurePath) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


version = attrgetter("_version")
