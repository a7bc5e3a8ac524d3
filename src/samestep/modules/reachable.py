"""Finds the modules that a function can call, before it runs.

`called.py` sees the rest, but neither a direct call of `forward` nor one from compiled code.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from samestep.modules.attributes import is_installed
from samestep.modules.wrappers import Modules

# The search must not grow with a dataset, or with whatever else the function can see.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 64
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
# Other objects of the standard library, such as a logger, lead to all of the process.
_HOLDING = {"builtins", "functools", "types", "argparse", "collections"}
_CLOSED = sys.stdlib_module_names - _HOLDING | {"samestep"}


def modules_reached(functions: Iterable[Any], known: Modules) -> list[nn.Module]:
    """Those beside `known`, through closures, globals, attributes and containers."""
    return _Search(functions, known).found


class _Search:
    def __init__(self, functions: Iterable[Any], known: Modules) -> None:
        self.found: list[nn.Module] = []
        self._queue = deque(functions)
        # The user's own code may be installed too.
        self._packages = {_package_of(getattr(each, "func", each)) for each in self._queue}
        self._seen: dict[int, Any] = {id(module): module for module in known.all}
        self._follow()
        self._add(known)  # Afterwards, so that a large model does not use up the search.
        self._follow()

    def _follow(self) -> None:
        most = len(self._seen) + _MOST_OBJECTS
        while self._queue and len(self._seen) < most:
            if id(value := self._queue.popleft()) not in self._seen:
                self._seen[id(value)] = value
                self._queue.extend(filter(gc.is_tracked, self._held_by(value)))
        self._queue.clear()

    def _add(self, modules: Modules) -> None:
        self._seen |= {id(module): module for module in modules.all}
        for module in modules.likely_stateful:
            own = [value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]
            self._queue.extend(filter(gc.is_tracked, [type(module), *own]))

    def _held_by(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, nn.Module):
            modules = Modules([value])
            if all(hasattr(each, "training") for each in modules.all):  # `jit.freeze` removes it.
                self.found.append(value)
            self._add(modules)
            return ()
        if issubclass(kind, FunctionType):
            own = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
            own.append(vars(value))
            return [*own, *self._globals_of(value)] if self._is_own(value) else own
        if issubclass(kind, type):
            return [*vars(value).values(), *value.__bases__] if self._is_own(value) else ()
        if issubclass(kind, list | tuple | set | deque):
            return islice(value, _MOST_ITEMS)
        if issubclass(kind, dict):
            return islice(dict.values(value), 16 * _MOST_ITEMS)  # It may hold attributes.
        if _package_of(kind) in _CLOSED or issubclass(kind, Tensor | ModuleType | FrameType):
            return ()
        return gc.get_referents(value)

    def _globals_of(self, function: FunctionType) -> Iterator[Any]:
        names = set(_names_in(function.__code__))
        used = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
        # An import binds a variable of an outer function, or one of this function's own.
        used += gc.get_referents(*function.__closure__ or ())
        used += [sys.modules[name] for name in sorted(names & sys.modules.keys())]
        for value in used:
            yield value
            if isinstance(value, ModuleType) and not is_installed(value.__name__):
                yield from (vars(value)[each] for each in sorted(names & vars(value).keys()))

    def _is_own(self, value: Any) -> bool:
        return _package_of(value) in self._packages or not is_installed(str(value.__module__))


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
