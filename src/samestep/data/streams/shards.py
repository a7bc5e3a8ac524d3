"""Opens a stream's shards, at their start or at a saved state, and checks how it begins."""

import copy
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

from samestep.data.streams import compat, states
from samestep.data.streams.memory import Memory
from samestep.data.streams.reading import Reading
from samestep.data.streams.records import Freezer, checksum_of
from samestep.data.streams.states import is_stateful
from samestep.data.streams.stream import Stream, opened
from samestep.data.streams.tables import TableRows
from samestep.errors import InputError, raised_on_all_ranks
from samestep.rng.generators import preserved, seed_all

T = TypeVar("T")

_PROBED = 32
_SAME_EACH_TIME = (
    "A stream must give the same records each time. Sort its files and keep them as they are, "
    "leave shuffling to `shuffle_buffer`, move random changes to `Stream(..., decode=)`, and let "
    "no function remember an earlier reading."
)

# By id, each stateful object that has not been rewound: its first state, and who reads it now.
# After an error or an interrupt, the next run must not take the place it was left at for its start.
_in_use: dict[int, tuple[Any, object]] = {}


class Ranks(Protocol):
    rank: int
    size: int

    def exchange(self, tag: str, payload: T) -> list[T]: ...


def empty(name: str) -> InputError:
    return InputError(f"{name.capitalize()} is empty. Check its path, split and filters.")


def ranks_differ(name: str, where: str) -> Exception:
    return raised_on_all_ranks(
        InputError(
            f"The ranks read different records from {name}, {where}, so the steps would follow "
            "the layout. Either it shards itself by rank, or the ranks' files or seeds differ. "
            "Give every rank the whole stream; samestep shares it out."
        )
    )


def _packs_across_shards(dataset: Any) -> bool:
    """Whether a batched `map` is seen to give other records by shard.

    One that packs drops a remainder for each batch. A further one for each shard matters where the
    shards give few records, and the first records then show it.
    """
    if (count := dataset.num_shards) == 1 or not compat.has_batched_map(dataset):
        return False

    def beginning(parts: Iterable[Any]) -> list[int]:
        seed_all(0)
        records = chain.from_iterable(map(compat.unread, parts))
        return list(map(checksum_of, map(Freezer(), islice(records, _PROBED))))

    with preserved():
        if len(beginning([dataset.shard(num_shards=count, index=0)])) == _PROBED:
            return False
        shards = (dataset.shard(num_shards=count, index=n) for n in range(count))
        return beginning(shards) != beginning([dataset])


class Shards:
    """Without `splits`, the whole stream is the only one."""

    def __init__(self, stream: Stream, name: str, *, splits: bool) -> None:
        self.name, self.records = name, stream.records
        self._stream = stream
        self._is_of_datasets = compat.is_of_datasets(source := stream.records)
        self.count = 1
        if self._is_of_datasets and (nodes := compat.nodes_of(source)) > 1:
            raise InputError(
                f"{name.capitalize()} shards itself by rank: `split_dataset_by_node` has split it "
                f"in {nodes}, so the steps would follow the layout. Remove that call; samestep "
                "shares the stream out."
            )
        functions: list[tuple[Any, compat.Role]] = [(source, "read")] if callable(source) else []
        self.memory = Memory(compat.functions_in(source) if self._is_of_datasets else functions)
        self._splits = splits and not self.memory.kept
        if self._splits and stream.shards is not None:
            self.count = len(stream.shards)
        elif self._splits and self._is_of_datasets and compat.is_its_shards(source):
            self.count = 1 if _packs_across_shards(source) else source.num_shards
        self.is_shared_object = is_stateful(source) and not self._is_of_datasets
        """Whether all readings move one position, in the user's object."""
        self._start, self._claim = None, object()
        if self.is_shared_object:
            earlier = _in_use.get(id(source))
            self._start = earlier[0] if earlier else copy.deepcopy(source.state_dict())
            _in_use[id(source)] = self._start, self._claim
            with suppress(TypeError):  # A class with slots takes no weak reference.
                weakref.finalize(source, _in_use.pop, id(source), None)

    def require_unmoved(self) -> None:
        if self.is_shared_object and not self._holds_claim:
            raise InputError(
                f"{self.name.capitalize()} has one position, and an evaluation or another run has "
                "moved it, so records would be repeated or skipped. Give each an object of its own."
            )

    @property
    def _holds_claim(self) -> bool:
        return _in_use.get(id(self.records), (None, None))[1] is self._claim

    def open(self, shard: int, state: str | None = None) -> Reading:
        source, shards = self._stream.records, self._stream.shards
        if shards is not None and self._splits:
            source = source(shards[shard])
        elif shards is not None:
            source = Stream(source, shards=shards)
        elif self.count > 1:
            source = source.shard(num_shards=self.count, index=shard)
            source = TableRows(source) if compat.is_plain_table(source) else source
        source = opened(source)
        start, memory = copy.deepcopy(self._start) if state is None else states.loads(state), None
        if compat.is_of_datasets(source):
            source = compat.unread(source)
            memory = None if self._is_of_datasets else Memory(compat.functions_in(source))
        return Reading(source, start, memory)

    @property
    def has_shards(self) -> bool:
        return self._is_of_datasets or self._stream.shards is not None

    def extent(self, ranks: Ranks) -> dict[str, int]:
        """What is known of its size without reading it. Every rank must call."""
        source, shards = self.records, self._stream.shards or []
        found = {"records": len(source)} if isinstance(source, Sequence) else {}
        if self.has_shards:
            found["shards"] = len(shards) or source.num_shards
        named = compat.shards_in(source) if self._is_of_datasets else shards
        paths = sorted({str(each) for each in named if isinstance(each, str | os.PathLike)})
        own = sum(map(os.path.getsize, filter(os.path.isfile, paths[ranks.rank :: ranks.size])))
        size = sum(ranks.exchange(f"the size of {self.name}", own))
        return found | {"bytes in its files": size} if size else found

    def must_repeat(self) -> str:
        """Advice for a stream that did not."""
        if name := self.memory.kept or self.memory.changed():
            return (
                f"`{name}` outlives a reading, but a stream must give the same records each time. "
                "Pass a function that makes it anew, and then returns or yields the records."
            )
        return _SAME_EACH_TIME

    def rewind(self) -> None:
        """Leave the user's object as it was found."""
        if self._holds_claim:
            del _in_use[id(self.records)]
            self.records.load_state_dict(compat.for_one_pass(copy.deepcopy(self._start)))

    def beginning(self, shard: int, records: int, key: int) -> list[int]:
        """Checksums of a shard's first records, with the global generators at `key`."""
        seed_all(key)
        with closing(self.open(shard)) as reading, reading.records() as found:
            return list(map(checksum_of, map(Freezer(), islice(found, records))))

    def stored_first(self, shard: int) -> list[int] | None:
        """The checksum of a shard's first row, if that costs less than its first record."""
        if not self._is_of_datasets:
            return None
        rows = compat.before_maps(self.records.shard(num_shards=self.count, index=shard))
        return None if rows is None else list(map(checksum_of, map(Freezer(), islice(rows, 1))))

    def probe(self, ranks: Ranks) -> bool:
        """Stop one that begins differently each time, or on each rank. Every rank must call.

        Returns whether its first shard has a record.
        """
        if not self.count:
            raise empty(self.name)
        with preserved():
            first, second = (self.beginning(0, _PROBED, key) for key in (1, 2))
        answers = ranks.exchange(f"opening {self.name}", (first == second, self.count, first))
        if not all(answer[0] for answer in answers):
            problem = f"Two readings of {self.name} began with different records."
            raise raised_on_all_ranks(InputError(f"{problem} {self.must_repeat()}"))
        if any(answer != answers[0] for answer in answers):
            raise ranks_differ(self.name, "at its start")
        return bool(first)
