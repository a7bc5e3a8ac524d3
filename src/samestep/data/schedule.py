"""Finds which stretch of which epochs a step covers. Steps and epochs count from 0 here."""

from bisect import bisect_right
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samestep.arguments import Integers
from samestep.data.budget import fair_drop, fill, fill_evenly
from samestep.data.epochs import Epochs
from samestep.data.order import Order
from samestep.data.ramp import Ramp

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

    def __init__(self, order: Order, ramp: Ramp, tail: str, epochs: int | None) -> None:
        self._order = order
        self._ramp = ramp
        self._carries = tail == "carry"
        self._epochs = epochs
        self._whole_steps = Epochs(ramp, order.size, drops=tail == "drop")
        self._ahead = Span(-1, 0, np.empty(0, np.int64), False)

    def steps_before(self, epoch: int) -> int:
        """How many steps start in the epochs before this one."""
        if self._carries:
            return self._ramp.reaching(epoch * self._order.size)
        return self._whole_steps.steps_before(epoch)

    def samples_before(self, step: int) -> int:
        total = self._ramp.total(step)
        if self._carries:
            return total if self._epochs is None else min(total, self._epochs * self._order.size)
        epoch = self._whole_steps.holding(step)
        return epoch.kept_before + total - self._ramp.total(epoch.first_step)

    def spans(self, step: int) -> list[Span]:
        total, wanted, size = self._ramp.total(step), self._ramp.at(step + 1), self._order.size
        if not self._carries:
            epoch, first, _, kept, _ = self._whole_steps.holding(step)
            return [self._span(epoch, total - self._ramp.total(first), wanted, kept)]
        epoch, start = divmod(total, size)
        spans = []
        while wanted and epoch != self._epochs:
            spans.append(self._span(epoch, start, wanted, size))
            epoch, start, wanted = epoch + 1, 0, wanted - len(spans[-1].indices)
        return spans

    def dropping(self, step: int) -> Any:
        """What the sizes of later steps have decided about this epoch's steps up to this one."""
        _, first, steps, kept, _ = self._whole_steps.holding(step)
        return step + 1 == first + steps, None if self._order.is_random else kept

    def _span(self, epoch: int, start: int, most: int, kept: int) -> Span:
        stop = min(start + most, kept)
        ahead = self._ahead
        if ahead.epoch != epoch or start < ahead.start or stop > ahead.start + len(ahead.indices):
            first, last = start, min(stop + _READ_AHEAD, kept)
            if kept <= _WHOLE_EPOCH_UP_TO:
                first, last = 0, kept
            ahead = self._ahead = Span(epoch, first, self._indices(epoch, first, last, kept), False)
        indices = ahead.indices[start - ahead.start : stop - ahead.start]
        return Span(epoch, start, indices, stop == kept)

    def _indices(self, epoch: int, start: int, stop: int, kept: int) -> Integers:
        indices = self._order.indices(epoch, start, stop)
        dropped = self._order.size - kept
        if self._order.is_random or not dropped:
            return indices  # The end of a random order is a fair choice already.
        gaps = np.sort(self._order.sitting_out(epoch, dropped)) - np.arange(dropped)
        return indices + np.searchsorted(gaps, indices, "right")


class TokenSchedule:
    """Steps within a budget of tokens. Stores two numbers an epoch and refills it on demand."""

    def __init__(
        self, order: Order, lengths: Integers, ramp: Ramp, tail: str, epochs: int | None
    ) -> None:
        self._order = order
        self._lengths = lengths
        self._ramp = ramp
        self._tail = tail
        self._epochs = epochs
        self._first_steps = [0]
        self._carried_tokens = [0]
        self._filled: dict[int, tuple[Integers, list[int]]] = {}

    def steps_before(self, epoch: int) -> int:
        """How many steps start in the epochs before this one."""
        while len(self._first_steps) <= epoch:
            self._fill(len(self._first_steps) - 1)
        return self._first_steps[epoch]

    def spans(self, step: int) -> list[Span]:
        while self._first_steps[-1] <= step:
            self._fill(len(self._first_steps) - 1)
        epoch = bisect_right(self._first_steps, step) - 1
        indices, edges = self._fill(epoch)
        nth = step - self._first_steps[epoch]
        start, stop = edges[nth], edges[nth + 1]
        spans = [Span(epoch, start, indices[start:stop], stop == len(indices))]
        while self._tail == "carry" and spans[-1].ends_epoch and epoch + 1 != self._epochs:
            epoch += 1
            indices, edges = self._fill(epoch)
            if edges[0] == 0:
                break
            spans.append(Span(epoch, 0, indices[: edges[0]], edges[0] == len(indices)))
        return spans

    def dropping(self, step: int) -> Any:
        """What the budgets of later steps have decided about this epoch's steps up to this one."""
        [span] = self.spans(step)
        indices, edges = self._fill(span.epoch)
        edges = edges[: step + 2 - self._first_steps[span.epoch]]
        return span.ends_epoch, edges, indices[: edges[-1]].tobytes()

    def _fill(self, epoch: int) -> tuple[Integers, list[int]]:
        """An epoch's indices, and the edges of the steps that start in it."""
        if epoch in self._filled:
            return self._filled[epoch]
        indices = self._order.indices(epoch, 0, self._order.size)
        lengths = self._lengths[indices]
        carried = self._carried_tokens[epoch]
        first = self._first_steps[epoch] + (not carried)

        def budget(nth: int) -> int:
            return self._ramp.at(first + nth)

        if self._tail == "drop":
            dropped = fair_drop(lengths, budget, partial(self._order.sitting_out, epoch))
            indices = np.delete(indices, dropped)
            edges = fill_evenly(self._lengths[indices], budget)
        elif carried:
            # The open step enters as one made-up sample, and is then taken off again.
            edges = [edge - 1 for edge in fill(np.append(carried, lengths), budget)[1:]]
        else:
            edges = fill(lengths, budget)
        if epoch + 1 == len(self._first_steps):
            self._first_steps.append(self._first_steps[-1] + len(edges) - 1)
            still_open = lengths[edges[-2] :].sum() if len(edges) > 1 else carried + lengths.sum()
            self._carried_tokens.append(int(still_open) if self._tail == "carry" else 0)
        # Two epochs are kept because a carried step, or a loader reading ahead, straddles them.
        self._filled = dict([*self._filled.items()][-1:]) | {epoch: (indices, edges)}
        return indices, edges
