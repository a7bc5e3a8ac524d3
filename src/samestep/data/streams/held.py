"""The records that have been read, as a dataset. The rest of samestep knows only this."""

from collections.abc import Callable, Sequence
from typing import Any

from samestep.data.streams.records import thaw

Record = tuple[int, Any]
"""Its source, and its bytes or its index there."""


class Held:
    def __init__(self, makers: Sequence[Callable[[Any], Any] | None]) -> None:
        self.makers = makers
        """For each source, what makes a sample of a record or an index."""
        self.records: dict[int, Record] = {}
        self.size = 0
        """The first so many are always held, as examples of the data."""

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        source, record = self.records[index]
        if type(record) is bytes:
            record = thaw(record)
        make = self.makers[source]
        return record if make is None else make(record)
