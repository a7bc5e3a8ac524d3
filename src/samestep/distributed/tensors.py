"""Collectives on many tensors at once, in flat buckets."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial, reduce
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


def buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Groups of indices whose tensors can travel as one. The same on every rank."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        kind = (tensor.device, tensor.dtype)
        indices, size = filling.pop(kind, ([], 0))
        limit = _CPU_BUCKET_BYTES if tensor.is_cpu else _GPU_BUCKET_BYTES
        if indices and size + tensor.nbytes > limit:
            yield indices
            indices, size = [], 0
        indices.append(index)
        filling[kind] = (indices, size + tensor.nbytes)
    yield from (indices for indices, _ in filling.values())


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return compat.flatten(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


def unflatten_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    copy_each(tensors, compat.unflatten(flat, tensors))


def carrier(comm: Communicator, tensor: Tensor) -> dist.ProcessGroup | None:
    """The process group that can move `tensor`; the user's may know only GPUs."""
    return comm.control if tensor.is_cpu else None


def take_gradients(parameters: Sequence[Tensor], flat: Tensor) -> None:
    """Make `flat` the parameters' gradients: with no copy, where their strides allow."""
    for parameter, piece in zip(parameters, compat.unflatten(flat, parameters), strict=True):
        fits = piece.stride() == parameter.stride()
        parameter.grad = (
            piece if fits else torch.empty_like(parameter, dtype=flat.dtype).copy_(piece)
        )


def add_up_gradients(comm: Communicator, parameters: Sequence[Any]) -> None:
    """Replace each gradient by its sum over the ranks. One bucket travels as the next is packed."""
    sent = []
    for indices in list(buckets([parameter.grad for parameter in parameters])):
        bucket = [parameters[index] for index in indices]
        if fits_shared_memory(comm, bucket[0]):
            own = [parameter.grad for parameter in bucket]
            add_up(comm, [own], [1] * comm.size, partial(reduce, Tensor.add_), own)
            continue
        flat = _as_one([parameter.grad for parameter in bucket])
        for parameter in bucket:
            parameter.grad = None
        work: Any = dist.all_reduce(flat, group=carrier(comm, flat), async_op=True)
        sent.append((work, bucket, flat))
    for work, bucket, flat in sent:
        work.wait()
        take_gradients(bucket, flat)


@torch.no_grad()
def broadcast(comm: Communicator, tensors: Sequence[Tensor], source: int) -> None:
    """Replace each tensor by that of rank `source`."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for indices in buckets(tensors):
        bucket = [tensors[index] for index in indices]
        flat = _as_one(bucket)
        dist.broadcast(flat.view(torch.uint8), source, group=carrier(comm, flat))
        if flat.data_ptr() != bucket[0].data_ptr():
            unflatten_into(bucket, flat)


def _as_one(bucket: Sequence[Tensor]) -> Tensor:
    alone = len(bucket) == 1 and bucket[0].is_contiguous()
    return bucket[0].view(-1) if alone else flatten(bucket)
