"""Puts saved values into the script's own objects, so that they share what they shared when saved.

The script may hold other references to a dict's parts, so these are filled in place, unless that
would change something else.
"""

import copy
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.checkpoint.sharing import (
    CONTAINERS,
    Links,
    child_path,
    find_links,
    overlapping,
    parts,
    place,
    span,
)
from samestep.checkpoint.tree import as_tensor
from samestep.distributed.tensors import is_sharded


class Placer:
    """Call `fill` for every dict, in the order of the state, and then `linked` for the others.

    Args:
        current: The script's state, with its dicts first.
        saved: The entries to put in it, in the same order.
        dicts: The names of the entries that are the script's own dicts.
        weights: The paths of tensors that their modules will load in place.
        record: The `links` and the `borrowed` paths of `saved`, if they were recorded.
    """

    def __init__(
        self,
        current: Mapping[str, Any],
        saved: Mapping[str, Any],
        dicts: Collection[str],
        weights: Collection[str],
        record: Mapping[str, Any] | None,
    ) -> None:
        self._current, self._saved = parts(current), parts(saved)
        self._fillable = parts({name: current[name] for name in dicts}).keys()
        self._borrowed = set(record["borrowed"] if record else ())
        self._links: Links = record["links"] if record else self._infer_links(weights)
        self._placed = {path: self._current[path] for path in weights}
        groups = overlapping(self._current)
        self._group = {path: number for number, group in enumerate(groups) for path in group}
        self._taken_memory = {self._group.get(path) for path in weights} - {None}
        self._taken_containers = {id(current[name]) for name in dicts}

    def fill(self, name: str, current: dict[Any, Any], saved: Mapping[Any, Any]) -> None:
        self._placed[name] = current
        self._refill(name, current, saved)

    def linked(self, path: str, saved: Any) -> Any:
        """`saved` for a `load_state_dict`, holding the live objects that it shared with others."""
        if isinstance(saved, Tensor | np.ndarray):
            return self._tensor(path) if path in self._links else saved
        if path in self._links and self._links[path][0] in self._placed:
            return self._placed[self._links[path][0]]
        if type(saved) is tuple:
            return tuple(self.linked(child_path(path, n), item) for n, item in enumerate(saved))
        if isinstance(saved, dict | list | deque):
            self._placed[path] = saved
            for name, item in list(saved.items() if isinstance(saved, dict) else enumerate(saved)):
                saved[name] = self.linked(child_path(path, name), item)
        return saved

    def _value(self, path: str, current: Any, saved: Any) -> Any:
        if isinstance(saved, Tensor | np.ndarray):
            return self._tensor(path)
        if type(saved) is tuple:
            items = self._items(path, current, saved)
            is_named = hasattr(current, "_fields") and len(current) == len(items)
            return type(current)(*items) if is_named else tuple(items)
        if not isinstance(saved, CONTAINERS):
            return saved
        if path in self._links and self._links[path][0] in self._placed:
            return self._placed[self._links[path][0]]
        kind = next(kind for kind in CONTAINERS if isinstance(saved, kind))
        if not isinstance(current, kind) or _capacity(current) != _capacity(saved):
            current = copy.copy(saved)
        elif id(current) in self._taken_containers or path in self._borrowed:
            current = copy.copy(current)
        self._taken_containers.add(id(current))
        self._placed[path] = current
        self._refill(path, current, saved)
        return current

    def _refill(self, path: str, current: Any, saved: Any) -> None:
        if isinstance(saved, Mapping):
            items = {k: self._value(child_path(path, k), current.get(k), saved[k]) for k in saved}
            current.clear()
            for name, item in items.items():
                current[name] = item
        elif isinstance(saved, set):
            current.intersection_update(saved)
            current.update(saved)
        else:
            values = self._items(path, current, saved)
            current.clear()
            current.extend(values)

    def _items(self, path: str, current: Any, saved: Any) -> list[Any]:
        olds = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        return [self._value(child_path(path, n), olds.get(n), item) for n, item in enumerate(saved)]

    def _tensor(self, path: str) -> Any:
        if path not in self._placed:
            saved, current = self._saved[path], self._current.get(path)
            if path in self._links:
                self._placed[path] = self._shared(current, saved, *self._links[path])
            elif self._can_fill(path, current, saved):
                self._taken_memory.add(self._group.get(path))
                self._placed[path] = _filled(current, saved)
            else:
                self._placed[path] = saved
        return self._placed[path]

    def _can_fill(self, path: str, current: Any, saved: Any) -> bool:
        if path not in self._fillable or path in self._borrowed or not _is_like(current, saved):
            return False
        memory = _memory(current)
        repeats = memory.nbytes > span(memory)  # As `expand` gives.
        return not memory.numel() or not (repeats or self._group[path] in self._taken_memory)

    def _shared(self, current: Any, saved: Any, owner: str, *view: Any) -> Any:
        """`saved`, on the memory of its owner."""
        if owner not in self._placed and owner not in self._saved:
            return saved
        whole = self._tensor(owner)
        base = _memory(whole)
        offset, strides, base_strides = view or (0, base.stride(), base.stride())
        if _is_like(current, saved):
            own = _memory(current)
            if place(own)[:2] == (base.device, base.data_ptr() + offset) and (
                own.stride() == tuple(strides)
            ):
                return current if own.nbytes > span(own) else _filled(current, saved)
        if is_sharded(whole) or is_sharded(saved):
            return saved if view else whole
        if not view and isinstance(whole, Tensor) == isinstance(saved, Tensor):
            return whole
        like = _memory(saved)
        size = span(torch.empty_strided(like.shape, strides, dtype=like.dtype, device="meta"))
        if base.stride() != tuple(base_strides) or not 0 <= offset <= span(base) - size:
            return saved
        start = (base.storage_offset() * base.itemsize + offset) // like.itemsize
        made = base.new_empty(0, dtype=like.dtype)
        made.set_(base.untyped_storage(), start, like.shape, strides)
        return made if isinstance(saved, Tensor) else made.numpy()

    def _infer_links(self, weights: Collection[str]) -> Links:
        """With no record: the same tensor is stored once, and the rest is as the script has it."""
        links = find_links(self._saved, weights)
        for path, (owner, *view) in find_links(self._current, weights).items():
            if path in self._saved and owner in self._saved and path not in links:
                part, whole = self._saved[path], self._saved[owner]
                if _may_be_shared(part, whole, view):
                    links[path] = [owner, *view]
        return links


def _may_be_shared(part: Any, whole: Any, view: list[Any]) -> bool:
    if isinstance(part, CONTAINERS):
        return repr(part) == repr(whole) and not any(
            isinstance(each, Tensor | np.ndarray) for each in parts({"": part}).values()
        )
    own, base = as_tensor(part), as_tensor(whole)
    if own is None or base is None or is_sharded(part):
        return False
    return bool(view) or (isinstance(part, np.ndarray) and own.equal(base))


def _capacity(container: Any) -> int | None:
    return container.maxlen if isinstance(container, deque) else None


def _memory(part: Any) -> Tensor:
    tensor = as_tensor(part)
    assert tensor is not None
    return tensor


def _is_like(current: Any, saved: Any) -> bool:
    return (
        any(isinstance(current, kind) and isinstance(saved, kind) for kind in (Tensor, np.ndarray))
        and (current.shape, current.dtype) == (saved.shape, saved.dtype)
        and (own := as_tensor(current)) is not None
        and (other := as_tensor(saved)) is not None
        and own.device == other.device
    )


def _filled(current: Any, saved: Any) -> Any:
    _memory(current).copy_(_memory(saved))
    return current
