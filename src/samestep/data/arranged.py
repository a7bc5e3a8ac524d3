"""Steps whose samples must go together: no value twice, labels in pairs, or one source each.

Checkpoints resume into these orders, so they never change. Steps and epochs count from 0 here.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.arguments import Integers
from samestep.data.order import Order, permutation
from samestep.data.schedule import Span
from samestep.errors import InputError
from samestep.rng.keys import Purpose, key, keys

_ROWS_AT_ONCE = 1 << 16
_TWO_PAIRS = 4


class Dealer:
    """Deals one source's samples into an epoch's steps. This one takes them as they come."""

    rule = "any samples"

    def __init__(self, size: int) -> None:
        self.size = size
        self.data: NDArray[Any] | None = None
        """What it knows of the samples, in a form that other data would not have."""

    def steps(self, batch_size: int, *, drops: bool) -> int:
        """The same in every epoch, so that a plan's length needs no dealing."""
        return self.size // batch_size if drops else -(-self.size // batch_size)

    def deal(self, order: Integers, batch_size: int, steps: int, base: int) -> list[Integers]:
        """`order` is the epoch's, of all samples, and `base` keys any further choice."""
        return [order[n * batch_size : (n + 1) * batch_size] for n in range(steps)]


class Distinct(Dealer):
    """Each sample joins the first step that has room and holds none of its values.

    One that fits in no step sits the epoch out. `values` has a row of numbers for each sample.
    """

    rule = "no duplicates"

    def __init__(self, values: NDArray[Any]) -> None:
        super().__init__(len(values))
        self.data = self._repeated = _numbered(values, least=2)

    def deal(self, order: Integers, batch_size: int, steps: int, base: int) -> list[Integers]:
        members: list[list[int]] = [[] for _ in range(steps)]
        held: dict[int, set[int]] = {}
        # No step before these can take the value, so a common one costs no more than a rare one.
        earliest = [0] * (int(self._repeated.max()) + 1)
        first_open = 0

        def is_closed(step: int, values: Sequence[int]) -> bool:
            is_full = len(members[step]) == batch_size
            return is_full or (step in held and not held[step].isdisjoint(values))

        for start in range(0, len(order), _ROWS_AT_ONCE):
            indices = order[start : start + _ROWS_AT_ONCE]
            for index, row in zip(indices.tolist(), self._repeated[indices].tolist(), strict=True):
                step, values = first_open, [value for value in row if value >= 0]
                for value in values:
                    own = max(earliest[value], first_open)
                    while own < steps and is_closed(own, (value,)):
                        own += 1
                    earliest[value], step = own, max(step, own)
                while step < steps and is_closed(step, values):
                    step += 1
                if step == steps:
                    continue
                members[step].append(index)
                if len(members[step]) == batch_size:
                    held.pop(step, None)
                    while first_open < steps and len(members[first_open]) == batch_size:
                        first_open += 1
                elif values:
                    held.setdefault(step, set()).update(values)
        return [np.array(step, np.int64) for step in members if step]


class Paired(Dealer):
    """The labels take turns, two samples each, for as long as two labels have any left."""

    rule = "labels in pairs"

    def __init__(self, labels: NDArray[Any]) -> None:
        super().__init__(len(labels))
        self.data = self._labels = _numbered(labels, least=1)
        self._counts = np.bincount(self._labels)
        pairs = self._counts // 2
        if np.count_nonzero(pairs) < 2:
            raise InputError(
                "Grouping by label needs two labels with two samples each, but "
                f"{np.count_nonzero(pairs)} label(s) have that many. Check the label column."
            )
        self._turns = np.minimum(pairs, np.sort(pairs)[-2])

    def steps(self, batch_size: int, *, drops: bool) -> int:
        if batch_size < _TWO_PAIRS or batch_size % 2:
            raise InputError(
                f"`batch_size={batch_size}` cannot hold whole pairs of two labels. Pass an even "
                f"number, {_TWO_PAIRS} or more."
            )
        full, left = divmod(2 * int(self._turns.sum()), batch_size)
        return full + (left >= _TWO_PAIRS and not drops)

    def deal(self, order: Integers, batch_size: int, steps: int, base: int) -> list[Integers]:
        by_label = order[np.argsort(self._labels[order], kind="stable")]
        labels = np.repeat(np.arange(len(self._turns)), self._turns)
        rounds = np.arange(len(labels)) - (np.cumsum(self._turns) - self._turns)[labels]
        firsts = (np.cumsum(self._counts) - self._counts)[labels] + 2 * rounds
        turns = np.lexsort((keys(base, np.arange(len(labels))), rounds))
        for n in np.flatnonzero(np.diff(rounds[turns])) + 1:
            # Or a step of four could hold one label, and so no negative.
            if labels[turns[n]] == labels[turns[n - 1]]:
                turns[[n, n + 1]] = turns[[n + 1, n]]
        stream = by_label[(firsts[turns, None] + np.arange(2)).ravel()]
        return super().deal(stream, batch_size, steps, base)


def _numbered(values: NDArray[Any], least: int) -> Integers:
    """Equal values get one number, in order of appearance; those rarer than `least` get -1."""
    _, firsts, inverse, counts = np.unique(
        values.ravel(), return_index=True, return_inverse=True, return_counts=True
    )
    numbers = np.full(len(firsts), -1, np.int64)
    kept = np.flatnonzero(counts >= least)
    numbers[kept[np.argsort(firsts[kept])]] = np.arange(len(kept))
    return numbers[inverse].reshape(values.shape)


class Arrangement(NamedTuple):
    """A dealer for each source of a concatenated dataset. A step holds samples of one."""

    dealers: Sequence[Dealer]
    in_turns: bool = False
    """Whether the sources alternate until one runs out. Otherwise all their steps are shuffled."""

    @property
    def starts(self) -> list[int]:
        """Each source's first index, and the size of all."""
        return [0, *accumulate(dealer.size for dealer in self.dealers)]


class ArrangedSchedule:
    """It deals an epoch when a step of it is first asked for."""

    def __init__(
        self, arrangement: Arrangement, batch_size: int, seed: int, *, shuffle: bool, drops: bool
    ) -> None:
        self._arrangement = arrangement
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._steps = [dealer.steps(batch_size, drops=drops) for dealer in arrangement.dealers]
        if not all(self._steps):
            size = arrangement.dealers[self._steps.index(0)].size
            raise InputError(
                f'A dataset of {size:,} samples fills no step of {batch_size}, so `tail="drop"` '
                'would drop all of it. Lower `batch_size`, or use `tail="flush"`.'
            )
        if arrangement.in_turns:
            self._steps = [min(self._steps)] * len(self._steps)
        self._dealt: dict[int, list[Span]] = {}

    def steps_before(self, epoch: int) -> int:
        return epoch * sum(self._steps)

    def spans(self, step: int) -> list[Span]:
        epoch, nth = divmod(step, sum(self._steps))
        if epoch not in self._dealt:
            # Two are kept, because a loader that reads ahead straddles them.
            self._dealt = dict([*self._dealt.items()][-1:]) | {epoch: self._deal(epoch)}
        return [self._dealt[epoch][nth]]

    def _deal(self, epoch: int) -> list[Span]:
        dealers, seed, sources = self._arrangement.dealers, self._seed, []
        for nth, (dealer, first) in enumerate(zip(dealers, self._arrangement.starts, strict=False)):
            own = key(seed, Purpose.ARRANGE, nth) if nth else seed
            order = Order(dealer.size, own, self._shuffle, None).indices(epoch, 0, dealer.size)
            base = key(seed, Purpose.ARRANGE, nth, epoch)
            dealt = dealer.deal(order, self._batch_size, self._steps[nth], base)
            sources.append([first + step for step in dealt])
        if self._arrangement.in_turns:
            steps = list(chain.from_iterable(zip(*sources, strict=True)))
        else:
            # Each source keeps its own order, in which the full steps come first.
            owners = np.repeat(np.arange(len(dealers)), self._steps)
            base = key(seed, Purpose.ARRANGE, len(dealers), epoch)
            left = list(map(iter, sources))
            steps = [next(left[n]) for n in owners[permutation(base, len(owners), 0, len(owners))]]
        edges = [0, *accumulate(map(len, steps))]
        return [
            Span(epoch, start, step, stop == edges[-1])
            for step, (start, stop) in zip(steps, pairwise(edges), strict=True)
        ]
