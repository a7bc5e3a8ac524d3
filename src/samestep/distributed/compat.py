"""The private names of torch that the ranks' communication needs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import distributed_c10d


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
