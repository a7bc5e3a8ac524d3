"""One pass over a stream, for an evaluation."""

import zlib
from collections.abc import Generator
from itertools import count

import numpy as np

from samestep.arguments import Integers
from samestep.data.streams.held import Held
from samestep.data.streams.lane import Lane, Measure, Place
from samestep.data.streams.shards import Ranks, Shards, empty, ranks_differ
from samestep.data.streams.stream import Stream

_STRETCH = 1024


class EvaluatedStream:
    """Every rank reads all of it, in its own order, a stretch at a time."""

    def __init__(self, stream: Stream, measure: Measure | None, ranks: Ranks) -> None:
        self.held = Held([stream.decode])
        self._measure, self._ranks = measure, ranks
        self._shards = Shards(stream, "the evaluation's stream", splits=False)
        self._shards.probe(ranks)
        self._lane = Lane(self._shards, [0], Place())
        self._lengths: list[int] = []
        self._checksum = 0
        self._read(0, _STRETCH)
        if not self.held.records:
            raise empty(self._shards.name)

    @property
    def lengths(self) -> Integers | None:
        """Of the records that are held."""
        return np.array(self._lengths, np.int64) if self._measure else None

    def hold_all(self) -> None:
        while self._read(len(self.held), _STRETCH):
            pass

    def stretches(self) -> Generator[tuple[int, int], None, None]:
        """The edges of each, while it is held."""
        for start in count(0, _STRETCH):
            yield start, start + len(self.held)
            self.held.records, self._lengths = {}, []
            if not self._read(start + _STRETCH, _STRETCH):
                return

    def require_same(self) -> None:
        """Every rank must call."""
        if len(set(self._ranks.exchange(self._shards.name, self._checksum))) > 1:
            raise ranks_differ(self._shards.name, "after its start")

    def close(self) -> None:
        self._shards.rewind()

    def _read(self, start: int, most: int) -> int:
        chunk = self._lane.read(most, self._measure)
        self.held.records.update(enumerate(((0, record) for record in chunk.records), start))
        self.held.size = len(self.held.records)
        self._lengths += chunk.lengths
        self._checksum = zlib.crc32(repr((chunk.end[:4], chunk.lengths)).encode(), self._checksum)
        return len(chunk.records)
