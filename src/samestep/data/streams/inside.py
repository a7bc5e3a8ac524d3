"""What an open reading holds: in its suspended generators, and in the objects that it goes through.

That tells whether a seek has left something behind, and whether another reading has moved it.
"""

import gc
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from itertools import count, cycle
from queue import Queue
from threading import Thread
from types import CellType, CodeType, FrameType, GeneratorType
from typing import Any

import numpy as np

from samestep.data.readings import SCALARS
from samestep.data.streams import compat
from samestep.data.streams.fingerprints import (
    GENERATORS,
    UNKNOWN,
    of_collection,
    of_generator,
    of_iterator,
    of_object,
    of_scalar,
)
from samestep.data.streams.memory import MOVING, Reach, attribute, is_entered, mark_of, may_remember
from samestep.data.streams.steering import Steering, steering_in
from samestep.data.streams.uses import Uses, has_opcode
from samestep.data.watch import is_library

Fingerprints = dict[str, list[int]]
Earlier = dict[int, tuple[Any, int | None]]
"""By id, an object and its size or fingerprint."""
OUTLIVES = "*"
"""Marks a random generator that was made before the reading, and that it has drawn from."""

_PIPELINES = ("torchdata.", "torch.utils.data.", "samestep.data.streams.stream")


class Inside(Reach):
    """As it is now, from an iterable and its iterator. `fingerprints` needs `by_name`."""

    def __init__(self, *roots: Any, by_name: bool = False) -> None:
        self._by_name = by_name
        self.datasets: list[Any] = []
        """Those of `datasets`."""
        self.owners: dict[int, Any] = {id(each): each for each in roots if is_entered(each)}
        """By id, the user's objects that may have the position."""
        self._iterators: list[Any] = []
        """Python's own, which may count."""
        self._loop_counts: set[int] = set()
        """The ids of those whose count is judged as the variable of their `for`."""
        self._has_threads = False
        self._steering = Steering()
        super().__init__(roots)

    def earlier(self) -> Earlier:
        """Before a reading, what outlives it: collections that hold something, and generators."""
        found = Earlier()
        for name, value_of in self.variables:
            if isinstance(value := value_of(), GENERATORS):
                found[id(value)] = value, of_generator(value)
            elif isinstance(value, set | dict | list) and value and name not in self.uses.cleared:
                found[id(value)] = value, len(value)
        return found

    def fingerprints(self, earlier: Earlier) -> Fingerprints:
        """Of what its code changes, and lets decide its records."""
        found = Fingerprints()
        if self._has_threads:  # One that reads ahead is never twice at the same place.
            return found
        for each in self._iterators:
            if id(each) not in self._loop_counts and (now := of_iterator(each)) is not None:
                found.setdefault(f"<{type(each).__name__}>", []).append(now)
        for name, value_of in self.variables:
            value = value_of()
            was = earlier[id(value)][1] if id(value) in earlier else None
            if name in self._steering.used and (now := self._of(name, value, was)) is not None:
                found.setdefault(name, []).append(now)
                if isinstance(value, GENERATORS) and was not in (None, now):
                    found.setdefault(OUTLIVES + name, []).append(now)
        return {name: sorted(numbers) for name, numbers in found.items()}

    def _of(self, name: str, value: Any, was: int | None) -> int | None:
        uses, steering = self.uses, self._steering
        is_changed = name in uses.changed or name in uses.varied
        if isinstance(value, GENERATORS):
            return of_generator(value)
        if type(value := value.item() if isinstance(value, np.generic) else value) in SCALARS:
            is_changed |= name in uses.assigned or name in steering.carried
            is_position = type(value) is int
            is_tested = name in steering.tested or not is_position
            return of_scalar(value) if is_changed and is_tested else None
        if may_remember(value) and not isinstance(value, bytearray):
            if (
                number := of_object(value, only_if_small=not is_changed)
            ) is not None or not is_changed:
                return number
            return UNKNOWN if (size := of_collection(value)) is None else size
        if was is not None and (isinstance(value, set) or len(value) != was):
            return None  # It has grown over all readings, as a cache does.
        return of_collection(value) if is_changed or isinstance(value, set) else None

    def _enter_code(self, code: CodeType, space: Mapping[str, Any]) -> None:
        super()._enter_code(code, space)
        if self._by_name:
            self._steering = self._steering.joined(steering_in(code))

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
            self._iterators.append(value)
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
        if self._by_name and (counts := [n for n in held if type(n) in (enumerate, count)]):
            self._loop_counts |= set(map(id, counts)) - set(map(id, frame.f_locals.values()))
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
