"""Tells whether a dataset or a collate function has changed since workers got their copies.

Two records keep that cheap. The settings that the loading code names are compared before each
step. All else that it can reach, the samples included, is compared between epochs, and what cannot
be compared counts as changed.
"""

import dis
import gc
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache
from types import (
    CodeType,
    FunctionType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

from samestep.data.readings import (
    COLLECTIONS,
    SCALARS,
    SMALL_BYTES,
    WRAPPERS,
    Readings,
    buffer_size,
    checksum,
    read_all,
    version,
)

_CALLED = {"__call__", "forward", "__getitem__", "__getitems__", "__getattr__", "__len__"}
_LIBRARIES = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages", "<frozen")

# A longer collection, or a larger array, is taken for data rather than for a setting.
_SETTING_ITEMS = 32
_SETTING_REFERENCES = 256
_MOST_SETTINGS = 2000


class Watch:
    """`roots` as they are now."""

    def __init__(self, *roots: Any) -> None:
        settings = _Settings(roots)
        self._settings = settings.record
        self._data = read_all(settings.found, settings.in_libraries)

    def settings_changed(self) -> bool:
        return self._settings.has_changed()

    def data_changed(self) -> bool:
        return self._data is None or self._data.has_changed()


class _Settings:
    """Follows only the names that the code on the way mentions.

    A collate function is often a method of an object that also holds the trainer, the model or a
    step count. Those change all the time, and it does not read them.
    """

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.record = Readings()
        self.found: list[Any] = []
        self.in_libraries = Readings()
        """Looked at only between epochs, since a library's counter may change in every step."""
        self._names: set[str] = set()
        self._classes: set[type] = {nn.Module}
        self._libraries: set[int] = set()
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
        for space, unused, is_own in self._spaces:
            for name in (unused & self._names) | (unused & _CALLED):
                unused.remove(name)
                record = self.record if is_own else self.in_libraries
                record.entries[id(space), name] = (space, name)
                yield space[name]

    def _inside(self, value: Any) -> list[Any]:
        kind, record = type(value), self.record
        if kind in SCALARS:
            return []
        if kind is FunctionType:
            return self._inside_function(value)
        if issubclass(kind, WRAPPERS):
            return gc.get_referents(value)
        if issubclass(kind, type):
            self._add_classes(value, set())
        elif issubclass(kind, ModuleType):
            if is_users(value):
                self._spaces.append((vars(value), set(vars(value)), True))
            else:
                self._add_library(vars(value))
        elif issubclass(kind, Tensor):
            if not value.requires_grad and not value.is_inference():
                record.measure(version, value)
        elif (size := buffer_size(value)) is not None:
            if size <= SMALL_BYTES:
                record.measure(checksum, value)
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
        if issubclass(type(value), COLLECTIONS):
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
                module = sys.modules.get(base.__module__)
                self._spaces.append((vars(base), vars(base).keys() - skipped, is_users(module)))

    def _add_library(self, space: dict[str, Any]) -> None:
        """Following all that a library's globals lead to would reach the whole heap."""
        if id(space) not in self._libraries:
            self._libraries.add(id(space))
            names = [name for name, value in space.items() if type(value) in SCALARS]
            self.in_libraries.entries.update({(id(space), name): (space, name) for name in names})

    def _inside_function(self, function: FunctionType) -> list[Any]:
        names, global_names = _names_in(function.__code__)
        self._names |= names
        space, cells = function.__globals__, function.__closure__ or ()
        self.record.entries.update({(id(space), name): (space, name) for name in global_names})
        self.record.holders += cells
        if is_library(function.__code__.co_filename):
            self._add_library(space)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [*map(space.get, global_names), *gc.get_referents(*cells), *defaults]


@cache
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The attributes that the code may read, and the globals that it does if it is the user's."""
    names = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
    instructions = () if is_library(code.co_filename) else dis.get_instructions(code)
    global_names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more, more_globals = _names_in(inner)
            names, global_names = names | more, global_names | more_globals
    return names, global_names


def is_library(path: str) -> bool:
    return any(part in path for part in _LIBRARIES)


def is_users(module: ModuleType | None) -> bool:
    return not is_library(getattr(module, "__file__", None) or "")
