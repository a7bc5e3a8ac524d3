"""The default gradient sum: autograd adds within a rank, and one reduction adds the ranks."""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from samestep.data.step_input import MicroBatch
from samestep.distributed.communicator import Communicator
from samestep.distributed.local.transport import SMALL_BYTES
from samestep.distributed.tensors import (
    add_up_in_place,
    flatten,
    is_sharded,
    local,
    spans_replicas,
    take_gradients,
)
from samestep.engine.overlap import Overlap, Schedule, Sent
from samestep.engine.shards import ShardUsage
from samestep.modules.wrappers import Modules


class Usage(NamedTuple):
    """Which parameters, by index, have no gradient on a rank, and which a sparse one."""

    unused: set[int]
    sparse: set[int]
    gradients: NDArray[Any] | None
    """All of them, flat, when they are so small that a second collective would cost more."""
    sent: Sent | None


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
        schedule: Schedule | None,
    ) -> None:
        """The gradient of each of `trained` is found, and left, in its holder's `.grad`."""
        self._comm = comm
        self._modules = modules
        self._parameters = holders
        self._shards = ShardUsage(modules.sharded, trained, comm.size) if modules.sharded else None
        self._separate: list[Tensor | None] = []
        self._overlap = None
        # Buckets that are under way must be matched, even if the next would take another way.
        if schedule is not None and (schedule.turns or self._gains_by_overlap()):
            self._overlap = Overlap(comm, schedule, trained, holders)

    def _gains_by_overlap(self) -> bool:
        comm, modules = self._comm, self._modules
        if comm.size == 1 or modules.has_shards:
            return False
        if comm.memory is not None and all(each.is_cpu for each in self._parameters):
            return False
        return not self._are_small()

    def last_backward(self) -> AbstractContextManager[None]:
        """Wraps this rank's last backward pass."""
        return self._overlap.last_backward() if self._overlap else nullcontext()

    def collecting(self) -> AbstractContextManager[None]:
        """Wraps the backward passes."""
        return self._shards.watching() if self._shards else nullcontext()

    def take(self, micro_batch: MicroBatch) -> None:
        """Note that its gradient is in `.grad`."""
        if self._overlap and micro_batch.is_last:
            return  # The buckets are copies.
        # After the first, autograd mostly adds to the same tensors.
        gradients = [parameter.grad for parameter in self._parameters]
        if not self._separate or not all(map(operator.is_, gradients, self._separate)):
            separate_gradients(self._parameters)
            self._separate = gradients

    def take_once(self, ordinal: int) -> None:
        """`take`, for a gradient that every rank computed alike and that must count once."""
        separate_gradients(self._parameters)
        for parameter in self._parameters:
            if spans_replicas(self._comm, parameter.grad):
                local(parameter.grad).div_(self._comm.size)
            elif self._comm.rank:
                parameter.grad = None

    def report(self) -> Usage:
        """What the other ranks must know before `reduce`."""
        self._separate = []
        gradients = [parameter.grad for parameter in self._parameters]
        unused = {index for index, gradient in enumerate(gradients) if gradient is None}
        sparse = {i for i, grad in enumerate(gradients) if grad is not None and grad.is_sparse}
        flat, sent = None, self._overlap.report() if self._overlap else None
        if sent is None and not sparse and self._are_small():
            pairs = zip(self._parameters, gradients, strict=True)
            flat = flatten([torch.zeros_like(p) if g is None else g for p, g in pairs]).numpy(
                force=True
            )
        return Usage(unused | self._shards.unused if self._shards else unused, sparse, flat, sent)

    def _are_small(self) -> bool:
        if self._comm.size == 1 or self._modules.has_shards:
            return False
        size = sum(parameter.nbytes for parameter in self._parameters) * self._comm.size
        kinds = {(p.is_cpu, p.dtype) for p in self._parameters} if size <= SMALL_BYTES else None
        return kinds in ({(True, torch.float32)}, {(True, torch.float64)})

    def reduce(self, reports: Sequence[Usage]) -> None:
        """Leave the sum over all ranks in `.grad`."""
        if len(reports) == 1 and not reports[0].sparse and not self._modules.has_shards:
            return
        unused = set.intersection(*(report.unused for report in reports))
        flats = [report.gradients for report in reports if report.gradients is not None]
        if len(flats) == len(reports):
            for index in unused:
                self._parameters[index].grad = None
            wanted = [index not in unused for index in range(len(self._parameters))]
            take_gradients(self._parameters, torch.from_numpy(sum(flats[1:], flats[0])), wanted)
            return
        somewhere_sparse = set.union(*(report.sparse for report in reports))
        sparse = {
            index
            for index in somewhere_sparse
            if all(index in report.sparse or index in report.unused for report in reports)
        }
        for index in sorted(sparse):
            self._reduce_sparse(self._parameters[index])
        for index in unused:
            # AdamW decays a parameter whose gradient is zero but not one whose is None.
            self._parameters[index].grad = None
        dense = set(range(len(self._parameters))) - unused - sparse
        if self._overlap:
            sent = [report.sent for report in reports if report.sent is not None]
            self._overlap.finish(dense, somewhere_sparse - sparse, sent)
        else:
            self._reduce_dense([self._parameters[index] for index in sorted(dense)])

    def _reduce_dense(self, parameters: list[Any]) -> None:
        own = []
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            if not is_sharded(parameter):
                own.append(parameter.grad)
                continue
            if parameter.grad.placements != parameter.placements:
                # Tensor parallelism leaves partial sums for the optimizer to add up.
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            if spans_replicas(self._comm, parameter):
                local(parameter.grad).mul_(self._comm.size)
            else:
                own.append(local(parameter.grad))
        if self._comm.size > 1:
            add_up_in_place(self._comm, own)

    def _reduce_sparse(self, parameter: Tensor) -> None:
        # NCCL has no sparse reduction, and SparseAdam must see exactly the rows that were used.
        own = None if parameter.grad is None else parameter.grad.coalesce()
        if self._comm.size > 1:
            sent = None if own is None else own.cpu()
            first, *rest = (g for g in self._comm.exchange("sparse rows", sent) if g is not None)
            own = sum(rest, first).coalesce().to(parameter.device)
        parameter.grad = own
