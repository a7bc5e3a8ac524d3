"""Collectives on many tensors at once, in flat buckets."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.distributed import compat
from samestep.distributed.communicator import Communicator
from samestep.distributed.compat import copy_each, stored_values
from samestep.distributed.local.shared_memory_sum import add_up, fits_shared_memory

# A CPU's are smaller, since fresh memory costs it more than another collective does.
_CPU_BUCKET_BYTES, _GPU_BUCKET_BYTES = 4 << 20, 32 << 20


def is_sharded(tensor: Any) -> bool:
    # Importing DTensor takes a second, and no tensor can be one before that.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def spans_replicas(comm: Communicator, tensor: Any) -> bool:
    """Whether it is sharded over all replicas, so that FSDP averages its gradient over them."""
    return is_sharded(tensor) and comm.peers <= ranks_of(tensor.device_mesh)


@lru_cache(maxsize=16)
def ranks_of(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def distinct_shards(sharded: Any) -> int:
    sizes = zip(sharded.device_mesh.shape, sharded.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def local(tensor: Any) -> Tensor:
    """This rank's dense values of a plain, sharded or sparse tensor; it shares their memory."""
    values: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return stored_values(values) if values.is_sparse else values


def held_by(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def local_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """`local` of each gradient that there is."""
    return [
        gradient if type(gradient) is Tensor and not gradient.is_sparse else local(gradient)
        for parameter in parameters
        if (gradient := parameter.grad) is not None
    ]


def buckets(tensors: Sequence[Tensor], enough_bytes: float = math.inf) -> Iterator[list[int]]:
    """Groups of indices whose tensors can travel as one. The same on every rank."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        enough = min(enough_bytes, _CPU_BUCKET_BYTES if tensor.is_cpu else _GPU_BUCKET_BYTES)
        if tensor.nbytes >= enough:
            yield [index]
            continue
        indices, size = filling.pop(kind := (tensor.device, tensor.dtype), ([], 0))
        indices.append(index)
        if size + tensor.nbytes >= enough:
            yield indices
        else:
            filling[kind] = (indices, size + tensor.nbytes)
    yield from (indices for indices, _ in filling.values())


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return compat.flatten(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


def unflatten_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    copy_each(tensors, compat.unflatten(flat, tensors))


def carrier(comm: Communicator, tensor: Tensor) -> dist.ProcessGroup | None:
    """The process group that can move `tensor`; the user's may know only GPUs."""
    return comm.control if tensor.is_cpu else comm.on_device


def take_gradients(parameters: Sequence[Tensor], flat: Tensor, wanted: Sequence[bool]) -> None:
    """Make `flat` the wanted parameters' gradients: with no copy, where their strides allow."""
    pieces = zip(parameters, compat.unflatten(flat, parameters), strict=True)
    for parameter, piece in compress(pieces, wanted):
        fits = piece.stride() == parameter.stride()
        parameter.grad = (
            piece if fits else torch.empty_like(parameter, dtype=flat.dtype).copy_(piece)
        )


@torch.no_grad()
def add_up_in_place(comm: Communicator, tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for indices in buckets(tensors):
        bucket = [tensors[index] for index in indices]
        if fits_shared_memory(comm, bucket[0]):
            add_up(comm, [bucket], [1] * comm.size, partial(reduce, Tensor.add_), bucket)
        else:
            with _as_one(bucket) as flat:
                dist.all_reduce(flat, group=carrier(comm, flat))


@torch.no_grad()
def broadcast(
    comm: Communicator,
    tensors: Sequence[Tensor],
    source: int,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Replace each tensor by that of rank `source`, of `comm` or of another `group`."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for indices in buckets(tensors):
        with _as_one([tensors[index] for index in indices]) as flat:
            dist.broadcast(
                flat.view(torch.uint8), group=group or carrier(comm, flat), group_src=source
            )


@contextmanager
def _as_one(bucket: Sequence[Tensor]) -> Iterator[Tensor]:
    if len(bucket) == 1 and bucket[0].is_contiguous():
        yield bucket[0].view(-1)
    else:
        yield (flat := flatten(bucket))
        unflatten_into(bucket, flat)
