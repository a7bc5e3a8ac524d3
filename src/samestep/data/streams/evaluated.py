"""One pass over a stream, or over each source of a mixture, for an evaluation."""

import sys
import time
import zlib
from collections.abc import Generator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset

from samestep.arguments import Integers
from samestep.data.source import dataset_size
from samestep.data.streams.held import Held
from samestep.data.streams.lane import Lane, Measure, Place
from samestep.data.streams.shards import Ranks, Shards, empty, ranks_differ
from samestep.data.streams.spilled import Spilled
from samestep.data.streams.stream import Stream, as_stream, is_stream, sources_in
from samestep.errors import InputError, say
from samestep.rng.keys import Purpose, key

_STRETCH = 1024
_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 10.0, 60.0
_NAME = "the evaluation's stream"


class EvaluatedStream:
    """Every rank reads all of it, in its own order, a stretch at a time."""

    def __init__(
        self, dataset: Any, measure: Measure | None, ranks: Ranks, most: int | None = None
    ) -> None:
        """With `most`, it ends after so many records."""
        is_plain = isinstance(dataset, list | tuple) or type(dataset) is ChainDataset
        self._sources = (is_plain and sources_in(dataset)) or [dataset]
        self.held = Held([_as_stream(each).decode for each in self._sources])
        self._measure, self._ranks, self._most = measure, ranks, most or sys.maxsize
        self._nth = self._checksum = 0
        self._open: tuple[Shards, Lane] | None = None
        self._lengths: list[int] = []
        self._first, self._firsts = b"", 0
        """The first record, and how often it has come."""
        self._due = time.monotonic() + _SECONDS_TO_FIRST_LINE
        for nth in range(len(self._sources)):
            shards = self._shards(nth)
            if not shards.probe(ranks):
                raise empty(shards.name)
            shards.rewind()
        try:
            self._read(0)
        except BaseException:
            self.close()
            raise

    @property
    def lengths(self) -> Integers | None:
        """Of the records that are held."""
        return np.array(self._lengths, np.int64) if self._measure else None

    def hold_all(self) -> None:
        """In a file, if there is more than one stretch. Every rank must call."""
        if len(self.held) == _STRETCH:
            spilled, lengths = Spilled(), []
            for _ in self.stretches():
                spilled.extend(self.held.records.values())
                lengths += self._lengths
            self.held.records, self.held.size = spilled, len(spilled)  # type: ignore[assignment]
            self._lengths = lengths
        self.require_same()

    def stretches(self) -> Generator[tuple[int, int], None, None]:
        """The edges of each, while it is held."""
        for start in count(0, _STRETCH):
            yield start, start + len(self.held)
            self.held.records, self._lengths = {}, []
            if not self._read(start + _STRETCH):
                return

    def require_same(self) -> None:
        """Every rank must call."""
        if len(set(self._ranks.exchange(_NAME, self._checksum))) > 1:
            raise ranks_differ(_NAME, "after its start")

    def close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open[0].rewind()
        self._open = None

    def _shards(self, nth: int) -> Shards:
        name = _NAME if len(self._sources) == 1 else f"the evaluation's source {nth}"
        return Shards(_as_stream(self._sources[nth]), name, splits=False)

    def _read(self, start: int) -> bool:
        """A stretch. Returns whether there was a record."""
        place, stop = start, min(start + _STRETCH, self._most)
        while place < stop and (nth := self._nth) < len(self._sources):
            if self._open is None:
                shards = self._shards(nth)
                self._open = shards, Lane(shards, [0], Place(), key(Purpose.STREAM, nth))
            measure = self._measure
            if measure and not is_stream(self._sources[nth]):
                measure = partial(_measure_sample, measure, self._sources[nth])
            chunk = self._open[1].read(stop - place, measure)
            if self._most == sys.maxsize and (cause := self._open[1].why_endless()):
                raise InputError(
                    f"{self._open[0].name.capitalize()} never ends, as {cause}, but an evaluation "
                    "reads all of it. Give it one pass, or cut it with `take` or `islice`."
                )
            self._show_progress(place, chunk.records)
            self.held.records.update(enumerate(((nth, each) for each in chunk.records), place))
            self._lengths += chunk.lengths
            found = repr((chunk.end[:4], chunk.lengths)).encode()
            self._checksum = zlib.crc32(found, self._checksum)
            if (place := place + len(chunk.records)) < stop:
                self.close()
                self._nth += 1
        self.held.size = len(self.held.records)
        return place > start

    def _show_progress(self, place: int, records: list[bytes]) -> None:
        if records and not place:
            self._first = records[0]
        self._firsts += records.count(self._first)
        if self._ranks.rank == 0 and time.monotonic() >= self._due:
            line = f"the evaluation has read {place + len(records):,} records of its stream"
            if self._firsts > 2:
                line += f"; the first has come {self._firsts:,} times, so it may never end"
            say(line)
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES


def _as_stream(source: Any) -> Stream:
    """The records of a dataset with a length are its indices."""
    if is_stream(source):
        return as_stream(source)
    return Stream(range(dataset_size(source)), decode=source.__getitem__)


def _measure_sample(measure: Measure, dataset: Any, index: int) -> Any:
    return measure(dataset[index])
