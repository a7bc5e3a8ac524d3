"""A lane reads some of a pass's shards, one after another."""

import time
import zlib
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from samestep.arguments import whole_number
from samestep.data.streams.records import Freezer
from samestep.data.streams.shards import Reading, Shards
from samestep.errors import say
from samestep.rng.generators import seed_all
from samestep.rng.keys import Purpose, key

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


def length_of(measure: Measure, record: Any) -> int:
    length = measure(record)
    if type(length) is int and length > 0:
        return length
    return whole_number("lengths(record)", length)


def shard_key(shard: int, offset: int) -> int:
    return key(Purpose.STREAM, shard, offset)


class Lane:
    def __init__(self, shards: Shards, own: Sequence[int], place: Place) -> None:
        self._shards, self._own, self._place = shards, own, place
        self._reading: Reading | None = None
        self._freeze = Freezer()

    def read(self, count: int, measure: Measure | None) -> Chunk:
        """Fewer than `count` only at the lane's end. It reseeds the global generators."""
        self._shards.require_unmoved()
        nth, offset, checksum, finished, _ = self._place
        records: list[bytes] = []
        lengths, firsts = [], {}
        while len(records) < count and nth < len(self._own):
            shard, before = self._own[nth], len(records)
            # Should the stream draw after all, that is alike on any layout.
            seed_all(shard_key(shard, offset))
            if self._reading is None:
                self._reading = self._opened(shard, offset)
            for record in islice(self._reading.records, count - before):
                records.append(frozen := self._freeze(record))
                checksum = zlib.crc32(frozen, checksum)
                if measure:
                    lengths.append(length_of(measure, record))
            if not offset:
                firsts[shard] = list(map(zlib.crc32, records[before : before + 1]))
            offset += len(records) - before
            if len(records) < count:
                nth, offset, checksum, finished = nth + 1, 0, 0, finished + checksum
                self._reading = None
        state = self._reading.state() if self._reading else None
        self._place = Place(nth, offset, checksum, finished, state)
        return Chunk(records, lengths, self._place, firsts)

    def _opened(self, shard: int, offset: int) -> Reading:
        if offset and self._place.state is not None:
            return self._shards.open(shard, self._place.state)
        reading, due = self._shards.open(shard), time.monotonic() + _SECONDS_BETWEEN_LINES
        for done in range(0, offset, _SKIPPED_AT_ONCE):
            if time.monotonic() >= due or (not done and offset > _SKIPPED_AT_ONCE):
                bar = "#" * (_BAR_WIDTH * done // offset)
                say(f"reading {self._shards.name} forward [{bar:{_BAR_WIDTH}}] {done:,}/{offset:,}")
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
            for _ in islice(reading.records, min(_SKIPPED_AT_ONCE, offset - done)):
                pass
        return reading
