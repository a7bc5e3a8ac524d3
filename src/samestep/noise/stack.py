"""Tells draws apart by the module and the code that make them."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple
from zlib import crc32

from torch import nn

from samestep.errors import line_of, users_line
from samestep.noise import compat
from samestep.rng.keys import key

_FRAMEWORKS = ("samestep.", "torch.", "lightning.", "pytorch_lightning.", "contextlib.")
_LAYERS = ("torch.nn.modules.", "torch.nn.functional.", "torch.distributions.")
_CALLS = "torch.nn.modules.module."


class _Role(Enum):
    CODE = auto()
    LAYER = auto()
    """torch's own, which counts but is never shown."""
    WRAPPER = auto()
    MODULE_CALL = auto()
    COMPILED = auto()


class Place(NamedTuple):
    module: int
    lines: int
    stack: int
    entry: int | None
    """A digest of the stack that entered compiled code, if one did."""
    line: str


# By id, since hashing a code object reads all of it. Holding it keeps the id its own.
_roles: dict[int, tuple[_Role, CodeType]] = {}
_places: dict[tuple[Any, ...], Place] = {}


def module_keys(modules: Sequence[nn.Module]) -> dict[int, int]:
    """By id, a key of each one's class and its place among those, which no wrapper changes."""
    counts, found = Counter[str](), {}
    for module in modules:
        name = compat.class_name(module)
        found[id(module)] = key(crc32(name.encode()), counts[name])
        counts[name] += 1
    return found


def locate(root: FrameType | None, modules: Mapping[int, int], outside: int) -> Place:
    """The caller's stack, up to `root`. `outside` stands for the module where none is running."""
    entries: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not root:
        code = id(frame.f_code)
        role = (_roles.get(code) or _learn(frame))[0]
        if role is _Role.MODULE_CALL:
            if module := modules.get(id(frame.f_locals["self"])):
                entries.append(module)
        elif role is _Role.COMPILED:
            entries.append(None)
        elif role is not _Role.WRAPPER:
            entries.append((code, frame.f_lasti))
        frame = frame.f_back
    stack = (*entries, int(outside))
    if stack not in _places:
        _places[stack] = _place(stack)
    return _places[stack]


def _learn(frame: FrameType) -> tuple[_Role, CodeType]:
    code, home = frame.f_code, f"{frame.f_globals.get('__name__')}."
    if compat.calls_module(code):
        role = _Role.MODULE_CALL
    elif compat.enters_compiled(code, home):
        role = _Role.COMPILED
    elif home.startswith(_LAYERS) and home != _CALLS:
        role = _Role.LAYER
    else:
        is_wrapper = home.startswith(_FRAMEWORKS) and not home.startswith("samestep.demo.")
        role = _Role.WRAPPER if is_wrapper else _Role.CODE
    _roles[id(code)] = role, code
    return role, code


def _place(stack: tuple[Any, ...]) -> Place:
    modules = [n for n, entry in enumerate(stack) if isinstance(entry, int)]
    compiled = [n for n, entry in enumerate(stack) if entry is None]
    line = users_line()
    for code, offset in (entry for entry in stack if isinstance(entry, tuple)):
        if _roles[code][0] is _Role.CODE:
            own = line_of(_roles[code][1].co_filename, _position(code, offset)[0])
            line = own if own == line else f"{own}, from {line}"
            break
    return Place(
        module=stack[modules[0]],
        lines=_digest(stack[: modules[1] + 1] if modules[1:] else stack),
        stack=_digest(stack),
        entry=_digest(stack[compiled[-1] :]) if compiled else None,
        line=line,
    )


def _position(code: int, offset: int) -> tuple[int | None, ...]:
    """The offset itself changes as Python specialises a call."""
    return next(islice(_roles[code][1].co_positions(), offset // 2, None))


def _digest(stack: tuple[Any, ...]) -> int:
    named = [
        (_roles[entry[0]][1].co_qualname, _position(*entry)) if isinstance(entry, tuple) else entry
        for entry in stack
        if entry is not None
    ]
    return key(*(crc32(repr(each).encode()) for each in named))
