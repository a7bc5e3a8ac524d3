"""Whether a stream's function may remember earlier records, as one that drops duplicates does.

Its records then follow all that came before, so the stream can be neither shared out nor sought
in. This goes by what the function names, and not by what it does, so every run decides alike.
"""

import random
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_CONSTANT = (str, bytes, int, float, type(None), frozenset, range, re.Pattern, np.generic)
_CODE = (ModuleType, type)
_MOVING = (
    set,
    Iterator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    torch.Generator,
)
_DEPTH = 4


def may_remember(function: Any, *, is_filter: bool) -> bool:
    """A `map` mostly names tokenizers and tables that it only reads, and those are trusted."""
    objects = _objects_in(function, _DEPTH)
    return any(is_filter or isinstance(each, _MOVING) for each in objects)


def _objects_in(value: Any, depth: int) -> Iterator[Any]:
    """Those that could change, among what it names."""
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is not yet assigned.
                named.append(cell.cell_contents)
        named += [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    elif isinstance(value, partial):
        named = [value.func, value.args, *value.keywords.values()]
    elif isinstance(value, MethodType | BuiltinFunctionType):
        named = [value.__self__, getattr(value, "__func__", None)]
    else:
        named = list(value) if isinstance(value, tuple) else []
        if not isinstance(value, (*_CONSTANT, *_CODE, tuple)):
            yield value
    for each in named if depth else ():
        yield from _objects_in(each, depth - 1)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
