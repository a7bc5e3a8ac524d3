"""A few numbers that stand for many tensors: sketches are as far apart as the tensors are.

Each tensor's entries are added up around a ring, by their place in the whole tensor. So a sketch
is linear, the ranks' parts add up to it, and neither the tensors' order nor their names enter.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samestep.checkpoint.shards import own_pieces
from samestep.devices.transfers import fetch, upload
from samestep.distributed.compat import flatten
from samestep.distributed.tensors import is_sharded, local
from samestep.record.files import SKETCH_SIZE
from samestep.rng.keys import keys

# Stored records rest on these two. A prime lines up with no layer.
_RING = 251
_SIGNS = (keys(1, np.arange(_RING * SKETCH_SIZE)) >> np.uint64(63)).reshape(_RING, -1) * 2.0 - 1

# Small tensors are joined, since a copy costs less than a call for each.
_SMALL, _MOST_JOINED = 1 << 15, 1 << 22
_MOST_KEPT = 1 << 13
"""So few entries are added up later, with those of other steps."""
_JOINABLE = {torch.float32, torch.bfloat16, torch.float16}


class Rings:
    """Makes this rank's part of a ring, with no wait for the device."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._offsets: dict[Any, list[int] | None] = {}

    def of(self, tensors: Iterable[Tensor]) -> Tensor | None:
        """Whole turns of it, for `sketches`. None if this rank has nothing to add."""
        pieces: list[Tensor] = []
        home, pads, held = None, _pads(torch.device("cpu")), 0
        for tensor in tensors:
            is_plain = type(tensor) is Tensor and not tensor.is_sparse
            if not (is_plain and tensor.dtype in _JOINABLE and tensor.numel() <= _SMALL):
                if (folded := self._own_ring(tensor)) is None:
                    continue
                tensor = folded
            elif self._rank:
                continue
            if tensor.device != home:
                home = home or tensor.device
                tensor, pads = upload(tensor, home), _pads(home)
            pieces += tensor, pads[-(size := tensor.numel()) % _RING]
            if (held := held + size) > _MOST_JOINED:
                pieces, held = [_joined(pieces)], 0
        if not pieces:
            return None
        return flatten(pieces) if held <= _MOST_KEPT else _joined(pieces)

    def _own_ring(self, tensor: Any) -> Tensor | None:
        if not is_sharded(tensor):
            if self._rank:
                return None
            return _sparse_ring(tensor) if tensor.is_sparse else _folded(_real(tensor).flatten(), 0)
        if (kind := (tensor.shape, tensor.placements, tensor.device_mesh)) not in self._offsets:
            piece = own_pieces({"": tensor}, self._rank).get("")
            self._offsets[kind] = piece.offsets if piece else None
        if (offsets := self._offsets[kind]) is None:
            return None
        own = _real(local(tensor))
        return _shard_ring(own, offsets, [*tensor.shape, 2][: own.ndim])


def sketches(rings: Sequence[Tensor | None]) -> NDArray[np.float64]:
    """A row for each ring, by one read."""
    found = np.zeros((len(rings), _RING))
    alike: dict[Any, dict[int, Tensor]] = {}
    for place, ring in enumerate(rings):
        if ring is not None:
            alike.setdefault((ring.device, ring.shape), {})[place] = ring
    stacks = (torch.stack(list(own.values())) for own in alike.values())
    sums = fetch([each.unflatten(1, (each.shape[1] // _RING, _RING)).sum(1) for each in stacks])
    for own, values in zip(alike.values(), sums, strict=True):
        found[list(own)] = values.numpy()
    with np.errstate(all="ignore"):
        # Not a matrix product, which would wake NumPy's own threads.
        projected: NDArray[np.float64] = np.einsum("ij,jk->ik", found, _SIGNS)
    return projected


@cache
def _pads(device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False):
        zeros = torch.zeros(_RING, dtype=torch.float32, device=device)
        return [zeros[:size] for size in range(_RING)]


def _joined(pieces: list[Tensor]) -> Tensor:
    return flatten(pieces).view(-1, _RING).sum(0)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _folded(tensor: Tensor, axis: int) -> Tensor:
    """In float32, with that axis added up around the ring. A shorter one keeps its length."""
    turns, rest = divmod(tensor.shape[axis], _RING)
    if not turns:
        return tensor.float()
    body, tail = tensor.split([turns * _RING, rest], axis)
    ring: Tensor = body.unflatten(axis, (turns, _RING)).sum(axis, dtype=torch.float32)
    ring.narrow(axis, 0, rest).add_(tail)
    return ring


def _shard_ring(own: Tensor, offsets: Sequence[int], whole: Sequence[int]) -> Tensor:
    strides = [math.prod(whole[axis + 1 :]) for axis in range(own.ndim)]
    start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True)) % _RING
    if list(own.shape[1:]) == list(whole[1:]):
        ring = _folded(own.flatten(), 0)
        return torch.cat([ring, _pads(own.device)[_RING - len(ring)]]).roll(start)
    places = torch.full((), start, device=own.device)
    for axis, stride in enumerate(strides):
        own = _folded(own, axis)
        steps = torch.arange(own.shape[axis], device=own.device)
        places = places.unsqueeze(-1) + steps * (stride % _RING)
    return _scattered(own, places)


def _sparse_ring(tensor: Tensor) -> Tensor:
    tensor = tensor.coalesce()
    values = _real(tensor.values())
    width = math.prod(values.shape[1:])
    starts = torch.zeros(len(values), dtype=torch.int64, device=values.device)
    for indices, size in zip(tensor.indices(), tensor.shape, strict=False):
        starts = starts * size + indices
    values = _folded(values.reshape(len(values), width), 1)
    steps = torch.arange(values.shape[1], device=values.device)
    return _scattered(values, starts.unsqueeze(1) * width + steps)


def _scattered(values: Tensor, places: Tensor) -> Tensor:
    return values.new_zeros(_RING).index_add_(0, places.flatten() % _RING, values.flatten())
