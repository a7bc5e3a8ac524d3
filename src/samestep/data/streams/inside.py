"""What an open reading holds: in its suspended generators, and in the objects that it goes through.

That tells whether a seek has left something behind, and whether another reading has moved it.
"""

import gc
import zlib
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Executor
from itertools import cycle
from queue import Queue
from threading import Thread
from types import CellType, FrameType, GeneratorType
from typing import Any

import numpy as np

from samestep.data.streams import compat
from samestep.data.streams.memory import MOVING, Reach, attribute, is_entered, mark_of
from samestep.data.streams.uses import Uses, has_opcode
from samestep.data.watch import is_library

Sizes = dict[str, list[int]]

_PIPELINES = ("torchdata.", "torch.utils.data.", "samestep.data.streams.stream")
_COMPARED_BYTES = 1 << 16


class Inside(Reach):
    """As it is now, from an iterable and its iterator. `sizes` needs the locals `by_name`."""

    def __init__(self, *roots: Any, by_name: bool = False) -> None:
        self._by_name = by_name
        self.datasets: list[Any] = []
        """Those of `datasets`."""
        self.owners: dict[int, Any] = {id(each): each for each in roots if is_entered(each)}
        """By id, the user's objects that may have the position."""
        self._has_threads = False
        super().__init__(roots)

    def filled(self) -> dict[int, Any]:
        """By id, the collections that hold something. Before a reading, those outlive it."""
        values = (get() for name, get in self.variables if name not in self.uses.cleared)
        return {id(each): each for each in values if isinstance(each, set | dict | list) and each}

    def sizes(self, earlier: dict[int, Any]) -> Sizes:
        """Of what its code gathers and looks up, and of the counts that it compares."""
        uses, found = self.uses, Sizes()
        # A thread that reads ahead is never twice at the same place.
        for name, value_of in () if self._has_threads else self.variables:
            value = value_of()
            is_changed = name in uses.changed or name in uses.varied
            if name not in uses.read or id(value) in earlier:
                continue
            if type(value) is int:
                size = value if is_changed and name in uses.compared else None
            else:
                size = _size(value) if is_changed or isinstance(value, set) else None
            if size is not None:
                found.setdefault(name, []).append(size)
        return {name: sorted(sizes) for name, sizes in found.items()}

    def _inside(self, value: Any, is_root: bool) -> list[Any]:
        kind = type(value)
        module = str(kind.__module__)
        self._has_threads |= issubclass(kind, Thread | Queue | Executor)
        if kind is GeneratorType:
            return self._in_generator(value)
        if kind is CellType:
            return gc.get_referents(value)
        if compat.is_of_datasets(value):
            self.datasets.append(value)
        elif module.startswith(_PIPELINES):
            return list(getattr(value, "__dict__", {}).values())
        elif module in ("builtins", "itertools") and issubclass(kind, Iterator):
            return gc.get_referents(value)
        elif not isinstance(value, type) and is_entered(value):
            if issubclass(kind, Iterator):
                self.owners[id(value)] = value
            self._enter_object(value)
            # A library's base class may use any attribute, as torchdata's nodes use `next`.
            return [kind, *(attribute(kind, name) for name in ("next", "reset"))]
        return super()._inside(value, False)

    def _in_generator(self, generator: Any) -> list[Any]:
        frame: FrameType | None = generator.gi_frame
        if frame is None:
            return []
        if compat.is_own_frame(frame):
            return [frame.f_locals.get("self")]
        # With the iterator of a `for` or a `yield from`, which has no name.
        code, held = frame.f_code, gc.get_referents(generator)
        if is_library(code.co_filename) or frame.f_globals.get("__name__") in _PIPELINES:
            return held
        self._enter_code(code, frame.f_globals)
        if self._by_name:  # Before Python 3.13, the frame keeps these alive until the next look.
            self._add(variables := dict(frame.f_locals), variables)
        if code.co_name == "__iter__":
            inner = gc.get_referents(*(each for each in held if type(each) is CellType))
            users = filter(is_entered, held + inner)
            self.owners |= {id(each): each for each in users if isinstance(each, Iterable)}
        return held


def position_in(owner: Any, uses: Uses) -> Any:
    """It is equal at two times only if the object has not been moved between them."""
    values = {name: attribute(owner, name) for name in uses.read if _may_have(owner, name)}
    if any(map(_is_opaque, values.values())):
        return object()
    moved = uses.assigned | uses.cleared
    return {name: mark_of(value) for name, value in values.items() if name in moved}


def _may_have(owner: Any, name: str) -> bool:
    return name in getattr(owner, "__dict__", ()) or hasattr(type(owner), name)


def _size(value: Any) -> int | None:
    if isinstance(value, bytearray):  # As the bits of a Bloom filter, these never grow.
        return zlib.crc32(value[:_COMPARED_BYTES])
    if isinstance(value, np.ndarray):
        return int(np.count_nonzero(value.flat[:_COMPARED_BYTES]))
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # A tensor with no dimensions, or a progress bar with no total.
        return None


def _is_opaque(value: Any) -> bool:
    """Whether it has a position that cannot be seen."""
    return isinstance(value, MOVING) and not set(str(getattr(value, "mode", ""))) & set("wax")


def why_endless(iterator: Any) -> str | None:
    """Only what is certain. Records that repeat are not: a finite stream may have any."""
    while isinstance(iterator, GeneratorType) and (frame := iterator.gi_frame):
        code = frame.f_code
        if compat.is_own_frame(frame):
            return (
                "it has `repeat(None)`" if compat.is_endless(frame.f_locals.get("self")) else None
            )
        if not has_opcode(code, "RETURN_VALUE", "RETURN_CONST"):
            return f"`{code.co_qualname}` has no way out of its loop"
        if has_opcode(code, "CHECK_EXC_MATCH", "POP_EXCEPT"):
            return None  # What it yields from may end with an exception.
        iterator = iterator.gi_yieldfrom
    return "it is an `itertools.cycle`" if isinstance(iterator, cycle) else None
