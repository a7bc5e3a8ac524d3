"""The steps of a mixture of datasets. Steps, epochs and passes count from 0 here.

Checkpoints resume into these orders, so they never change.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from samestep.arguments import Integers
from samestep.data.epochs import Epochs
from samestep.data.mixer import Debts, Shares, TokenMixer
from samestep.data.order import shuffled
from samestep.data.ramp import Ramp, Staged
from samestep.data.sample_mixer import SampleMixer
from samestep.data.schedule import Span
from samestep.data.turns import ordinals_of
from samestep.rng.keys import Purpose, key, keys

_READ_AHEAD = 1 << 12
_BETWEEN_MARKS = 1 << 15
_STRETCHES_KEPT = 4


class Sources:
    """The parts of a concatenated dataset. Each makes passes of its own, without end."""

    def __init__(self, sizes: Sequence[int], seed: int, *, shuffle: bool) -> None:
        self.sizes = np.array(sizes, np.int64)
        self._firsts = np.array([0, *accumulate(sizes)], np.int64)
        self._keys = keys(key(seed, Purpose.MIX), np.arange(len(sizes))) if shuffle else None

    def indices(self, sources: Integers, ordinals: Integers) -> Integers:
        """For each pair, the sample that the source gives after it has given that many."""
        sizes = self.sizes[sources]
        passes, places = np.divmod(ordinals, sizes)
        if self._keys is not None:
            places = shuffled(keys(self._keys[sources], passes), sizes, places)
        indices: Integers = self._firsts[sources] + places
        return indices

    def totals(self, values: Integers) -> Integers:
        """For each source, of a number for each sample."""
        totals: Integers = np.add.reduceat(values, self._firsts[:-1], dtype=np.int64)
        return totals

    def holding(self, indices: Integers) -> Integers:
        return np.searchsorted(self._firsts, indices, "right") - 1


class Given(NamedTuple):
    """What each source has given."""

    samples: Integers
    tokens: Integers | None
    """Only under a token budget."""


class _Mixed:
    """Every step is full. An epoch is only a label: as many steps as would hold step 1's sources.

    So a source that joins later changes no earlier step's epoch.
    """

    def __init__(self, sources: Sources, mix: Staged[Shares], ramp: Ramp, held: Integers) -> None:
        self._sources = sources
        self._ramp = ramp
        self._epochs = Epochs(ramp, int(held[np.array(mix.at(1)) > 0].sum()), drops=False)

    def steps_before(self, epoch: int) -> int:
        return self._epochs.steps_before(epoch)

    def _spans(self, step: int, start: int, indices: Integers) -> list[Span]:
        epoch = self._epochs.holding(step)
        return [Span(epoch.number, start, indices, step + 1 == epoch.first_step + epoch.steps)]


class SampleMixture(_Mixed):
    """Shares of samples: any step in constant time and memory."""

    def __init__(
        self, sources: Sources, mix: Staged[Shares], ramp: Ramp, mixer: SampleMixer
    ) -> None:
        super().__init__(sources, mix, ramp, sources.sizes)
        self._mixer = mixer
        self._first, self._ahead = 0, np.empty(0, np.int64)

    def samples_before(self, step: int) -> int:
        return self._ramp.total(step)

    def given_before(self, step: int) -> Given:
        return Given(self._mixer.counts(self._ramp.total(step)), None)

    def spans(self, step: int) -> list[Span]:
        start, stop = self._ramp.total(step), self._ramp.total(step + 1)
        if start < self._first or stop > self._first + len(self._ahead):
            self._first, self._ahead = start, self._indices(start, stop + _READ_AHEAD)
        return self._spans(step, start, self._ahead[start - self._first : stop - self._first])

    def _indices(self, start: int, stop: int) -> Integers:
        before, sources = self._mixer.counts(start), self._mixer.sources(start, stop)
        return self._sources.indices(sources, before[sources] + ordinals_of(sources))


class _Mark(NamedTuple):
    """All that is needed to go on at a step."""

    step: int
    samples: Integers
    tokens: Integers
    debts: Debts


class _Stretch(NamedTuple):
    """The steps from one mark to the next."""

    mark: _Mark
    indices: Integers
    edges: list[int]


class TokenMixture(_Mixed):
    """Shares of tokens. A step ends when the next source's next sample does not fit.

    That follows every earlier length, so the steps are gone through once, and marks are left.
    """

    def __init__(
        self, sources: Sources, mix: Staged[Shares], ramp: Ramp, lengths: Integers
    ) -> None:
        super().__init__(sources, mix, ramp, sources.totals(lengths))
        self._mix = mix
        self._lengths = lengths
        nothing = np.zeros_like(sources.sizes)
        self._marks = [_Mark(0, nothing, nothing, Debts(nothing.tolist()))]
        self._stretches: dict[int, _Stretch] = {}
        self._samples, self._tokens = array("q", [0]), array("q", [0])
        """The totals before each step."""

    def samples_before(self, step: int) -> int:
        self._reach(step)
        return self._samples[step]

    def tokens_before(self, step: int) -> int:
        self._reach(step)
        return self._tokens[step]

    def given_before(self, step: int) -> Given:
        mark, indices, edges = self._stretch(step)
        return Given(*self._added(mark, indices[: edges[step - mark.step]]))

    def spans(self, step: int) -> list[Span]:
        mark, indices, edges = self._stretch(step)
        start, stop = edges[step - mark.step : step - mark.step + 2]
        return self._spans(step, self._samples[step], indices[start:stop])

    def _added(self, mark: _Mark, indices: Integers) -> tuple[Integers, Integers]:
        sources, tokens = self._sources.holding(indices), mark.tokens.copy()
        np.add.at(tokens, sources, self._lengths[indices])
        return mark.samples + np.bincount(sources, minlength=len(tokens)), tokens

    def _reach(self, step: int) -> None:
        while self._marks[-1].step < step:
            self._filled(len(self._marks) - 1)

    def _stretch(self, step: int) -> _Stretch:
        self._reach(step + 1)
        return self._filled(bisect_right(self._marks, step, key=attrgetter("step")) - 1)

    def _filled(self, nth: int) -> _Stretch:
        stretch = self._stretches.pop(nth, None) or self._fill(nth)
        self._stretches = dict([*self._stretches.items()][1 - _STRETCHES_KEPT :]) | {nth: stretch}
        return stretch

    def _fill(self, nth: int) -> _Stretch:
        mark = self._marks[nth]
        number = mark.step + 1
        shares = self._mix.at(number)
        mixer, queues = TokenMixer(shares, mark.debts), self._queues(mark, shares)
        heads = [next(queue) for queue in queues]
        indices: list[int] = []
        edges = [0]
        while len(indices) < _BETWEEN_MARKS and self._mix.at(number) is shares:
            room = self._ramp.at(number)
            while (head := heads[source := mixer.next_source()])[1] <= room:
                indices.append(head[0])
                mixer.take(source, head[1])
                room, heads[source] = room - head[1], next(queues[source])
            edges.append(len(indices))
            number += 1
        stretch = _Stretch(mark, np.array(indices, np.int64), edges)
        if nth + 1 == len(self._marks):
            self._marks.append(_Mark(number - 1, *self._added(mark, stretch.indices), mixer.debts))
            ends, tokens = np.array(edges[1:]), self._lengths[stretch.indices].cumsum()
            self._samples.extend((self._samples[-1] + ends).tolist())
            self._tokens.extend((self._tokens[-1] + tokens[ends - 1]).tolist())
        return stretch

    def _queues(self, mark: _Mark, shares: Shares) -> list[Iterator[tuple[int, int]]]:
        """Each source's coming indices, with their lengths."""

        def coming(sources: Integers, ordinals: Integers) -> list[tuple[int, int]]:
            indices = self._sources.indices(sources, ordinals)
            return list(zip(indices.tolist(), self._lengths[indices].tolist(), strict=True))

        def queue(
            source: int, ordinal: int, ready: list[tuple[int, int]]
        ) -> Iterator[tuple[int, int]]:
            while True:
                yield from ready
                ordinal, more = ordinal + len(ready), min(2 * len(ready) + 64, _READ_AHEAD)
                ready = coming(np.full(more, source), ordinal + np.arange(more))

        # One call for all, since a call costs as much as a thousand samples.
        counts = np.array(shares) * _BETWEEN_MARKS // sum(shares) + 8
        sources, starts = np.repeat(np.arange(len(counts)), counts), counts.cumsum() - counts
        first = coming(sources, np.arange(len(sources)) + (mark.samples - starts)[sources])
        return [
            queue(source, int(mark.samples[source]), first[start : start + count])
            for source, (start, count) in enumerate(zip(starts, counts, strict=True))
        ]
