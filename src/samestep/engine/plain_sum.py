"""The default gradient sum: autograd adds within a rank, and one reduction adds the ranks."""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from samestep.distributed.communicator import Communicator
from samestep.distributed.local.transport import SMALL_BYTES
from samestep.distributed.tensors import (
    add_up_gradients,
    flatten,
    is_sharded,
    local,
    take_gradients,
)
from samestep.engine.shards import ShardUsage
from samestep.modules.wrappers import Modules


class Usage(NamedTuple):
    """Which parameters, by index, have no gradient on a rank, and which a sparse one."""

    unused: set[int]
    sparse: set[int]
    gradients: NDArray[Any] | None
    """All of them, flat, when they are so small that a second collective would cost more."""


def separate_gradients(parameters: Sequence[Tensor]) -> None:
    """Autograd can leave gradients that overlap or are lazy conjugates. We change them in place."""
    spans = sorted(
        (gradient.data_ptr(), gradient.nbytes, index, gradient)
        for index, parameter in enumerate(parameters)
        if type(gradient := parameter.grad) is Tensor and not gradient.is_sparse
    )
    taken_until = 0
    for start, size, index, gradient in spans:
        if start < taken_until or gradient.is_conj() or gradient.is_neg():
            parameters[index].grad = gradient.clone()
        else:
            taken_until = start + size


class PlainSum:
    def __init__(
        self,
        comm: Communicator,
        modules: Modules,
        trained: Sequence[Tensor],
        holders: Sequence[Tensor],
    ) -> None:
        """The gradient of each of `trained` is found, and left, in its holder's `.grad`."""
        self._comm = comm
        self._modules = modules
        self._parameters = holders
        self._shards = ShardUsage(modules.sharded, trained) if modules.sharded else None
        self._separate: list[Tensor | None] = []

    def collecting(self) -> AbstractContextManager[None]:
        """Wraps the backward passes."""
        return self._shards.watching() if self._shards else nullcontext()

    def take(self, ordinal: int) -> None:
        """Note that a micro-batch's gradient is in `.grad`."""
        # After the first, autograd mostly adds to the same tensors.
        gradients = [parameter.grad for parameter in self._parameters]
        if not self._separate or not all(map(operator.is_, gradients, self._separate)):
            separate_gradients(self._parameters)
            self._separate = gradients

    def take_once(self, ordinal: int) -> None:
        """`take`, for a gradient that every rank computed alike and that must count once."""
        separate_gradients(self._parameters)
        for parameter in self._parameters:
            if is_sharded(parameter.grad):
                local(parameter.grad).div_(self._comm.size)
            elif self._comm.rank:
                parameter.grad = None

    def report(self) -> Usage:
        """What the other ranks must know before `reduce`."""
        self._separate = []
        gradients = [parameter.grad for parameter in self._parameters]
        unused = {index for index, gradient in enumerate(gradients) if gradient is None}
        sparse = {i for i, grad in enumerate(gradients) if grad is not None and grad.is_sparse}
        flat = None
        if not sparse and self._are_small():
            pairs = zip(self._parameters, gradients, strict=True)
            flat = flatten([torch.zeros_like(p) if g is None else g for p, g in pairs]).numpy(
                force=True
            )
        return Usage(unused | self._shards.unused if self._shards else unused, sparse, flat)

    def _are_small(self) -> bool:
        if self._comm.size == 1 or self._modules.sharded:
            return False
        size = sum(parameter.nbytes for parameter in self._parameters) * self._comm.size
        kinds = {(p.is_cpu, p.dtype) for p in self._parameters} if size <= SMALL_BYTES else None
        return kinds in ({(True, torch.float32)}, {(True, torch.float64)})

    def reduce(self, reports: Sequence[Usage]) -> None:
        """Leave the sum over all ranks in `.grad`."""
        if len(reports) == 1 and not reports[0].sparse and not self._modules.sharded:
            return
        unused = set.intersection(*(report.unused for report in reports))
        flats = [report.gradients for report in reports if report.gradients is not None]
        if len(flats) == len(reports):
            take_gradients(self._parameters, torch.from_numpy(sum(flats[1:], flats[0])))
            for index in unused:
                self._parameters[index].grad = None
            return
        sparse = {
            index
            for index in set.union(*(report.sparse for report in reports))
            if all(index in report.sparse or index in report.unused for report in reports)
        }
        for index in sorted(sparse):
            self._reduce_sparse(self._parameters[index])
        replicated = []
        for index, parameter in enumerate(self._parameters):
            if index in unused:
                # AdamW decays a parameter whose gradient is zero but not one whose is None.
                parameter.grad = None
            elif is_sharded(parameter):
                local(parameter.grad).mul_(self._comm.size)  # FSDP averages over the ranks.
            elif index not in sparse:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                elif parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                replicated.append(parameter)
        if self._comm.size > 1:
            add_up_gradients(self._comm, [p for p in replicated if p.numel()])

    def _reduce_sparse(self, parameter: Tensor) -> None:
        # NCCL has no sparse reduction, and SparseAdam must see exactly the rows that were used.
        own = None if parameter.grad is None else parameter.grad.coalesce()
        if self._comm.size > 1:
            sent = None if own is None else own.cpu()
            first, *rest = (g for g in self._comm.exchange("sparse rows", sent) if g is not None)
            own = sum(rest, first).coalesce().to(parameter.device)
        parameter.grad = own
