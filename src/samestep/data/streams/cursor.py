"""A stream's records in the plan's order, pass after pass. Every rank holds the same.

A pass deals its shards to a fixed number of lanes. A round takes equally many records from each
lane, in turns, and shuffles each run of `shuffle_buffer`. Nothing is carried from round to round,
so a position is where the lanes stood before the round, and how much of it has been taken.
"""

import zlib
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from samestep.data.order import permutation
from samestep.data.streams.fingerprints import UNKNOWN
from samestep.data.streams.inside import OUTLIVES, Fingerprints
from samestep.data.streams.lane import Chunk, Lane, Measure, Place, Progress
from samestep.data.streams.shards import Ranks, Shards, empty, ranks_differ
from samestep.errors import CheckpointError, InputError, raised_on_all_ranks, say, warn
from samestep.rng.generators import preserved
from samestep.rng.keys import key, keys

_LANES = 8
_LEAST_ROUND = 128


class Mark(NamedTuple):
    """The start of a round."""

    passes: int = 0
    offset: int = 0
    """The pass's records in earlier rounds."""
    places: tuple[Place, ...] = ()
    whole: tuple[int, ...] = ()
    """The records in a pass and their checksum, once one has ended."""

    @property
    def done(self) -> int:
        """The records before it, in all passes."""
        return self.offset + (self.passes and self.passes * self.whole[0])


class Cursor:
    """Every rank must make the same calls."""

    def __init__(
        self, shards: Shards, ranks: Ranks, base: int, buffer: int, measure: Measure | None
    ) -> None:
        self.shards = shards
        self._ranks, self._base, self._buffer, self._measure = ranks, base, buffer, measure
        self._width = min(shards.count, _LANES)
        self._remembers = False
        """Whether a record may follow all before it. Every rank then reads them all."""
        self._lanes: list[Lane] = []
        self._look_at_memory()
        self._go_to(Mark(places=(Place(),) * self._width))

    @property
    def passes(self) -> int:
        """Those that have ended, as of the latest `peek`."""
        return self._mark.passes

    @property
    def size(self) -> int | None:
        return self._mark.whole[0] if self._mark.whole else None

    def peek(self, place: int) -> tuple[Any, int]:
        """The next record and its length, or 0."""
        while self._taken == len(self._records):
            self._read_round()
        return self._records[self._taken], self._lengths[self._taken] if self._measure else 0

    def take(self, count: int = 1) -> list[Any]:
        taken: list[Any] = []
        while len(taken) < count:
            self.peek(0)
            more = self._records[self._taken : self._taken + count - len(taken)]
            self._taken += len(more)
            taken += more
        return taken

    def position(self) -> Any:
        if not self._records:
            return None
        return [self._mark, self._taken, self._checksum, self._remembers, *self._fingerprints]

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def restore(self, position: Any) -> bool:
        """Returns whether the round there holds what it did."""
        if position is None:
            self._go_to(Mark(places=(Place(),) * self._width))
            return True
        (passes, offset, saved, whole), taken, checksum, remembers, *fingerprints = position
        places = tuple(Place(*place) for place in saved)
        if len(places) != self._width:
            return False
        if remembers or self._remembers:
            self._read_up_to(Mark(passes, offset, places, tuple(whole)))
            self._taken = taken
            return bool(self._checksum == checksum)
        self._go_to(mark := Mark(passes, offset, places, tuple(whole)))
        self._read_round()
        if any(place.state for place in places) and (fault := self._fault(checksum, fingerprints)):
            if self._ranks.rank == 0:
                warn(
                    f"After `load_state_dict`, {self.shards.name} {fault}. It is read forward "
                    "instead."
                )
            self._go_to(mark._replace(places=tuple(each._replace(state=None) for each in places)))
            self._read_round()
            self._require_same_generators(fingerprints)
        self._taken = taken
        return bool(self._checksum == checksum)

    def _fault(self, checksum: int, fingerprints: list[Fingerprints]) -> str | None:
        """Of a seek, once the round after it has been read."""
        if self._checksum != checksum:
            return "did not go on where it had been, as when it has a shuffle buffer of its own"
        pairs = zip(self._mark.places, fingerprints, strict=False)
        names = self._differing([old if place.state else {} for place, old in pairs])
        return f"lacks what `{names[-1]}` held, which its `state_dict` omits" if names else None

    def _differing(self, fingerprints: list[Fingerprints]) -> list[str]:
        """The names whose values are not what they were at the round's end, on any rank."""
        own = [
            name
            for old, new in zip(fingerprints, self._fingerprints, strict=False)
            for name in old
            if UNKNOWN in old[name] or new.get(name, old[name]) != old[name]
        ]
        return sorted(chain(*self._ranks.exchange(f"seeking in {self.shards.name}", own)))

    def _require_same_generators(self, fingerprints: list[Fingerprints]) -> None:
        """Reading forward does not bring back one that outlives a reading."""
        names = [name for name in self._differing(fingerprints) if name.startswith(OUTLIVES)]
        if names:
            raise raised_on_all_ranks(
                CheckpointError(
                    f"{self.shards.name.capitalize()} draws from `{names[0].lstrip(OUTLIVES)}`, "
                    "which outlives a reading and is not in its `state_dict`, so a resume would "
                    "give other records. Put its state there, or make it anew in `__iter__`. Then "
                    "load only the weights, and start a new run."
                )
            )

    def _read_up_to(self, mark: Mark) -> None:
        """It goes on from where it is, so the stream's functions see what they saw before."""
        if self._mark[:2] > mark[:2]:
            self.restore(None)
        progress = Progress(self.shards.name, mark.done)
        while self._mark[:2] < mark[:2] or not self._records:
            progress.show(self._mark.done)
            self._read_round()

    def _look_at_memory(self) -> None:
        memory, name = self.shards.memory, self.shards.name
        found = self._ranks.exchange(f"the functions of {name}", memory.kept or memory.changed())
        self._note_memory(found)

    def _note_memory(self, found: Sequence[str | None]) -> None:
        """`found` has each rank's answer."""
        if (variable := next(filter(None, found), None)) and not self._remembers:
            self._remembers = True
            if self._ranks.rank == 0 and self.shards.has_shards:
                say(
                    f"{self.shards.name} may remember earlier records in `{variable}`, so every "
                    "rank reads all of it, and a resume reads it again from the run's start"
                )

    def _go_to(self, mark: Mark) -> None:
        self.close()
        self._mark = self._next = mark
        self._fingerprints: list[Fingerprints] = []
        """For each lane, at the round's end."""
        self._records: list[bytes] = []
        self._lengths: list[int] = []
        self._taken = self._checksum = 0
        order = list(range(count := self.shards.count))
        if self._buffer:
            order = permutation(key(self._base, mark.passes), count, 0, count).tolist()
        self._dealt = [order[lane :: self._width] for lane in range(self._width)]
        self._key = key(self._base, mark.passes, 1)
        self._lanes = [
            Lane(self.shards, own, place, self._key)
            for own, place in zip(self._dealt, mark.places, strict=True)
        ]

    def _read_round(self) -> None:
        mark = self._next
        live = [n for n, place in enumerate(mark.places) if place.nth < len(self._dealt[n])]
        if not live:
            self._end_pass(mark)
            return
        window = self._buffer or 1
        each, more = divmod(-(-_LEAST_ROUND // window) * window, len(live))
        self._records, self._lengths, self._taken = [], [], 0  # Free the last round first.
        with preserved():
            chunks = self._chunks({lane: each + (n < more) for n, lane in enumerate(live)})
        records = _in_turns([chunks[lane].records for lane in live])
        lengths = _in_turns([chunks[lane].lengths for lane in live])
        if mark.whole and mark.offset + len(records) > mark.whole[0]:
            raise self._other_records(f"more than its {mark.whole[0]:,}")
        if window > 1:
            places = np.arange(len(records))
            draws = keys(key(self._base, mark.passes, 0), mark.offset + places)
            order = np.lexsort((draws, places // window)).tolist()
            records = [records[n] for n in order]
            lengths = [lengths[n] for n in order] if lengths else lengths
        ends = tuple(chunks[n].end if n in chunks else old for n, old in enumerate(mark.places))
        self._mark, self._records, self._lengths = mark, records, lengths
        self._next = mark._replace(offset=mark.offset + len(records), places=ends)
        self._fingerprints = [
            chunks[n].fingerprints if n in chunks else {} for n in range(self._width)
        ]
        self._checksum = zlib.crc32(repr([end[:4] for end in ends]).encode())

    def _chunks(self, counts: dict[int, int]) -> dict[int, Chunk]:
        ranks, name = self._ranks, self.shards.name
        if self._width == 1 or self._remembers:
            # While one rank read a single lane for all, the others would only wait.
            return self._compared(self._read(counts))
        own = self._read({n: count for n, count in counts.items() if n % ranks.size == ranks.rank})
        answers = ranks.exchange(f"reading {name}", (own, self.shards.memory.changed()))
        self._note_memory([found for _, found in answers])
        if self._remembers:
            # Of any two lanes, some rank has now read the earlier first, as one process does.
            others = {n: count for n, count in counts.items() if n not in own}
            for n in others:
                self._lanes[n].close()
                self._lanes[n] = Lane(self.shards, self._dealt[n], self._next.places[n], self._key)
            return self._compared(own | self._read(others))
        chunks = {n: chunk for part, _ in answers for n, chunk in part.items()}
        if ranks.size > 1 and not self._next.passes and any(c.firsts for c in chunks.values()):
            self._witness(chunks)
        return chunks

    def _read(self, counts: dict[int, int]) -> dict[int, Chunk]:
        return {n: self._lanes[n].read(count, self._measure) for n, count in counts.items()}

    def _compared(self, chunks: dict[int, Chunk]) -> dict[int, Chunk]:
        """Those that every rank has read for itself."""
        name = self.shards.name
        own = [(chunks[n].end[:4], hash(tuple(chunks[n].lengths))) for n in sorted(chunks)]
        changed = None if self._remembers else self.shards.memory.changed()
        answers = self._ranks.exchange(f"reading {name}", (own, changed))
        self._note_memory([found for _, found in answers])
        if all(theirs == own for theirs, _ in answers):
            return chunks
        where = f"after its record {self._next.offset:,}"
        if self._width == 1:
            raise ranks_differ(name, where)
        raise raised_on_all_ranks(
            InputError(
                f"The ranks read different records from {name}, {where}, as it remembers earlier "
                "ones, so the steps would follow the layout. Pass one generator function that "
                "makes what is remembered and yields all the records, and no `shards`."
            )
        )

    def _witness(self, chunks: dict[int, Chunk]) -> None:
        """A second rank reads each shard's first record, in case their lists of files differ."""
        ranks, name = self._ranks, self.shards.name
        # A batched `map` would make a thousand records for that one, so stored rows come first.
        own = {
            shard: self.shards.stored_first(shard)
            for lane, chunk in chunks.items()
            if ranks.rank in (lane % ranks.size, (lane + 1) % ranks.size)
            for shard in chunk.firsts
        }
        stored = ranks.exchange(f"the stored rows of {name}", own)
        wrong = [
            shard
            for lane, chunk in chunks.items()
            if (lane + 1) % ranks.size == ranks.rank
            for shard, first in chunk.firsts.items()
            if own[shard] is None or own[shard] != stored[lane % ranks.size][shard]
            if self.shards.beginning(shard, 1, key(self._key, shard)) != first
        ]
        if found := list(chain(*ranks.exchange(f"comparing the shards of {name}", wrong))):
            raise ranks_differ(name, f"in its shard {min(found)}")

    def _end_pass(self, mark: Mark) -> None:
        whole = mark.offset, sum(place.finished for place in mark.places)
        if mark.whole and whole != mark.whole:
            raise self._other_records(f"{whole[0]:,} and {mark.whole[0]:,} of them")
        if not mark.offset:
            raise raised_on_all_ranks(empty(self.shards.name))
        self._go_to(Mark(mark.passes + 1, 0, (Place(),) * self._width, whole))

    def _other_records(self, count: str) -> Exception:
        return raised_on_all_ranks(
            InputError(
                f"Pass {self._next.passes + 1} over {self.shards.name} gave other records than the "
                f"first ({count}). {self.shards.must_repeat()}"
            )
        )


def _in_turns(lists: list[list[Any]]) -> list[Any]:
    if len(lists) == 1:
        return lists[0]
    return [item for turn in zip_longest(*lists) for item in turn if item is not None]
