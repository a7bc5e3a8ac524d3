"""Sends buckets of the gradient to the other ranks while the last backward pass still runs.

The ranks agree on a schedule in one step and follow it in the next: each sends every scheduled
bucket, with zeros for what it lacks, and the exchange that ends the pass says whether the sums
count. A bucket leaves when the parameter that was its last in an earlier pass has its gradient.
That is only a guess, so it is sent again if anything is added later. What a bucket holds follows
from the shapes alone, so no bit depends on the schedule.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.distributed.communicator import Communicator
from samestep.distributed.compat import copy_each, is_unshared, unflatten
from samestep.distributed.tensors import buckets, flatten, take_gradients

# Two halves at least, so that one is under way while the other is computed.
_LEAST_BUCKETS = 2
# A small first one puts a slow link to work early.
_FIRST_BYTES = 1 << 20
_MOST_MISTAKES = 2


class Turn(NamedTuple):
    bucket: int
    trigger: int | None
    """The parameter whose gradient completes the bucket. With None it waits for the pass's end."""
    additions: int = 1
    """How often the trigger gets a gradient; reentrant checkpointing can give it several."""


class Sent(NamedTuple):
    """What a rank tells the others."""

    stale: set[int]
    """The buckets that it added to after they had left."""
    order: list[int]
    """The parameters as they got their gradients, if it watched for that."""


class Schedule:
    """What the ranks have agreed on. It outlasts a step, and is equal on all."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.forms: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self.buckets: list[list[int]] = []
        self.turns: list[Turn] = []
        self.watches = True
        """Whether the next pass is to note the order of the gradients."""
        self._mistakes = Counter[int]()
        self._flats: dict[int, Tensor] = {}

    def packed(self, bucket: int, tensors: list[Tensor]) -> Tensor:
        """A CPU's memory is used again, unless someone still holds a gradient that lies in it.

        Fresh pages cost more than the copy. An accelerator's allocator keeps them by itself.
        """
        flat = self._flats.get(bucket)
        if flat is not None and is_unshared(flat):
            copy_each(unflatten(flat, tensors), tensors)
            return flat.detach()
        flat = flatten(tensors)
        if flat.is_cpu:
            self._flats[bucket] = flat
        return flat.detach()

    def begin_anew(self, holders: Sequence[Tensor]) -> None:
        self.forms, self.turns, self._mistakes = _forms(holders), [], Counter()
        self._flats.clear()
        order, total = list(reversed(range(len(holders)))), sum(each.nbytes for each in holders)
        self.buckets = []
        if total >= 4 * _FIRST_BYTES:
            first = min(buckets([holders[index] for index in order], _FIRST_BYTES))
            self.buckets.append([order[place] for place in first])
            order = [index for index in order if index not in self.buckets[0]]
        rest = buckets([holders[index] for index in order], total // _LEAST_BUCKETS)
        self.buckets += [[order[place] for place in bucket] for bucket in rest]

    def learn(self, order: Sequence[int], needed: Collection[int], stale: Collection[int]) -> None:
        self._mistakes.update(stale)
        if not order:
            self.watches = bool(stale) or {turn.bucket for turn in self.turns} != set(needed)
            return
        latest, additions = {index: n for n, index in enumerate(order)}, Counter(order)
        early, late = [], []
        for bucket in sorted(needed):
            seen = [index for index in self.buckets[bucket] if index in latest]
            if seen and self._mistakes[bucket] < _MOST_MISTAKES:
                trigger = max(seen, key=latest.__getitem__)
                early.append((latest[trigger], Turn(bucket, trigger, additions[trigger])))
            else:
                late.append(Turn(bucket, None))
        self.turns, self.watches = [turn for _, turn in sorted(early)] + late, False


class Overlap:
    """One rank's side of one pass. A gradient is its holder's plus, if that differs, its own."""

    def __init__(
        self,
        comm: Communicator,
        schedule: Schedule,
        trained: Sequence[Tensor],
        holders: Sequence[Tensor],
    ) -> None:
        self._sums = comm.early_sums
        self._schedule = schedule
        self._trained = trained
        self._holders = holders
        self._fits = schedule.forms == _forms(holders)
        self._sent: dict[int, tuple[Any, Tensor]] = {}
        self._marks: list[tuple[int, Tensor, Tensor | None, int]] = []
        """Of a bucket that left early: each parameter, with its gradient and version then."""
        self._stale: set[int] = set()
        self._order: list[int] = []
        self._additions = Counter[int]()

    @contextmanager
    def last_backward(self) -> Iterator[None]:
        with ExitStack() as undo:

            def hook(index: int, call: Any) -> None:
                if (parameter := self._trained[index]).requires_grad:  # The loss may freeze it.
                    undo.enter_context(parameter.register_post_accumulate_grad_hook(call))

            if self._schedule.watches or not self._fits:
                for index in range(len(self._trained)):
                    hook(index, partial(self._note, index))
            # The last could leave no sooner than the pass's end.
            for place, turn in enumerate(self._schedule.turns[:-1] if self._fits else ()):
                if turn.trigger is not None:
                    hook(turn.trigger, partial(self._trigger, place))
            yield
        for number, parameter, gradient, version in self._marks:
            if parameter.grad is not gradient or _version_of(gradient) != version:
                self._stale.add(number)
        self._marks.clear()

    def report(self) -> Sent:
        self._send_until(len(self._schedule.turns))
        return Sent(self._stale, self._order)

    @torch.no_grad()
    def finish(self, dense: set[int], were_sparse: set[int], reports: Sequence[Sent]) -> None:
        """Leave the sums in the holders that `dense` names. Every rank must call."""
        schedule = self._schedule
        stale = set[int]().union(*(report.stale for report in reports))
        if not self._fits:
            schedule.begin_anew(self._holders)
            self._sent.clear()
        needed = [n for n, bucket in enumerate(schedule.buckets) if not dense.isdisjoint(bucket)]
        for number in needed:
            bucket = schedule.buckets[number]
            if number in stale or number not in self._sent or were_sparse.intersection(bucket):
                flat = schedule.packed(number, [self._held(index, dense) for index in bucket])
                group = self._sums.group(schedule.name, flat.device)
                self._sent[number] = dist.all_reduce(flat, group=group, async_op=True), flat
            for index in dense.intersection(bucket):
                self._holders[index].grad = None
        for number in needed:
            work, flat = self._sent.pop(number)
            work.wait()
            bucket = schedule.buckets[number]
            holders = [self._holders[index] for index in bucket]
            take_gradients(holders, flat, [index in dense for index in bucket])
        schedule.learn(max((report.order for report in reports), key=len), needed, stale)

    def _note(self, index: int, _: Tensor) -> None:
        self._order.append(index)

    def _trigger(self, place: int, _: Tensor) -> None:
        self._additions[place] += 1
        if self._additions[place] == self._schedule.turns[place].additions:
            for number in self._send_until(place + 1):
                sent = (self._trained[index] for index in self._schedule.buckets[number])
                self._marks += [(number, p, p.grad, _version_of(p.grad)) for p in sent]

    @torch.no_grad()
    def _send_until(self, stop: int) -> list[int]:
        schedule = self._schedule
        numbers = [turn.bucket for turn in schedule.turns[len(self._sent) : stop]]
        for number in numbers:
            flat = schedule.packed(number, list(map(self._so_far, schedule.buckets[number])))
            self._sent[number] = self._sums.start(schedule.name, flat), flat
        return numbers

    def _so_far(self, index: int) -> Tensor:
        if self._fits:
            holder, parameter = self._holders[index], self._trained[index]
            total, own = holder.grad, None if holder is parameter else parameter.grad
            if own is not None and total is not None:
                total = own.float() + total if total.is_sparse else total + own.float()
            elif own is not None:
                total = own.float()
            if total is not None and not total.is_sparse:
                return total
        shape, dtype, device = self._schedule.forms[index]
        return torch.zeros(shape, dtype=dtype, device=device)

    def _held(self, index: int, dense: set[int]) -> Tensor:
        holder = self._holders[index]
        if index not in dense or holder.grad is None:
            return holder.new_zeros(holder.shape)
        return holder.grad.to_dense()


def _version_of(gradient: Tensor | None) -> int:
    return 0 if gradient is None else gradient._version


def _forms(holders: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(each.shape, each.dtype, each.device) for each in holders]
