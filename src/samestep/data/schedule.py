"""Finds which stretch of which epochs a step covers. Steps and epochs count from 0 here."""

from bisect import bisect_right
from functools import partial
from typing import NamedTuple

import numpy as np

from samestep.arguments import Integers
from samestep.data.budget import fair_drop, fill, fill_evenly
from samestep.data.order import Order

# Computing an order has a fixed cost that would dominate small steps, so it is done ahead.
_READ_AHEAD = 1 << 12
_WHOLE_EPOCH_UP_TO = 1 << 16


class Span(NamedTuple):
    """Consecutive samples of one epoch."""

    epoch: int
    start: int
    indices: Integers
    ends_epoch: bool


class SampleSchedule:
    """Steps of `batch_size` samples: arithmetic alone, in constant time and memory."""

    def __init__(self, order: Order, batch_size: int, tail: str, epochs: int | None) -> None:
        self._order = order
        self._batch_size = batch_size
        self._carries = tail == "carry"
        self._epochs = epochs
        self._kept = order.size - (order.size % batch_size if tail == "drop" else 0)
        self._steps_per_epoch = -(-self._kept // batch_size)
        self._ahead = Span(-1, 0, np.empty(0, np.int64), False)

    def steps_before(self, epoch: int) -> int:
        """How many steps start in the epochs before this one."""
        if self._carries:
            return -(-epoch * self._kept // self._batch_size)
        return epoch * self._steps_per_epoch

    def spans(self, step: int) -> list[Span]:
        if not self._carries:
            epoch, nth = divmod(step, self._steps_per_epoch)
            return [self._span(epoch, nth * self._batch_size, self._batch_size)]
        epoch, start = divmod(step * self._batch_size, self._kept)
        spans, wanted = [], self._batch_size
        while wanted and epoch != self._epochs:
            spans.append(self._span(epoch, start, wanted))
            epoch, start, wanted = epoch + 1, 0, wanted - len(spans[-1].indices)
        return spans

    def _span(self, epoch: int, start: int, most: int) -> Span:
        stop = min(start + most, self._kept)
        ahead = self._ahead
        if ahead.epoch != epoch or start < ahead.start or stop > ahead.start + len(ahead.indices):
            first, last = start, min(stop + _READ_AHEAD, self._kept)
            if self._kept <= _WHOLE_EPOCH_UP_TO:
                first, last = 0, self._kept
            ahead = self._ahead = Span(epoch, first, self._indices(epoch, first, last), False)
        indices = ahead.indices[start - ahead.start : stop - ahead.start]
        return Span(epoch, start, indices, stop == self._kept)

    def _indices(self, epoch: int, start: int, stop: int) -> Integers:
        indices = self._order.indices(epoch, start, stop)
        dropped = self._order.size - self._kept
        if self._order.is_random or not dropped:
            return indices  # The end of a random order is a fair choice already.
        gaps = np.sort(self._order.sitting_out(epoch, dropped)) - np.arange(dropped)
        return indices + np.searchsorted(gaps, indices, "right")


class TokenSchedule:
    """Steps of at most `budget` tokens. Stores two numbers an epoch and repacks it on demand."""

    def __init__(
        self, order: Order, lengths: Integers, budget: int, tail: str, epochs: int | None
    ) -> None:
        self._order = order
        self._lengths = lengths
        self._budget = budget
        self._tail = tail
        self._epochs = epochs
        self._first_steps = [0]
        self._carried_tokens = [0]
        self._packed: dict[int, tuple[Integers, list[int]]] = {}

    def steps_before(self, epoch: int) -> int:
        """How many steps start in the epochs before this one."""
        while len(self._first_steps) <= epoch:
            self._pack(len(self._first_steps) - 1)
        return self._first_steps[epoch]

    def spans(self, step: int) -> list[Span]:
        while self._first_steps[-1] <= step:
            self._pack(len(self._first_steps) - 1)
        epoch = bisect_right(self._first_steps, step) - 1
        indices, edges = self._pack(epoch)
        nth = step - self._first_steps[epoch]
        start, stop = edges[nth], edges[nth + 1]
        spans = [Span(epoch, start, indices[start:stop], stop == len(indices))]
        while self._tail == "carry" and spans[-1].ends_epoch and epoch + 1 != self._epochs:
            epoch += 1
            indices, edges = self._pack(epoch)
            if edges[0] == 0:
                break
            spans.append(Span(epoch, 0, indices[: edges[0]], edges[0] == len(indices)))
        return spans

    def _pack(self, epoch: int) -> tuple[Integers, list[int]]:
        """An epoch's indices, and the edges of the steps that start in it."""
        if epoch in self._packed:
            return self._packed[epoch]
        indices = self._order.indices(epoch, 0, self._order.size)
        lengths = self._lengths[indices]
        carried = self._carried_tokens[epoch]
        if self._tail == "drop":
            dropped = fair_drop(lengths, self._budget, partial(self._order.sitting_out, epoch))
            indices = np.delete(indices, dropped)
            edges = fill_evenly(self._lengths[indices], self._budget)
        elif carried:
            # The open step enters as one made-up sample, and is then taken off again.
            edges = [edge - 1 for edge in fill(np.append(carried, lengths), self._budget)[1:]]
        else:
            edges = fill(lengths, self._budget)
        if epoch + 1 == len(self._first_steps):
            self._first_steps.append(self._first_steps[-1] + len(edges) - 1)
            still_open = lengths[edges[-2] :].sum() if len(edges) > 1 else carried + lengths.sum()
            self._carried_tokens.append(int(still_open) if self._tail == "carry" else 0)
        # Two epochs are kept because a carried step, or a loader reading ahead, straddles them.
        self._packed = dict([*self._packed.items()][-1:]) | {epoch: (indices, edges)}
        return indices, edges
