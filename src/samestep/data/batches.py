"""Nested batches: collating them, and reaching every tensor inside."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate, get_worker_info

from samestep.devices.transfers import uploading_ahead

_IMMUTABLE = (str, bytes, int, float, type(None), Enum, PurePath, np.generic)
_MUTABLE = (Tensor, list, dict, set, bytearray)


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers in `batch`, with `change` applied to all that they hold."""
    if type(batch) is list:
        return [map_leaves(item, change) for item in batch]
    if isinstance(batch, (Tensor, PackedSequence)):
        return change(batch)
    if isinstance(batch, MutableMapping):
        rebuilt = copy.copy(batch)
        for name, value in batch.items():
            rebuilt[name] = map_leaves(value, change)
        return rebuilt
    if isinstance(batch, list | tuple):
        items = [map_leaves(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if _is_dataclass(batch):
        return _with_fields(batch, lambda name: map_leaves(getattr(batch, name), change))
    if isinstance(batch, Mapping):
        return {name: map_leaves(value, change) for name, value in batch.items()}
    return change(batch)


def leaves_in(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(batch, leaves.append)
    return leaves


def tensors_in(batch: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_in(batch) if isinstance(leaf, Tensor)]


def to_device(batch: Any, device: torch.device) -> Any:
    """A copy of `batch` on `device`, so that a loss may change it and still be called again."""
    if device.type == "cpu":
        return _moved(batch, device, lambda tensor: tensor.to(device, copy=True))
    with uploading_ahead(device) as send:
        return _moved(batch, device, send)


def _moved(batch: Any, device: torch.device, send: Callable[[Tensor], Tensor]) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return send(leaf)
        if hasattr(leaf, "to"):
            return copied(leaf).to(device)
        return copied(leaf) if _holds_data(leaf) else leaf

    return map_leaves(batch, move)


def copied(value: Any) -> Any:
    """A deep copy, also of tensors that are part of a graph, which `deepcopy` refuses."""
    with _CloneTensors():
        return copy.deepcopy(value)


class _CloneTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _holds_data(value: Any, depth: int = 4) -> bool:
    """Whether a leaf is or holds an array. Others may be labels that are compared by identity."""
    if isinstance(value, _IMMUTABLE) or callable(value) or not depth:
        return False
    if isinstance(value, _MUTABLE) or hasattr(type(value), "__array_interface__"):
        return True
    if isinstance(value, tuple):
        return any(_holds_data(item, depth - 1) for item in value)
    names = (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()))
    return any(_holds_data(getattr(value, name, None), depth - 1) for name in names)


def pinned(batch: Any) -> Any:
    def pin(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
        if not (leaf.is_cpu and _is_dense(leaf)):
            return leaf
        # Pinning keeps the strides, and so cannot copy into an expanded tensor or an `unfold`.
        return (leaf if leaf.is_contiguous() else leaf.clone()).pin_memory()

    return map_leaves(batch, pin)


def stack(samples: Sequence[Any]) -> Any:
    """torch's `default_collate`, which also takes samples that are dataclasses."""
    first = samples[0]
    # The commonest samples, without default_collate's dispatch. A worker needs its shared memory.
    if type(first) is tuple and all(_is_dense(item) for item in first) and not get_worker_info():
        return [torch.stack(column) for column in zip(*samples, strict=True)]
    if _is_dataclass(first):
        return _with_fields(first, lambda name: stack([getattr(s, name) for s in samples]))
    if all(sample is None for sample in samples):
        return None
    return default_collate(list(samples))


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _with_fields(instance: Any, value_of: Callable[[str], Any]) -> Any:
    rebuilt = copy.copy(instance)
    for field in dataclasses.fields(instance):
        object.__setattr__(rebuilt, field.name, value_of(field.name))  # It may be frozen.
    return rebuilt
