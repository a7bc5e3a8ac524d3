"""A lane reads some of a pass's shards, one after another."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from samestep.arguments import whole_number
from samestep.data.streams.inside import Fingerprints
from samestep.data.streams.reading import Reading
from samestep.data.streams.records import Freezer, checksum_of
from samestep.data.streams.shards import Shards
from samestep.errors import say
from samestep.rng.generators import RandomState, host_state, seed_all
from samestep.rng.keys import key

Measure = Callable[[Any], Any]

_SKIPPED_AT_ONCE = 1024
_SECONDS_BETWEEN_LINES = 5.0
_BAR_WIDTH = 20


class Place(NamedTuple):
    nth: int = 0
    """Which of the lane's shards."""
    offset: int = 0
    checksum: int = 0
    """Of that shard's records so far."""
    finished: int = 0
    """The sum of the checksums of the shards before it."""
    state: str | None = None


class Chunk(NamedTuple):
    records: list[bytes]
    lengths: list[int]
    end: Place
    firsts: dict[int, list[int]]
    """For each shard that it began, the checksum of the first record, if there is one."""
    fingerprints: Fingerprints
    """Of what the open reading holds at the end."""


def length_of(measure: Measure, record: Any) -> int:
    length = measure(record)
    if type(length) is int and length > 0:
        return length
    return whole_number("lengths(record)", length)


class Progress:
    """Of a resume that cannot seek."""

    def __init__(self, name: str, total: int) -> None:
        self._name, self._total = name, total
        self._due = time.monotonic() + _SECONDS_BETWEEN_LINES * (total <= _SKIPPED_AT_ONCE)

    def show(self, done: int) -> None:
        if time.monotonic() >= self._due and done < self._total:
            bar = "#" * (_BAR_WIDTH * done // self._total)
            say(f"reading {self._name} forward [{bar:{_BAR_WIDTH}}] {done:,}/{self._total:,}")
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES


def _generator_marks() -> Any:
    return host_state(), torch.default_generator.get_state().numpy().tobytes()


class Lane:
    """Each shard has the global generators to itself, keyed by `base` and the shard."""

    def __init__(self, shards: Shards, own: Sequence[int], place: Place, base: int) -> None:
        self._place = place
        self._shards, self._own, self._base = shards, own, base
        self._reading: Reading | None = None
        self._generators: RandomState
        self._undrawn: Any = None
        """Where the generators stood once the shard was open."""
        self._freeze = Freezer()

    def read(self, count: int, measure: Measure | None) -> Chunk:
        """Fewer than `count` only at the lane's end. It moves the global generators."""
        self._shards.require_unmoved()
        if self._reading and self._reading.was_moved(self._shards.name):
            self.close()
            self._place = self._place._replace(state=None)
        nth, offset, checksum, finished, _ = self._place
        records: list[bytes] = []
        lengths, firsts = [], {}
        while len(records) < count and nth < len(self._own):
            shard, before = self._own[nth], len(records)
            if self._reading is None:
                self._reading = self._opened(shard, offset)
            else:
                self._generators.restore()
            with self._reading.records() as found:
                for record in islice(found, count - before):
                    records.append(frozen := self._freeze(record))
                    checksum = checksum_of(frozen, checksum)
                    if measure:
                        lengths.append(length_of(measure, record))
            if not offset:
                firsts[shard] = list(map(checksum_of, records[before : before + 1]))
            offset += len(records) - before
            if len(records) < count:
                nth, offset, checksum, finished = nth + 1, 0, 0, finished + checksum
                self.close()
        self._place = Place(nth, offset, checksum, finished, self._state())
        fingerprints = self._reading.fingerprints if self._reading else {}
        return Chunk(records, lengths, self._place, firsts, fingerprints)

    def why_endless(self) -> str | None:
        return self._reading.why_endless() if self._reading else None

    def close(self) -> None:
        """A later `read` opens the shard again."""
        reading, self._reading = self._reading, None
        if reading:
            reading.close()

    def _state(self) -> str | None:
        if self._reading is None:
            return None
        if _generator_marks() == self._undrawn:
            return self._reading.state()
        self._generators = RandomState()
        return None  # Only reading forward brings the generators here again.

    def _opened(self, shard: int, offset: int) -> Reading:
        state = self._place.state if offset else None
        seed_all(key(self._base, shard))
        reading = self._shards.open(shard, state)
        self._generators, self._undrawn = RandomState(), _generator_marks()
        if state is None and offset:
            progress = Progress(self._shards.name, offset)
            with reading.records() as found:
                for done in range(0, offset, _SKIPPED_AT_ONCE):
                    progress.show(done)
                    deque(islice(found, min(_SKIPPED_AT_ONCE, offset - done)), 0)
        return reading
