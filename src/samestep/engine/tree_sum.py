"""The bitwise gradient sum: micro-batches are added along one fixed binary tree.

Each addition has the same two operands whichever rank makes it, and whenever. So the bits ignore
the process count, and no scale has to be guessed: tiny gradients, huge ones and NaN all behave as
floats do. BatchNorm's running statistics are likewise recorded and then applied in the cut's order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.data.step_input import MicroBatch
from samestep.distributed.communicator import Communicator
from samestep.distributed.local.shared_memory_sum import add_up, fits_shared_memory
from samestep.distributed.tensors import buckets, carrier, flatten, unflatten_into
from samestep.engine.plain_sum import separate_gradients
from samestep.engine.running_statistics import Observation, RunningStatistics
from samestep.errors import InputError
from samestep.modules.wrappers import Modules

T = TypeVar("T")
Node = tuple[int, int]
"""A subtree: its height, and its place among those of that height."""
Gradients = list[Tensor | None]


class Tree(Generic[T]):
    """Holds partial sums, adding two as soon as they are siblings."""

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self._add = add
        self.nodes: dict[Node, T] = {}

    def insert(self, node: Node, value: T) -> None:
        height, place = node
        while (height, place ^ 1) in self.nodes:
            value = self._add(self.nodes.pop((height, place ^ 1)), value)
            height, place = height + 1, place // 2
        self.nodes[height, place] = value

    def total(self) -> T:
        """The sum, once every leaf is in. The nodes left then depend only on the leaves' number."""
        first, *rest = (self.nodes.pop(node) for node in sorted(self.nodes))
        for value in rest:
            first = self._add(first, value)
        return first


class Holdings(NamedTuple):
    nodes: list[Node]
    unused: set[int]
    observations: list[Observation]


class TreeSum:
    """Has the methods of `PlainSum`."""

    def __init__(self, comm: Communicator, modules: Modules, parameters: Sequence[Tensor]) -> None:
        self._comm = comm
        self._parameters = parameters
        self._tree = Tree(_add_gradients)
        self._unused = set(range(len(parameters)))
        self._statistics = RunningStatistics(modules)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with self._statistics.recording():
            yield

    def last_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def take(self, micro_batch: MicroBatch) -> None:
        self._take(micro_batch.ordinal)

    def _take(self, ordinal: int) -> None:
        separate_gradients(self._parameters)
        gradients = [parameter.grad for parameter in self._parameters]
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                if gradient.is_sparse:
                    raise InputError(
                        "`bitwise=True` cannot add sparse gradients in a fixed order. "
                        "Make the embedding with `sparse=False`."
                    )
                self._unused.discard(index)
                self._parameters[index].grad = None
        self._tree.insert((0, ordinal), gradients)
        self._statistics.close_piece(ordinal)

    def take_once(self, ordinal: int) -> None:
        self._take(ordinal)
        if self._comm.rank:
            self._tree.nodes.clear()
            self._statistics.observations.clear()

    def report(self) -> Holdings:
        return Holdings(list(self._tree.nodes), self._unused, self._statistics.observations)

    def reduce(self, reports: Sequence[Holdings]) -> None:
        self._statistics.apply([seen for report in reports for seen in report.observations])
        if self._comm.size == 1:
            for parameter, gradient in zip(self._parameters, self._tree.total(), strict=True):
                parameter.grad = gradient
            return
        unused = set.intersection(*(report.unused for report in reports))
        used = [index for index in range(len(self._parameters)) if index not in unused]
        held, under_way = [len(report.nodes) for report in reports], []
        for bucket in buckets([self._parameters[index] for index in used]):
            indices = [used[place] for place in bucket]
            if fits_shared_memory(self._comm, self._parameters[indices[0]]):
                self._reduce_in_shared_memory(indices, reports)
            elif sum(held) <= 2 and max(held) == 1:
                under_way.append(self._start_last_addition(indices))
            else:
                self._reduce_bucket(indices, reports)
        for work, flat, totals in under_way:
            work.wait()
            unflatten_into(totals, flat)

    def _start_last_addition(self, indices: list[int]) -> tuple[Any, Tensor, list[Tensor]]:
        """Two numbers have one sum in any order, so a plain reduction gives the tree's bits."""
        own: Gradients = next(iter(self._tree.nodes.values()), [None] * len(self._parameters))
        totals = []
        for index in indices:
            total = _take(own, index, self._parameters[index])
            # A kernel's bits may follow the alignment, which must be the same on every rank.
            totals.append(total.clone() if total.storage_offset() else total)
            self._parameters[index].grad = totals[-1]
        flat = flatten(totals)
        return dist.all_reduce(flat, group=carrier(self._comm, flat), async_op=True), flat, totals

    def _reduce_in_shared_memory(self, indices: list[int], reports: Sequence[Holdings]) -> None:
        nodes = [node for report in reports for node in report.nodes]

        def finish_tree(rows: list[Tensor]) -> Tensor:
            tree: Tree[Tensor] = Tree(Tensor.add_)
            for node, row in zip(nodes, rows, strict=True):
                tree.insert(node, row)
            return tree.total()

        parameters = [self._parameters[index] for index in indices]
        own = [
            [_take(gradients, index, self._parameters[index]) for index in indices]
            for gradients in self._tree.nodes.values()
        ]
        totals = own[0] if own else [torch.empty_like(parameter) for parameter in parameters]
        add_up(self._comm, own, [len(report.nodes) for report in reports], finish_tree, totals)
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total

    @torch.no_grad()
    def _reduce_bucket(self, indices: list[int], reports: Sequence[Holdings]) -> None:
        """Each rank finishes the tree for one slice of the bucket, and then shares that slice."""
        parameters = [self._parameters[index] for index in indices]
        size, like = self._comm.size, parameters[0]
        elements = sum(parameter.numel() for parameter in parameters)
        width = -(-elements // size)
        padding, own = like.new_zeros(width * size - elements), list(self._tree.nodes.values())
        tree: Tree[Tensor] = Tree(Tensor.add_)
        for turn in range(max(len(report.nodes) for report in reports)):
            # Every rank that still has a partial sum sends each rank its slice of it.
            sending = [int(turn < len(report.nodes)) for report in reports]
            outgoing = like.new_empty(0, width)
            if turn < len(own):
                held = (_take(own[turn], index, self._parameters[index]) for index in indices)
                outgoing = flatten([*held, padding]).view(size, width)
            incoming = like.new_empty(sum(sending), width)
            sent = [sending[self._comm.rank]] * size
            dist.all_to_all_single(incoming, outgoing, sending, sent, carrier(self._comm, like))
            nodes = [report.nodes[turn] for report in reports if turn < len(report.nodes)]
            for node, row in zip(nodes, incoming, strict=True):
                tree.insert(node, row)
        del outgoing
        whole = like.new_empty(size, width)
        dist.all_gather(list(whole), tree.total(), group=carrier(self._comm, like))
        # Not views: a kernel's bits may follow the alignment, which one process would not share.
        totals = [torch.empty_like(parameter) for parameter in parameters]
        unflatten_into(totals, whole.view(-1)[:elements])
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total


def _take(gradients: Gradients, index: int, parameter: Tensor) -> Tensor:
    gradient, gradients[index] = gradients[index], None
    # Adding -0.0 changes no bit, where adding 0.0 would turn a -0.0 into 0.0.
    return torch.zeros_like(parameter).neg_() if gradient is None else gradient


def _add_gradients(left: Gradients, right: Gradients) -> Gradients:
    both: list[Any] = [
        pair for pair in zip(left, right, strict=True) if not (pair[0] is None or pair[1] is None)
    ]
    if both:
        torch._foreach_add_(*map(list, zip(*both, strict=True)))
    return [b if a is None else a for a, b in zip(left, right, strict=True)]
