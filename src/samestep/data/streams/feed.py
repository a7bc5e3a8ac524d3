"""Supplies one rank with its micro-batches of a plan with streams."""

from collections.abc import Iterator, Mapping
from typing import Any

from samestep.data.feed import Feed, portable
from samestep.data.source import Request
from samestep.data.streams.reader import Reader

_PREFETCH_FACTOR = 2


class StreamFeed(Feed):
    """The ranks read together, and so only in `begin_step`, as far ahead as workers will ask."""

    def __init__(self, reader: Reader, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.reader = reader
        self._known, self._open = reader.last, 1
        own = self.workers.number * (self.workers.prefetch_factor or _PREFETCH_FACTOR)
        self._ahead = max(reader.ranks.exchange("the stream's workers", own + bool(own)))

    def begin_step(self, number: int) -> None:
        # A framework may still save the step before, once this one has begun.
        self.reader.reach(number + self._ahead, keeps_from=number - 1)
        self._known, self._open = self.reader.last, number

    def position(self, number: int) -> dict[str, Any]:
        return {"stream": self.reader.position(number)} if 0 < number <= self.reader.last else {}

    def resume(self, saved: Mapping[str, Any]) -> None:
        if "stream" in saved and saved["stream"]["step"] <= self.plan.steps:
            self.reader.restore(saved["stream"])
            self._known, self._open = self.reader.last, saved["stream"]["step"]
        super().resume(saved)

    def end(self) -> None:
        super().end()
        self.reader.close()

    def _loading_code(self) -> tuple[Any, ...]:
        return *self.reader.held.makers, self.source.collate

    def _requests(self, first: int) -> Iterator[tuple[tuple[int, int], Request]]:
        number, held = first, self.reader.held.records
        while number <= self._known:
            requests = []
            for index, call in enumerate(self.step(number).calls):
                assert call.positions is not None
                request = self.request(number, call.positions)
                if self.workers:
                    records = {each: held[each] for each in request.indices.tolist()}
                    request = portable(request)._replace(records=records)
                requests.append(((number, index), request))
            yield from requests
            number = max(number + 1, self._open)  # Steps may have passed without this rank.
