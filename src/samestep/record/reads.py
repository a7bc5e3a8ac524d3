"""The plain values that a loss reads, such as a label smoothing or the weight of a term.

Rounding moves none of them, so they show a change however far two runs have drifted. The search
follows the names that the user's code mentions, and runs none of that code. A library's code is not
read; of its modules and callables the floats are taken, which are settings nearly always.
"""

import dis
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from samestep.config import without_secrets
from samestep.losses.terms import Joint, functions_of
from samestep.modules.attributes import is_installed, is_plain
from samestep.record.arguments import is_left_out
from samestep.record.code import is_users_file

_MOST_OBJECTS, _MOST_ITEMS, _MOST_ENTRIES = 20_000, 16, 1024
_LARGEST = 1e6
"""A larger number is more likely a time, an address or a key."""
_OTHER = "something else"
_ALWAYS = {"forward", "__call__", "config"}
_WRITERS = {"append", "extend", "add", "update", "pop", "add_", "mul_", "copy_", "lerp_"}
OF_WRAPPERS = re.compile(r"torch\.(nn\.parallel|distributed|_dynamo)|.*fabric")
_NO_SETTING = re.compile(r"_.*|.*(steps|epochs)")


def values_read(functions: Iterable[Any], models: Iterable[nn.Module]) -> dict[str, Any]:
    """As flat JSON. Several values of one name, as in a model's layers, are a sorted list."""
    search = _Search(functions, models)
    found: defaultdict[str, set[Any]] = defaultdict(set)
    for (owner, name), values in search.found.items():
        if name not in search.written:
            found[search.label(owner, name)].update(map(search.shown, values))
    return {
        name: sorted(own, key=repr) if len(own) > 1 else own.pop() for name, own in found.items()
    }


class _Text(NamedTuple):
    """It is kept only if the code spells it out, since any other may be a secret."""

    text: str


class _Search:
    def __init__(self, functions: Iterable[Any], models: Iterable[nn.Module]) -> None:
        self.found: defaultdict[tuple[str, str], set[Any]] = defaultdict(set)
        self.written: set[str] = set()
        """What the loss itself stores is a result, which follows the rounding and the cut."""
        self._names, self._texts = set(_ALWAYS), set[str]()
        self._spaces: list[tuple[str, Mapping[Any, Any], set[str]]] = []
        self._keys: dict[tuple[str, str], int] = {}
        """The place of each key of the user's data, which is kept no more than any other text."""
        self._seen: dict[int, Any] = {}
        self._queue = deque((type(each).__name__, each) for each in (*models, *functions))
        self._roots = {id(each) for _, each in self._queue}
        while self._queue:
            while self._queue:
                name, value = self._queue.popleft()
                if id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
                    self._seen[id(value)] = value
                    self._open(name, value)
            for owner, space, taken in self._spaces:
                for name in sorted((space.keys() & self._names) - taken):
                    taken.add(name)
                    self._take(owner, name, space[name])

    def label(self, owner: str, name: str) -> str:
        place = None if name in self._names else self._keys.get((owner, name))
        return f"{owner}.item {place}" if place else f"{owner}.{name}"

    def shown(self, value: Any) -> Any:
        if type(value) is _Text:
            return value.text if value.text in self._texts else _OTHER
        return value

    def _take(self, owner: str, name: str, value: Any) -> None:
        if _is_left_out(name):
            return
        kind = type(value)
        if issubclass(kind, Tensor | np.ndarray):
            if (value := _summary(value)) is None:
                return
        elif issubclass(kind, np.number | np.bool_):
            value = value.item()
        if value is None or type(value) is bool:
            plain: Any = value
        elif type(value) in (int, float):
            plain = value if abs(value) <= _LARGEST else _OTHER
        elif kind is str:
            plain = _Text(value)
        elif issubclass(kind, Enum):
            plain = value.name
        else:
            self._queue.append((name, value))
            is_named = issubclass(kind, FunctionType | BuiltinFunctionType)
            plain = value.__name__ if is_named else kind.__name__ if _is_loss(kind) else _OTHER
        self.found[owner, name].add(plain)

    def _open(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._open_function(value)
        elif kind is MethodType:
            self._queue.append((name, value.__func__))
            if _is_users_code(getattr(value.__func__, "__code__", None)):
                self._queue.append((type(value.__self__).__name__, value.__self__))
        elif issubclass(kind, Joint | property | staticmethod | classmethod):
            inner = functions_of(value) if issubclass(kind, Joint) else [_function_in(value)]
            self._queue.extend((name, each) for each in inner)
        elif kind is partial:
            self._queue.append((name, value.func))
            self._take_all(name, dict(enumerate(value.args)) | value.keywords)
        elif issubclass(kind, list | tuple):
            items = zip(getattr(kind, "_fields", range(_MOST_ITEMS)), value, strict=False)
            self._take_all(name, dict(items) if len(value) <= _MOST_ITEMS else {})
        elif issubclass(kind, dict):
            # Its keys need not be mentioned, as in `for name, weight in weights.items()`.
            if kind is dict and len(value) <= _MOST_ITEMS and name not in self.written:
                floats = {k: v for k, v in value.items() if type(v) is float}
                keys = sorted(str(key) for key in floats if type(key) in (str, int))
                self._keys |= {(name, key): nth for nth, key in enumerate(keys, 1)}
                self._take_all(name, floats)
            if dict.__len__(value) <= _MOST_ENTRIES:
                self._spaces.append((name, dict(dict.items(value)), set()))
        elif issubclass(kind, type):
            if not _is_installed(str(value.__module__)):
                self._spaces.append((value.__name__, vars(value), set()))
                self._queue.extend((name, base) for base in value.__bases__)
        elif issubclass(kind, ModuleType):
            if kind is ModuleType and is_users_file(vars(value).get("__file__")):
                self._spaces.append((name, vars(value), set()))
        elif kind.__dictoffset__:
            self._open_object(name, value)

    def _open_function(self, function: FunctionType) -> None:
        code, owner = function.__code__, function.__name__
        if "__wrapped__" in vars(function):
            self._queue.append((owner, vars(function)["__wrapped__"]))
        if not _is_users_code(code):
            return
        uses = _uses_of(code)
        self._names |= uses.attributes | uses.texts
        self._texts |= uses.texts
        self.written |= uses.written
        positional = code.co_varnames[: code.co_argcount][::-1]
        own = dict(zip(positional, (function.__defaults__ or ())[::-1], strict=False))
        own |= function.__kwdefaults__ or {}
        own |= {n: function.__globals__[n] for n in uses.globals & function.__globals__.keys()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not bound yet.
                own[name] = cell.cell_contents
        self._take_all(owner, own)

    def _open_object(self, name: str, value: Any) -> None:
        kind, space = type(value), object.__getattribute__(value, "__dict__")
        is_module = issubclass(kind, nn.Module)
        if is_module:
            name = kind.__name__
            self._queue.extend((name, each) for each in space.get("_modules", {}).values())
            if OF_WRAPPERS.match(kind.__module__) and not kind.__name__.startswith("FSDP"):
                return
            name = name.removeprefix("FSDP")
            self.found[name, "training"].add(space.get("training"))
            if _is_loss(kind):
                self._take_all(name, space.get("_buffers", {}))
        if "_hparams" in space:  # Lightning's, behind a property.
            self._queue.append(("hparams", space["_hparams"]))
        self._spaces.append((name, space, set()))
        self._queue.append((name, kind))
        has_settings = callable(value) or name == "config" or id(value) in self._roots
        if has_settings and _is_librarys(kind):
            floats = {key: each for key, each in space.items() if type(each) is float}
            self._take_all(name, {k: v for k, v in floats.items() if not _NO_SETTING.fullmatch(k)})

    def _take_all(self, owner: str, values: Mapping[Any, Any]) -> None:
        if owner not in self.written:
            for name in sorted(values, key=str):
                is_shown = type(name) in (str, int) and _without_secrets(str(name)) == str(name)
                self._take(owner, str(name) if is_shown else "item", values[name])


class _Uses(NamedTuple):
    attributes: set[str]
    globals: set[str]
    texts: set[str]
    written: set[str]


@lru_cache(maxsize=1024)
def _uses_of(code: CodeType) -> _Uses:
    texts = {
        text
        for each in code.co_consts
        for text in (each if type(each) in (tuple, frozenset) else [each])
        if type(text) is str and text.isidentifier()
    }
    uses = _Uses(set(), set(), texts, set())
    for last, own in pairwise(dis.get_instructions(code)):
        if own.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            uses.attributes.add(own.argval)
        elif own.opname == "LOAD_GLOBAL":
            uses.globals.add(own.argval)
        elif own.opname in ("STORE_ATTR", "STORE_GLOBAL") or (
            own.opname == "STORE_DEREF" and own.argval in code.co_freevars
        ):
            uses.written.add(own.argval)
        is_writer = own.opname in ("LOAD_ATTR", "LOAD_METHOD") and own.argval in _WRITERS
        if (is_writer or own.opname == "STORE_SUBSCR") and "FAST" not in last.opname:
            uses.written.add(str(last.argval))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for whole, part in zip(uses, _uses_of(inner), strict=True):
                whole.update(part)
    return uses


def _summary(array: Any) -> float | None:
    """Of a few numbers such as class weights, unless they are trained or lie on a device."""
    if isinstance(array, Tensor):
        if not (is_plain(array) and array.is_cpu) or array.requires_grad or array.is_complex():
            return None
        array = array.double().numpy() if array.numel() <= _MOST_ENTRIES else np.zeros(0)
    if not 0 < array.size <= _MOST_ENTRIES or array.dtype.kind not in "biuf":
        return None
    mean = float(np.average(np.abs(array.ravel()), weights=np.arange(1, array.size + 1)))
    return mean if math.isfinite(mean) else None


def _function_in(descriptor: Any) -> Any:
    return descriptor.fget if isinstance(descriptor, property) else descriptor.__func__


def _is_loss(kind: type) -> bool:
    return kind.__name__.endswith("Loss")


@lru_cache(maxsize=1024)
def _is_users_code(code: CodeType | None) -> bool:
    return code is not None and is_users_file(code.co_filename)


def _is_librarys(kind: Any) -> bool:
    """FSDP puts a class of its own in front of a module's."""
    own = kind.__bases__[-1] if kind.__name__.startswith("FSDP") else kind
    return _is_installed(own.__module__)


_is_installed = lru_cache(maxsize=1024)(is_installed)
_without_secrets = lru_cache(maxsize=4096)(without_secrets)
_is_left_out = lru_cache(maxsize=4096)(is_left_out)
