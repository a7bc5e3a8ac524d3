"""Forms the steps of a plan with streams, in order. Steps count from 1 here."""

import copy
import json
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import numpy as np

from samestep.data.mixer import Debts, TokenMixer
from samestep.data.mixture import Sources
from samestep.data.plan import PlanSpec
from samestep.data.schedule import Span
from samestep.data.source import dataset_size
from samestep.data.streams.cursor import Cursor
from samestep.data.streams.held import Held, Record
from samestep.data.streams.indexed import IndexedCursor
from samestep.data.streams.records import checksum_of
from samestep.data.streams.schedule import Formed, StreamSchedule
from samestep.data.streams.shards import Ranks, Shards
from samestep.data.streams.stream import Stream, as_stream, sources_in
from samestep.errors import CheckpointError, InputError, raised_on_all_ranks
from samestep.rng.generators import preserved
from samestep.rng.keys import Purpose, key

_EXAMPLES = 64


class Reader:
    """Every rank must make the same calls. It begins by reading the first few steps."""

    def __init__(self, plan: PlanSpec, dataset: Any, ranks: Ranks, *, has_epochs: bool) -> None:
        assert isinstance(plan.schedule, StreamSchedule)
        self.plan = copy.copy(plan)
        """With the `lengths` of the first steps, which stand for all in choosing shapes."""
        self.ranks = ranks
        self._schedule = plan.schedule
        self._schedule.formed.clear()
        self._has_epochs = has_epochs and plan.mix is None
        self._sources = [dataset] if plan.mix is None else self._checked_sources(dataset)
        self._shards: list[Shards] = []
        self._cursors = [self._cursor(nth) for nth in range(len(self._sources))]
        self._extents = [
            each.shards.extent(ranks) if isinstance(each, Cursor) else {} for each in self._cursors
        ]
        self._mixer = plan.mixer
        self.held = Held(
            [
                each.__getitem__ if size else as_stream(each).decode
                for each, size in zip(self._sources, plan.sizes, strict=True)
            ]
        )
        self.last = 0
        """The latest step that has been formed."""
        self._samples, self._tokens = [0] * len(self._sources), [0] * len(self._sources)
        self._debts = Debts([0] * len(self._sources))
        while len(self.held.records) < _EXAMPLES and self.last < plan.steps:
            self._form()
        self._kept, self.held.size = self.last, len(self.held.records)
        if plan.measure:
            self.plan.lengths = self._schedule.lengths_of(np.arange(self.held.size))

    def moves(self, stream: Any) -> bool:
        """Whether reading this object would move the run's own position."""
        given = stream.records if isinstance(stream, Stream) else stream
        return any(each.is_shared_object and each.records is given for each in self._shards)

    def reach(self, number: int, *, keeps_from: int) -> None:
        while self.last < min(number, self.plan.steps):
            self._forget_before(keeps_from)
            self._form()

    def _forget_before(self, number: int) -> None:
        formed, records = self._schedule.formed, self.held.records
        for step in [step for step in formed if self._kept <= step < number - 1]:
            span = formed.pop(step).span
            for index in range(span.start, span.start + len(span.indices)):
                del records[index]

    def position(self, number: int) -> dict[str, Any]:
        """For a checkpoint after this step. It leads to the step's start, to read it again."""
        found = self._schedule.formed[number - 1].position
        saved: dict[str, Any] = json.loads(json.dumps(found))
        totals = self._schedule.dump_totals(number - 1)
        checksums = {"checksum": self._checksum(number), "first": self._checksum(1)}
        return saved | checksums | {"totals": totals, "extents": self._extents}

    def restore(self, saved: Mapping[str, Any]) -> None:
        number = saved["step"]
        if saved["first"] != self._checksum(1):
            raise _changed("step 1 now holds other records")
        # The others have given nothing, and may have been added or replaced since.
        used = self.plan.sources_used(number)
        for nth in used:
            for unit, old in saved["extents"][nth].items():
                if (new := self._extents[nth].get(unit, old)) != old:
                    raise _changed(f"{self._name(nth)} had {old:,} {unit}, and now has {new:,}")
        if number > self._kept:
            self._forget_before(self.last + 1)
            for nth in used:
                if not self._cursors[nth].restore(saved["sources"][nth]):
                    raise _changed(f"{self._name(nth)} now has other records around step {number}")
            self._samples, self._tokens, owed = (
                [numbers[nth] if nth in used else 0 for nth in range(len(self._cursors))]
                for numbers in (saved["samples"], saved["tokens"], saved["debts"][0])
            )
            self._debts, self.last = Debts(owed, saved["debts"][1]), number - 1
            self._schedule.load_totals(saved["totals"])
            self._form()
        if self._checksum(number) != saved["checksum"]:
            raise _changed(f"step {number} now holds other records")

    def close(self) -> None:
        """End the readings, and leave the user's objects as they were found."""
        for cursor in self._cursors:
            if isinstance(cursor, Cursor):
                cursor.close()
        for shards in self._shards:
            shards.rewind()

    def _checksum(self, number: int) -> int:
        """Of a step that is held."""
        checksum = 0
        for index in self._schedule.formed[number - 1].span.indices.tolist():
            _, record = self.held.records[index]
            checksum = checksum_of(record if type(record) is bytes else b"%d" % record, checksum)
        return checksum

    def _name(self, nth: int) -> str:
        return "the stream" if self.plan.mix is None else f"source {nth}"

    def _checked_sources(self, dataset: Any) -> list[Any]:
        sources = sources_in(dataset)
        if sources is None or len(sources) != len(self.plan.sizes):
            raise InputError(
                f"The plan mixes {len(self.plan.sizes)} sources, so the dataset must be a list of "
                f"as many, as in `[a, b]`, but it is {dataset!r:.60}."
            )
        return sources

    def _cursor(self, nth: int) -> Cursor | IndexedCursor:
        plan, source = self.plan, self._sources[nth]
        if size := plan.sizes[nth]:
            if (found := dataset_size(source)) != size:
                raise InputError(
                    f"Source {nth} has {found:,} samples, but the plan was made for {size:,}. "
                    "Pass its `len`, with the whole dataset on every rank."
                )
            order = Sources(plan.sizes, plan.seed, shuffle=plan.shuffle)
            return IndexedCursor(source, nth, order, plan.seed, plan.measure)
        if self.moves(source):
            raise InputError(
                f"Source {nth} is the same object as an earlier one, and has only one position. "
                "Make an object for each source."
            )
        shards = Shards(as_stream(source), self._name(nth), splits=bool(plan.shuffle_buffer))
        self._shards.append(shards)
        shards.probe(self.ranks)
        base = key(plan.seed, Purpose.STREAM, nth)
        return Cursor(shards, self.ranks, base, plan.shuffle_buffer or 0, plan.measure)

    def _form(self) -> None:
        plan, number, start = self.plan, self.last + 1, sum(self._samples)
        position = {
            "step": number,
            "sources": [cursor.position() for cursor in self._cursors],
            "samples": list(self._samples),
            "tokens": list(self._tokens),
            "debts": self._debts,
        }
        epoch = self._passes()
        with preserved() if plan.measure and plan.size else nullcontext():
            records, lengths = (self._by_tokens if plan.batch_tokens else self._by_count)(number)
        indices = np.arange(start, start + len(records))
        self.held.records.update(enumerate(records, start))
        span = Span(epoch, start, indices, self._passes() > epoch)
        measured = np.array(lengths, np.int64) if plan.measure else None
        self._schedule.add(number - 1, Formed(span, measured, self._given(), position))
        self.last = number

    def _passes(self) -> int:
        """How many have ended."""
        if self.plan.mix is not None:
            return 0
        [cursor] = self._cursors
        assert isinstance(cursor, Cursor)
        cursor.peek(0)
        return cursor.passes * self._has_epochs

    def _by_count(self, number: int) -> tuple[list[Record], list[int]]:
        start, stop = self.plan.ramp.total(number - 1), self.plan.ramp.total(number)
        if self._mixer is None and self.plan.measure is None:
            self._samples[0] = stop
            return list(zip(repeat(0), self._cursors[0].take(stop - start))), []
        turns = self._mixer.sources(start, stop).tolist() if self._mixer else [0] * (stop - start)
        records, lengths = [], []
        for place, source in enumerate(turns, start):
            record, length = self._cursors[source].peek(place)
            self._take(source, length)
            records.append((source, record))
            lengths.append(length)
        return records, lengths

    def _by_tokens(self, number: int) -> tuple[list[Record], list[int]]:
        room = budget = self.plan.ramp.at(number)
        # A new mixer for each step, so that one that is resumed is no different.
        mixer = TokenMixer(self.plan.mix.at(number), self._debts) if self.plan.mix else None
        start = sum(self._samples)
        records: list[Record] = []
        lengths = []
        while True:
            source = mixer.next_source() if mixer else 0
            record, length = self._cursors[source].peek(start + len(records))
            if length > room:
                break
            self._take(source, length)
            if mixer:
                mixer.take(source, length)
            records.append((source, record))
            lengths.append(length)
            room -= length
        if not records:
            raise InputError(
                f"Step {number}: a record of {self._name(source)} has {length:,} tokens, more than "
                f"`batch_tokens={budget}`. Truncate or split long records in the stream."
            )
        # A single stream may become a mixture later.
        self._debts = mixer.debts if mixer else Debts([0], max(self._debts.longest, *lengths))
        return records, lengths

    def _take(self, source: int, length: int) -> None:
        self._cursors[source].take()
        self._samples[source] += 1
        self._tokens[source] += length

    def _given(self) -> list[dict[str, float]]:
        if self.plan.mix is None:
            return []
        return [
            {"samples": samples}
            | ({"passes": samples / cursor.size} if cursor.size else {})
            | ({"tokens": tokens} if self.plan.batch_tokens else {})
            for cursor, samples, tokens in zip(
                self._cursors, self._samples, self._tokens, strict=True
            )
        ]


def _changed(what: str) -> Exception:
    return raised_on_all_ranks(
        CheckpointError(
            f"The checkpoint was trained on other data: {what}, so going on would repeat some and "
            "skip others. Restore the stream's files, their order and its `lengths`, or load only "
            "the weights and start a new run."
        )
    )
