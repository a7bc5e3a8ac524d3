"""The private names of torch that the ranks' communication needs."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import constants, distributed_c10d


def stored_values(sparse: Tensor) -> Tensor:
    """Unlike `values`, this needs no coalescing, and so shares the tensor's memory."""
    return sparse._values()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def has_ever_joined() -> bool:
    """Whether this process has made a default process group, even one that it destroyed since."""
    return distributed_c10d._backend is not None


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """With `unflatten`, torch's own loop in C++, which shows in a tiny model's step."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    views: Sequence[Tensor] = torch._utils._unflatten_dense_tensors(flat, like)
    return views


def chosen_timeout() -> timedelta | None:
    """The default group's, unless it is NCCL's own ten minutes, which are meant for kernels."""
    world: Any = distributed_c10d._get_default_group()
    for device in world._device_types:
        backend = world._get_backend(device)
        if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
            is_nccls = backend.name() == "nccl" and timeout == constants.default_pg_nccl_timeout
            return None if is_nccls else timedelta(seconds=timeout.total_seconds())
    return None


def is_unshared(tensor: Tensor) -> bool:
    """Whether no other tensor has its memory. The storage's Python object counts as one use."""
    storage = tensor.untyped_storage()  # torch 2.9 counts that object only while it is held.
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)
