"""One pass over one shard, from its opening to its closing."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from types import GeneratorType
from typing import Any
from weakref import WeakSet

from samestep.data.streams import compat, states
from samestep.data.streams.fingerprints import UNKNOWN
from samestep.data.streams.inside import Fingerprints, Inside, position_in, why_endless
from samestep.data.streams.memory import Memory
from samestep.data.streams.states import is_stateful
from samestep.data.streams.tables import TableRows
from samestep.data.streams.uses import Uses
from samestep.errors import InputError

_open: "WeakSet[Reading]" = WeakSet()


class Reading:
    """As in torchdata, the iterable or its iterator may have the state."""

    def __init__(self, iterable: Any, state: Any, memory: Memory | None = None) -> None:
        self._memory = memory
        """That of functions which may have been made for this reading."""
        self._iterable = iterable
        self._is_known = compat.is_of_datasets(iterable) or isinstance(iterable, TableRows)
        """Whether its position is its own, and only `memory` can be missing from its state."""
        self._holder = iterable if is_stateful(iterable) else None
        state = compat.for_one_pass(state)
        if self._holder is not None and state is not None:
            iterable.load_state_dict(state)
        self._earlier = {} if self._is_known else Inside(iterable).earlier()
        with _explained():
            self._iterator: Any = iter(iterable)
        if self._holder is None and is_stateful(self._iterator):
            self._holder = self._iterator
            if state is not None:
                self._holder.load_state_dict(state)
        if state is not None and not self._is_known:
            for dataset in Inside(iterable, self._iterator).datasets:
                compat.show_loaded_state(dataset)
        # `for` and `islice` call `iter` again, which rewinds an object that is its own iterator.
        self._records = chain(map(next, repeat(self._iterator)))
        self._sleeps = compat.sleeps_when_closed(iterable)
        self.fingerprints: Fingerprints = {}
        """Of what it holds. After a seek they are the same, if its state is complete."""
        self._owners: dict[int, Any] = {}
        self._uses: Uses | None = None
        self._positions: dict[int, Any] = {}
        self._rival: Reading | None = None
        """Another, which has used one of the same objects since this one last read."""
        self._lent_iterator = False
        _open.add(self)

    @contextmanager
    def records(self) -> Iterator[Iterator[Any]]:
        """Those that have not been taken yet."""
        with _explained(), compat.without_sleep(self._sleeps):
            yield self._records
        if self._is_known:
            return
        if self._uses is None or self._holder is not None:
            self._look_inside()
        self._positions, self._rival = self._positions_now(), None
        for other in _open:
            if other is not self and self._shares_with(other):
                other._rival, other._lent_iterator = self, self._iterator is other._iterator

    def _look_inside(self) -> None:
        has_state = self._holder is not None
        inside = Inside(self._iterable, self._iterator, by_name=has_state)
        self._owners, self._uses = inside.owners, inside.uses
        self._sleeps |= any(map(compat.sleeps_when_closed, inside.datasets))
        self.fingerprints = inside.fingerprints(self._earlier) if has_state else {}
        for dataset in inside.datasets if has_state else ():
            if name := Memory(compat.functions_in(dataset)).unseen:
                self.fingerprints[name] = [UNKNOWN]

    def _shares_with(self, other: "Reading") -> bool:
        return self._iterator is other._iterator or bool(self._positions.keys() & other._positions)

    def _positions_now(self) -> dict[int, Any]:
        return {n: position_in(each, self._uses or Uses()) for n, each in self._owners.items()}

    def was_moved(self, name: str) -> bool:
        """By a reading that has ended. Two that go on would each start over at every turn."""
        if (rival := self._rival) is None:
            return False
        if not self._lent_iterator and self._positions_now() == self._positions:
            return False
        if rival in _open:
            raise InputError(
                f"{name.capitalize()} keeps its position in one object, which another shard, "
                "source or run reads at the same time, so records would be repeated or skipped. "
                "Make an object for each."
            )
        return True

    def state(self) -> str | None:
        if self._memory and (self._memory.kept or self._memory.changed()):
            self._holder = None  # Its state leaves out what they remember.
        return None if self._holder is None else states.dumps(self._holder.state_dict())

    def why_endless(self) -> str | None:
        return why_endless(self._iterator)

    def close(self) -> None:
        _open.discard(self)
        with compat.without_sleep(self._sleeps):
            if isinstance(self._iterator, GeneratorType):
                self._iterator.close()
            # Any other iterator closes what it holds when it is freed.
            self._iterable = self._iterator = self._holder = self._rival = None
            self._records, self._earlier, self._owners = chain(), {}, {}


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "add an explicit nodesplitter" not in str(error):
            raise
        raise InputError(
            "WebDataset asks for a `nodesplitter` on several ranks. Pass `nodesplitter=None`, so "
            "that every rank has the whole stream; samestep shares it out. With `split_by_node`, "
            "the steps would follow the layout."
        ) from error
