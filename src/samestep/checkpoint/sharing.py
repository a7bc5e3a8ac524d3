"""Which parts of a state are one object or one piece of memory, which its values do not show.

A state here maps each entry's name to its nested dump. A part is named by its path.
"""

import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from samestep.checkpoint.tree import as_tensor

Links = dict[str, list[Any]]
"""For each part that belongs to another: `[owner]` if they are the same, and for a view
`[owner, offset in bytes, strides, the owner's strides]`."""

CONTAINERS = (dict, list, set, deque)


def child_path(path: str, name: Any) -> str:
    return f"{path}[{name!r}]"


def parts(state: Mapping[str, Any]) -> dict[str, Any]:
    """Every container, tensor and array by its path; a container comes before what it holds."""
    return {path: part for name, value in state.items() for path, part in _walk(value, name)}


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (*CONTAINERS, Tensor, np.ndarray)):
        yield path, value
    if isinstance(value, Mapping | list | tuple | deque):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _walk(item, child_path(path, name))


def place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element through its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def overlapping(found: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    """The tensors and arrays among some parts, in groups whose memory overlaps."""
    tensors = [
        (str(tensor.device), tensor.data_ptr(), path, tensor)
        for path, part in found.items()
        if (tensor := as_tensor(part)) is not None and tensor.numel()
    ]
    groups: list[dict[str, Tensor]] = []
    end = ("", 0)
    for device, start, path, tensor in sorted(tensors, key=lambda each: each[:2]):
        if (device, start) >= end:
            groups.append({})
        groups[-1][path], end = tensor, max(end, (device, start + span(tensor)))
    return groups


def find_links(found: Mapping[str, Any], weights: Collection[str]) -> Links:
    """The owner is one of `weights`, which never move, or else the largest or the first."""
    links: Links = {}
    first: dict[int, str] = {}
    for path, part in found.items():
        if isinstance(part, CONTAINERS) and (owner := first.setdefault(id(part), path)) != path:
            links[path] = [owner]
    order = {path: index for index, path in enumerate(found)}
    for group in overlapping(found):
        owner = min(group, key=lambda path: (path not in weights, -span(group[path]), order[path]))
        base = group.pop(owner)
        for path, tensor in group.items():
            if path in weights or tensor.is_conj() or tensor.is_neg():
                continue
            if place(tensor) == place(base):
                links[path] = [owner]
            else:
                offset = tensor.data_ptr() - base.data_ptr()
                links[path] = [owner, offset, list(tensor.stride()), list(base.stride())]
    return links


class Borrowed:
    """Watches the parts that the script put in its dicts.

    One that the loop has replaced, and that lives on elsewhere, was only borrowed: a row of the
    dataset, say. A resume must not write the new value into it.
    """

    def __init__(self, dicts: Mapping[str, Any]) -> None:
        found = parts(dicts)
        self._containers = {p: part for p, part in found.items() if isinstance(part, CONTAINERS)}
        self._memory = {
            path: (place(tensor), weakref.ref(_memory_of(part)))
            for path, part in found.items()
            if (tensor := as_tensor(part)) is not None
        }

    def paths(self, dicts: Mapping[str, Any]) -> list[str]:
        now = parts(dicts)
        held = set(map(id, now.values()))
        for path in list(self._containers):
            # Dicts and lists take no weak reference. Two references are ours and the call's.
            if sys.getrefcount(self._containers[path]) <= 2:
                del self._containers[path]
        places = {place(tensor) for part in now.values() if (tensor := as_tensor(part)) is not None}
        return [path for path, part in self._containers.items() if id(part) not in held] + [
            path
            for path, (where, memory) in self._memory.items()
            if where not in places and memory() is not None
        ]


def _memory_of(part: Any) -> Any:
    """The object that lives as long as any view of `part` does."""
    while isinstance(part, np.ndarray) and isinstance(part.base, np.ndarray | Tensor):
        part = part.base
    tensor = as_tensor(part) if isinstance(part, Tensor) else None
    return part if tensor is None else tensor.untyped_storage()
