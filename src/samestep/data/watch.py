"""Tells whether a dataset or a collate function has changed since workers got their copies.

Two records keep that cheap. The settings that the loading code names are compared before each
step. All else that it can reach, the samples included, is compared between epochs.
"""

import ctypes
import dis
import gc
import os
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from multiprocessing.managers import BaseProxy
from operator import attrgetter, is_
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn, strided

_SCALARS = {type(None), bool, int, float, complex, str, bytes, range}
_COLLECTIONS = (list, tuple, set, frozenset, dict, deque)
_WRAPPERS = (MethodType, partial, property, staticmethod, classmethod)
_CODE = (type, ModuleType, FunctionType, CodeType, FrameType)
_CALLED = {"__call__", "forward", "__getitem__", "__getitems__", "__getattr__", "__len__"}
_LIBRARIES = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages", "<frozen")

# A longer collection, or a larger array, is taken for data rather than for a setting.
_SETTING_ITEMS = 32
_SETTING_REFERENCES = 256
_SETTING_BYTES = 1 << 13
_MOST_SETTINGS = 2000
# To compare more would take about as long as to start new workers.
_MOST_OBJECTS = 100_000
_MOST_BYTES = 1 << 25


class Watch:
    """`roots` as they are now."""

    def __init__(self, *roots: Any) -> None:
        settings = _Settings(roots)
        self._settings = settings.record
        self._data = _record_data(settings.found)

    def settings_changed(self) -> bool:
        return self._settings.has_changed()

    def data_may_have_changed(self) -> bool:
        return self._data is None or self._data.has_changed()


class _Record:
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


class _Settings:
    """Follows only the names that the code on the way mentions.

    A collate function is often a method of an object that also holds the trainer, the model or a
    step count. Those change all the time, and it does not read them.
    """

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.record = _Record()
        self.found: list[Any] = []
        self._names: set[str] = set()
        self._classes: set[type] = {nn.Module}
        self._spaces: list[tuple[Mapping[str, Any], set[str], bool]] = []
        seen: set[int] = set()
        level = list(roots)
        while level and len(self.found) < _MOST_SETTINGS:
            fresh = {id(value): value for value in level if id(value) not in seen}
            seen.update(fresh)
            self.found += fresh.values()
            level = [inner for value in fresh.values() for inner in self._inside(value)]
            level += self._named()
        self.record.start()

    def _named(self) -> Iterator[Any]:
        for space, unused, can_change in self._spaces:
            for name in (unused & self._names) | (unused & _CALLED):
                unused.remove(name)
                if can_change:
                    self.record.entries[id(space), name] = (space, name)
                yield space[name]

    def _inside(self, value: Any) -> list[Any]:
        kind, record = type(value), self.record
        if kind in _SCALARS:
            return []
        if kind is FunctionType:
            return self._inside_function(value)
        if issubclass(kind, _WRAPPERS):
            return gc.get_referents(value)
        if issubclass(kind, type):
            self._add_classes(value, set())
        elif issubclass(kind, ModuleType):
            if _is_users(value):
                self._spaces.append((vars(value), set(vars(value)), True))
        elif issubclass(kind, Tensor):
            if not value.requires_grad and not value.is_inference():
                record.measure(_version, value)
        elif (size := _buffer_size(value)) is not None:
            if size <= _SETTING_BYTES:
                record.measure(_checksum, value)
        else:
            return self._inside_object(value)
        return []

    def _inside_object(self, value: Any) -> list[Any]:
        inner, skipped = [], set()
        if issubclass(type(value), nn.Module):
            if any(parameter.requires_grad for parameter in value.parameters()):
                skipped = _CALLED  # A model's own code is not loading code.
            else:
                inner = [value._modules, value._buffers]  # As torchvision's transforms are.
        self._add_classes(type(value), skipped)
        if type(value).__dictoffset__:
            own = vars(value)
            self._spaces.append((own, own.keys() - skipped, True))
            self.record.measure(len, own)  # A new attribute may hide the class's.
        elif hasattr(type(value), "__slots__"):
            self.record.holders.append(value)
            inner += gc.get_referents(value)
        if issubclass(type(value), _COLLECTIONS):
            self.record.measure(len, value)
            if len(value) <= _SETTING_REFERENCES:
                self.record.holders.append(value)
            if len(value) <= _SETTING_ITEMS:
                inner += gc.get_referents(value)
        return inner

    def _add_classes(self, kind: type, skipped: set[str]) -> None:
        for base in kind.__mro__:
            if base not in self._classes and base.__module__ != "builtins":
                self._classes.add(base)
                is_users = _is_users(sys.modules.get(base.__module__))
                self._spaces.append((vars(base), vars(base).keys() - skipped, is_users))

    def _inside_function(self, function: FunctionType) -> list[Any]:
        names, global_names = _names_in(function.__code__)
        self._names |= names
        space, cells = function.__globals__, function.__closure__ or ()
        self.record.entries.update({(id(space), name): (space, name) for name in global_names})
        self.record.holders += cells
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [*map(space.get, global_names), *gc.get_referents(*cells), *defaults]


def _record_data(roots: list[Any]) -> _Record | None:
    """All that `roots` lead to, short of code. None if that is too much to compare."""
    record, objects, size = _Record(), 0, 0
    for path in roots:
        if issubclass(type(path), str | PurePath) and os.path.isfile(path):
            record.measure(_file_time, path)
    seen: set[int] = set()
    pending = [(value, True) for value in roots]
    while pending:
        value, is_root = pending.pop()
        if id(value) in seen or issubclass(kind := type(value), _CODE):
            continue
        seen.add(id(value))
        if issubclass(kind, Tensor):
            if type(value) not in (Tensor, nn.Parameter) or not _is_plain(value):
                return None
            if is_root or value.is_inference() or value.nbytes > _SETTING_BYTES:
                # NumPy and `.data` write to a tensor without counting a version.
                size += value.untyped_storage().nbytes()
                record.measure(_storage_checksum, value)
            else:
                record.measure(_version, value)
        elif (nbytes := _buffer_size(value)) is not None:
            size += nbytes
            record.measure(_checksum, value)
        elif issubclass(kind, BaseProxy):
            return None  # Its contents are in another process.
        elif issubclass(kind, np.ndarray) and value.size <= _MOST_OBJECTS:
            record.measure(_checksum, value)  # Of the addresses, since it holds objects.
            pending.append((value.tolist(), False))
        elif issubclass(kind, np.ndarray) or (
            issubclass(kind, _COLLECTIONS) and len(value) > _MOST_OBJECTS
        ):
            return None
        else:
            record.holders.append(value)
            inner = gc.get_referents(value)
            objects += len(inner)
            pending += [(each, False) for each in inner if type(each) not in _SCALARS]
        if objects > _MOST_OBJECTS or size > _MOST_BYTES:
            return None
    record.start()
    return record


@cache
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The attributes that the code may read, and the globals that it does if it is the user's."""
    names = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
    instructions = () if _is_library(code.co_filename) else dis.get_instructions(code)
    global_names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more, more_globals = _names_in(inner)
            names, global_names = names | more, global_names | more_globals
    return names, global_names


def _is_library(path: str) -> bool:
    return any(part in path for part in _LIBRARIES)


def _is_users(module: ModuleType | None) -> bool:
    return not _is_library(getattr(module, "__file__", None) or "")


def _is_same(new: Any, old: Any) -> bool:
    """A loop may well assign the same value again in every step."""
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple:
        return len(new) == len(old) and all(map(_is_same, new, old))
    return (type(new) in _SCALARS or isinstance(new, np.number)) and bool(new == old)


def _buffer_size(value: Any) -> int | None:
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


def _checksum(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return zlib.crc32(np.asarray(array).tobytes())  # A view cannot hold every dtype.
    return zlib.crc32(memoryview(array).tobytes())


def _storage_checksum(tensor: Tensor) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return tensor.shape, tensor.storage_offset(), zlib.crc32(memory)


def _file_time(path: str | PurePath) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


_version = attrgetter("_version")
