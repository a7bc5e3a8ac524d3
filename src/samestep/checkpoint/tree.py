"""Writes nested state as JSON that names its tensors, and reads it back without running code.

JSON's own values stand for themselves. Anything else is an object with one key that begins with
`$`, such as `{"$tuple": [1, 2]}`.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.devices import accelerator
from samestep.distributed.tensors import is_sharded, local
from samestep.errors import CheckpointError

_MAPPINGS: dict[str, type] = {"$counter": Counter, "$ordered": OrderedDict, "$dict": dict}
_SEQUENCES: dict[str, type] = {"$size": torch.Size, "$tuple": tuple, "$set": set}
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, set, dict, Counter)}
_HOME = "home"
_UNCOPYABLE = {torch.bits16} | {
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in range(1, 8)
}


def as_tensor(value: Any) -> Tensor | None:
    """A dense tensor on the memory of a tensor, a shard or an array, if there can be one."""
    if isinstance(value, Tensor):
        return local(value.detach()) if value.layout == torch.strided else None
    if not (isinstance(value, np.ndarray) and _is_plain(value.dtype) and value.dtype.isnative):
        return None
    is_regular = all(stride >= 0 and stride % value.itemsize == 0 for stride in value.strides)
    return torch.from_numpy(value) if is_regular and value.flags.writeable else None


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.type not in (np.longdouble, np.clongdouble)


def _unstorable(tensor: Tensor) -> str | None:
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else "meta"
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        return str(tensor.layout)
    if tensor.dtype in _UNCOPYABLE:
        return str(tensor.dtype)
    # A wrapper subclass keeps its values in other tensors.
    is_hollow = not tensor.is_sparse and local(tensor).numel() and not local(tensor).data_ptr()
    return type(local(tensor)).__name__ if is_hollow else None


class Encoder:
    def __init__(self, home: torch.device | None = None) -> None:
        """`home` is the rank's own device, which a resume may have to replace by another."""
        self._home = home
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[Any, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), path)
        factory: Any = value.default_factory if isinstance(value, defaultdict) else None
        if factory and factory in _FACTORIES.values():
            return {"$default": [factory.__name__, self.encode(dict(value), path)]}
        if isinstance(value, np.ndarray) and _is_plain(value.dtype):
            if (tensor := as_tensor(value)) is None:
                tensor = torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
            return {"$array": self._tensor(tensor, path)}
        if isinstance(value, np.bool_ | np.integer | np.floating) and _is_plain(value.dtype):
            return {"$scalar": [value.dtype.name, self.encode(value.item(), path)]}
        if type(value) is float and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | deque):
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"$deque": [items, value.maxlen]}
            tag = next((tag for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), None)
            return {tag: items} if tag else items
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        for tag, kind in (("$dtype", torch.dtype), ("$device", torch.device), ("$path", Path)):
            if isinstance(value, kind):
                return {tag: str(value)}
        raise CheckpointError(
            f"`{path}` is a {type(value).__name__}, which a checkpoint cannot hold, because "
            "loading runs no code. Let `state_dict` return tensors, arrays, numbers and strings, "
            "in lists, tuples and dicts."
        )

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        items = [(name, self.encode(item, f"{path}/{name}")) for name, item in value.items()]
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "$dict")
        if tag == "$dict" and all(type(name) is str and name[:1] != "$" for name in value):
            return dict(items)
        return {tag: [[self.encode(name, path), item] for name, item in items]}

    def _tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        if kind := _unstorable(tensor):
            raise CheckpointError(
                f"`{path}` is a {kind} tensor, which a checkpoint cannot hold. Let `state_dict` "
                "return its values in plain tensors."
            )
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            parts = self.encode([tensor.indices(), tensor.values()], path)
            return {"$sparse": [*parts, list(tensor.shape)]}
        # Tied weights are stored once. A shard's address differs from rank to rank.
        identity: Any = object()
        if not is_sharded(tensor) and tensor.numel():
            identity = (
                tensor.device,
                tensor.data_ptr(),
                tensor.dtype,
                tensor.shape,
                tensor.stride(),
                tensor.is_conj(),
                tensor.is_neg(),
            )
        if identity not in self._names:
            while path in self.tensors:
                path += "'"
            self._names[identity], self.tensors[path] = path, tensor
        dtype = str(tensor.dtype).removeprefix("torch.")
        node = {"$tensor": self._names[identity], "dtype": dtype, "shape": list(tensor.shape)}
        if not tensor.is_cpu:
            node["device"] = _HOME if tensor.device == self._home else str(tensor.device)
        return node


class Decoder:
    """Builds the state around empty tensors, which the caller then fills through `tensors`."""

    def __init__(self, home: torch.device | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.home = home
        """The rank's own device. With None, the devices that were recorded are ignored."""

    def decode(self, node: Any, like: Any = None) -> Any:
        """`like` is state of the same shape, whose tensors show the device and the sharding."""
        if isinstance(node, list):
            return [self.decode(item, _child(like, index)) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        tag = next((name for name in node if name[:1] == "$"), None)
        if tag is None:
            return {name: self.decode(item, _child(like, name)) for name, item in node.items()}
        content = node[tag]
        if tag in _MAPPINGS:
            names = [self.decode(name) for name, _ in content]
            items = zip(names, (item for _, item in content), strict=True)
            return _MAPPINGS[tag]({name: self.decode(v, _child(like, name)) for name, v in items})
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.decode(content, like))
        match tag:
            case "$tensor":
                return self._tensor(node, like)
            case "$array":
                return self.decode(content).numpy()
            case "$sparse":
                # It shares the memory of its two parts, so filling them fills it.
                indices, values, shape = self.decode(content)
                return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
            case "$scalar":
                return np.dtype(content[0]).type(self.decode(content[1]))
            case "$deque":
                return deque(self.decode(content[0], like), content[1])
            case "$default":
                return defaultdict(_FACTORIES[content[0]], self.decode(content[1], like))
            case "$float":
                return float(content)
            case "$bytes":
                return base64.b64decode(content)
            case "$dtype":
                return dtype_named(content)
            case "$device":
                return torch.device(content)
            case "$path":
                return Path(content)
        raise CheckpointError(f"The checkpoint holds an entry of the unknown kind {tag}.")

    def _tensor(self, node: dict[str, Any], like: Any) -> Tensor:
        name, dtype, shape = node["$tensor"], dtype_named(node["dtype"]), node["shape"]
        if name not in self.tensors:
            device = None if is_sharded(like) else self._device(node.get("device"))
            if isinstance(like, Tensor) and list(like.shape) == shape:
                self.tensors[name] = torch.empty_like(like.detach(), dtype=dtype, device=device)
            else:
                self.tensors[name] = torch.empty(shape, dtype=dtype, device=device or "cpu")
        return self.tensors[name]

    def _device(self, recorded: str | None) -> torch.device | None:
        if recorded is None or self.home is None:
            return None
        return torch.device(recorded) if accelerator.exists(recorded) else self.home


def _child(like: Any, name: Any) -> Any:
    try:
        return None if isinstance(like, Tensor) else like[name]
    except (TypeError, LookupError):
        return None


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"The checkpoint holds a tensor of the unknown type {name!r}.")
    return dtype


def copied(state: Any) -> Any:
    """A copy of `state`, as a save and a load would give it."""
    encoder, decoder = Encoder(), Decoder(torch.device("cpu"))
    copy = decoder.decode(encoder.encode(state, ""), state)
    for name, tensor in decoder.tensors.items():
        tensor.copy_(encoder.tensors[name])
    return copy
