"""The lines that made a loader and its parts, which frameworks later take apart and rebuild."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .journal import Journal
from .patching import Call, wrap


def _nested(value: Any, *names: str) -> Iterator[Any]:
    for _ in range(6):
        yield value
        inner = (getattr(value, "__dict__", {}).get(name) for name in names)
        if (value := next((each for each in inner if each is not None), None)) is None:
            return


class Provenance:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lines: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._by_dataset: dict[int, str] = {}
        wrap(DataLoader, "__init__", self._loader)
        wrap(DistributedSampler, "__init__", self._sampler)

    def _loader(self, original: Call, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if line := self._journal.caller():
            self._by_dataset[id(loader.dataset)] = line
        known = (self._by_dataset.get(id(each)) for each in _nested(loader.dataset, "dataset"))
        self._lines[loader] = next(filter(None, known), None) or self._journal.line()
        if line := self._lines[loader]:  # Lightning stands between the user's call and this one.
            self._by_dataset.setdefault(id(loader.dataset), line)

    def _sampler(self, original: Call, sampler: Any, *args: Any, **kwargs: Any) -> None:
        original(sampler, *args, **kwargs)
        self._lines[sampler] = self._journal.caller()

    def lines(self, loader: Any) -> tuple[str | None, str | None, str | None]:
        """Those of the loader, of a DistributedSampler, and of an iterable dataset's `__iter__`."""
        samplers = _nested(loader, "batch_sampler", "sampler")
        sharding = (self._lines.get(s) for s in samplers if isinstance(s, DistributedSampler))
        streams = (d for d in _nested(loader.dataset, "dataset") if isinstance(d, IterableDataset))
        yielding = (self._journal.line_of(type(stream).__iter__) for stream in streams)
        found = (next(filter(None, lines), None) for lines in (sharding, yielding))
        return self._lines.get(loader), next(found), next(found)
