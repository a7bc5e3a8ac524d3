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
