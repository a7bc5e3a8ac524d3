"""Whether a stream's functions remember earlier records, as one that drops duplicates does.

Its records then follow all that came before, so it can be neither shared out nor sought in. The
code gives one answer, which no earlier use of the functions can alter, and so may decide the order.
What that misses shows as a change in something that they read. Libraries' objects are not entered.
"""

import gc
import inspect
import random
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from samestep.data.readings import COLLECTIONS, SCALARS, WRAPPERS
from samestep.data.streams import compat
from samestep.data.streams.states import is_stateful
from samestep.data.streams.uses import Uses, uses_in
from samestep.data.watch import is_library, is_users

_CONSTANT = (*SCALARS, tuple, frozenset, slice, re.Pattern, np.generic, PurePath)
_CODE = (FunctionType, BuiltinFunctionType, ModuleType, type, *WRAPPERS)
MOVING = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_IMPLICIT = {"__call__", "__iter__", "__next__", "__getitem__", "__setitem__", "__contains__"}
# Packages whose objects give the same answer whatever they were asked before.
_FORGETFUL = {
    *("transformers", "tokenizers", "tiktoken", "sentencepiece", "mistral_common"),
    *("fasttext", "kenlm", "regex", "_regex", "re2"),
    *("logging", "loguru", "structlog", "datetime", "decimal", "fractions", "enum"),
}
_DATA = {"datasets", "pyarrow", "pandas", "polars", "numpy", "torch", "torchdata", "fsspec", "tqdm"}
# Transforms and settings, which a `map` often names.
_UNFILLED = {
    *("PIL", "torchvision", "torchaudio", "albumentations", "timm", "jinja2"),
    *("nltk", "spacy", "sacremoses", "jieba", "json", "string", "operator", "typing"),
    *("textwrap", "omegaconf", "ml_collections", "pydantic", "configparser"),
}
# A longer collection is taken for data, and only its length is followed.
_ITEMS, _DEPTH = 16, 2

_Variable = tuple[str, Callable[[], Any]]


class Memory:
    """Of some functions, each with its role."""

    def __init__(self, functions: Iterable[tuple[Any, compat.Role]]) -> None:
        self.kept: str | None = None
        """The name of something that their code both changes and reads."""
        self.unseen: str | None = None
        """That of a library's object which a `map` or `filter` may fill, such as a database."""
        self._read: list[_Variable] = []
        for function, role in functions:
            reach = Reach(function)
            self._read += [each for each in reach.variables if each[0] in reach.uses.read]
            for name, value_of in reach.variables:
                if _is_kept(name, value_of(), reach.uses, is_filter=role == "filter"):
                    self.kept = self.kept or name
                if role != "read" and name in reach.uses.read and _holds_unseen(value_of()):
                    self.unseen = self.unseen or name
        self.kept = self.kept or self.unseen
        self._marks = [mark_of(value_of()) for _, value_of in self._read]

    def changed(self) -> str | None:
        """The name of something that they read, and that is no longer as it was."""
        pairs = zip(self._read, self._marks, strict=True)
        return next((name for (name, get), old in pairs if mark_of(get()) != old), None)


def _is_kept(name: str, value: Any, uses: Uses, *, is_filter: bool) -> bool:
    is_read, is_changed = name in uses.read, name in uses.changed
    if is_read and name in uses.assigned:
        return True
    if isinstance(value, _CONSTANT + _CODE) or is_stateful(value):
        return False
    if isinstance(value, COLLECTIONS):
        return is_read and is_changed
    if is_entered(value):
        return False
    if is_changed:  # A Bloom filter's `add` also answers.
        return is_read or hasattr(value, "__contains__")
    if _comes_from(value, _FORGETFUL):
        return False
    # What a filter asks may be an index that it fills, even an array or a table.
    return is_filter or (isinstance(value, MOVING) and not hasattr(value, "write"))


def _holds_unseen(value: Any, depth: int = _DEPTH) -> bool:
    """Whether it is, holds or is a method of a library's object that may be filled."""
    if isinstance(value, COLLECTIONS):
        is_looked_at = depth > 0 and len(value) <= _ITEMS
        return is_looked_at and any(_holds_unseen(each, depth - 1) for each in _items(value))
    if inspect.isroutine(value):
        value = getattr(value, "__self__", None)
    return may_remember(value) and not _comes_from(value, _UNFILLED)


def may_remember(value: Any) -> bool:
    """Whether it is a library's object whose answers may follow what it was asked before."""
    is_plain = isinstance(value, _CONSTANT + _CODE + COLLECTIONS + MOVING) or is_entered(value)
    return not (is_plain or is_stateful(value) or _comes_from(value, _FORGETFUL | _DATA))


def _comes_from(value: Any, packages: set[str]) -> bool:
    return any(str(base.__module__).partition(".")[0] in packages for base in type(value).__mro__)


def is_entered(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    module = sys.modules.get(kind.__module__)
    is_compiled = kind.__module__ in sys.builtin_module_names
    holds_settings = kind in (SimpleNamespace, Namespace) or (
        is_dataclass(kind) and value is not kind
    )
    return holds_settings or (not is_compiled and is_users(module))


def mark_of(value: Any, depth: int = _DEPTH) -> Any:
    if type(value) in SCALARS:
        return [value]  # In a list, a NaN equals itself.
    if not isinstance(value, COLLECTIONS):
        return id(value)
    if len(value) > _ITEMS or not depth:
        return id(value), len(value)
    return [mark_of(each, depth - 1) for each in _items(value)]


def _items(collection: Any) -> list[Any]:
    return [*collection, *collection.values()] if isinstance(collection, dict) else list(collection)


class Reach:
    """The variables and attributes that a function mentions, also through the user's other code."""

    def __init__(self, function: Any) -> None:
        self.uses = Uses()
        self.variables: list[_Variable] = []
        self._waiting: list[_Variable] = []
        self._seen: dict[int, Any] = {}
        values = deque([(function, True)])
        while values:
            value, is_root = values.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                is_root_too = is_root and isinstance(value, WRAPPERS)
                values += ((each, is_root_too) for each in self._inside(value, is_root))
            if not values:
                values += ((value_of(), False) for _, value_of in self._mentioned())

    def _mentioned(self) -> list[_Variable]:
        names = _IMPLICIT.union(self.uses.read, self.uses.changed, self.uses.assigned)
        found = [each for each in self._waiting if each[0] in names]
        self._waiting = [each for each in self._waiting if each[0] not in names]
        self.variables += found
        return found

    def _add(self, space: Mapping[str, Any], names: Iterable[str]) -> None:
        self._waiting += [(name, partial(space.get, name)) for name in names]

    def _inside(self, value: Any, is_root: bool) -> list[Any]:
        if isinstance(value, FunctionType):
            if is_root or not is_library(value.__code__.co_filename):
                self._enter_function(value)
        elif isinstance(value, partial):
            code = getattr(value.func, "__code__", None)
            given = dict(zip(code.co_varnames if code else (), value.args, strict=False))
            self._add(given | value.keywords, given | value.keywords)
            return [value.func, *value.args]
        elif isinstance(value, WRAPPERS):
            return gc.get_referents(value)
        elif isinstance(value, ModuleType):
            self._add(vars(value), vars(value) if is_users(value) else ())
        elif isinstance(value, type):
            for base in filter(is_entered, value.__mro__):
                self._add(vars(base), vars(base))
        elif compat.is_of_datasets(value):
            return [function for function, _ in compat.functions_in(value)]
        elif isinstance(value, COLLECTIONS):
            return _items(value) if len(value) <= _ITEMS else []
        elif is_entered(value) and not is_stateful(value):  # That has declared its state.
            self._enter_object(value)
            return [type(value)]
        return []

    def _enter_code(self, code: CodeType, space: Mapping[str, Any]) -> None:
        self.uses = self.uses.joined(uses := uses_in(code))
        self._add(space, sorted(uses.globals))

    def _enter_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._enter_code(code, function.__globals__)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._waiting += [(name, partial(_contents, cell)) for name, cell in cells]
        last_first = code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        defaults = dict(zip(*last_first, strict=False)) | (function.__kwdefaults__ or {})
        self._add(defaults, defaults)

    def _enter_object(self, value: Any) -> None:
        names = set(getattr(value, "__dict__", ()))
        for base in filter(is_entered, type(value).__mro__):
            for name, member in vars(base).items():
                if isinstance(
                    member, FunctionType
                ):  # It may set an attribute that is not yet there.
                    names |= uses_in(member.__code__).assigned
                elif inspect.ismemberdescriptor(member):
                    names.add(name)
        self._waiting += [(name, partial(attribute, value, name)) for name in sorted(names)]


def attribute(owner: Any, name: str) -> Any:
    """It runs no property."""
    found = inspect.getattr_static(owner, name, None)
    return getattr(owner, name, None) if inspect.ismemberdescriptor(found) else found


def _contents(cell: CellType) -> Any:
    return next(iter(gc.get_referents(cell)), None)  # It may not be assigned yet.
