"""Which samples each DataLoader delivers, and which micro-batch consumes them.

This is also where a run is fed the reference's samples. They are exchanged after `__getitem__`
and before `collate_fn`, so the exchange covers any sampler, sharding and augmentation.
"""

import operator
import pickle
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset, _utils, dataloader, get_worker_info

from ..events import SAMPLES_CAP, Delivery, Exhausted, Sweep
from .generators import fingerprint, generators_of, global_generators
from .journal import Journal, digest
from .patching import Call, wrap
from .provenance import Provenance
from .sketch import address, freeze, tensors_in

_ENVELOPE = "__samestep_check__"


@dataclass(eq=False)
class _Stream:
    """A DataLoader."""

    name: str
    sweep: int = 0
    delivered: int = 0
    batches: int | None = None
    consumed: int = 0
    finished: bool = False
    trains: bool = False
    held_out: bool = False
    traceable: bool = False
    """Whether its tensors have been seen to reach the model as they are."""


@dataclass(eq=False)
class Batch:
    serial: int
    stream: _Stream
    keys: list[str]
    samples: list[bytes | None]
    tensors: list[tuple["weakref.ref[torch.Tensor]", int | None]] = field(default_factory=list)
    evaluated: bool = False

    def holds(self, addresses: set[int | None]) -> bool:
        # A freed tensor's address may belong to another by now.
        return any(at and at in addresses and alive() is not None for alive, at in self.tensors)


class _Thread(threading.local):
    """A script may prefetch in one thread while it trains in another."""

    loading = 0
    collating: list[str] | None = None
    fetched: dict[str, Any] | None = None


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, AttributeError):
        return None


def _indices(indices: Any) -> list[int] | None:
    try:
        return [operator.index(index) for index in indices]
    except TypeError:
        return None


class Loaders:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._streams: weakref.WeakKeyDictionary[Any, _Stream] = weakref.WeakKeyDictionary()
        self._per_line: Counter[str | None] = Counter()
        self._roles: dict[object, tuple[Call, _Stream]] = {}
        self._datasets: dict[object, Any] = {}
        self._pending: list[Batch] = []
        self._thread, self._lock = _Thread(), threading.Lock()
        self._serial = self._consumed_serial = self._stored = 0
        self.last: list[Batch] = []
        self.shuffled = self.generated = False
        self.drew_at: str | None = None
        self.seeded_at: str | None = None
        self._provenance = Provenance(journal)
        self.after_loading: list[Call] = []
        wrap(_utils.fetch._MapDatasetFetcher, "fetch", self._fetch)
        wrap(_utils.fetch._IterableDatasetFetcher, "fetch", self._fetch)
        wrap(dataloader.DataLoader, "__iter__", self._iterate)
        wrap(
            dataloader._BaseDataLoaderIter, "__next__", self._next, always=True
        )  # Opens envelopes.

    @property
    def loading(self) -> bool:
        return self._thread.loading > 0

    @property
    def collating(self) -> list[str] | None:
        return self._thread.collating

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self._thread.loading += 1
        try:
            yield
        finally:
            self._thread.loading -= 1
            for hook in self.after_loading:
                hook()

    def _collate(self, collate: Call, samples: Any, keys: list[str]) -> Any:
        self._thread.collating = keys
        try:
            return collate(samples)
        finally:
            self._thread.collating = None

    def _fetch(self, original: Call, fetcher: Any, indices: Any) -> Any:
        """Runs in a worker if there are any, so what it sees travels with the batch."""
        collate = fetcher.collate_fn
        samples: list[bytes | None] = []
        if not hasattr(fetcher, "samestep_generators"):
            fetcher.samestep_generators = generators_of(fetcher.dataset, collate)
        generators = [*global_generators()[:3], *fetcher.samestep_generators]
        before, seed = [fingerprint(g) for g in generators], torch.initial_seed()

        def spy(data: Any) -> Any:
            if not (fetcher.auto_collation and isinstance(data, list)):
                return collate(data)
            samples.extend(freeze(sample) for sample in data)
            return self._collate(collate, data, [digest(sample or b"") for sample in samples])

        fetcher.collate_fn = spy
        self.generated, self.drew_at, self.seeded_at = False, None, None  # Forget the sampler's.
        self._thread.loading += 1
        try:
            batch = original(fetcher, indices)
        finally:
            fetcher.collate_fn = collate
            self._thread.loading -= 1
        after = [fingerprint(g) for g in generators]
        draws = [new for old, new in zip(before, after, strict=True) if old != new]
        if before[0] != after[0] and seed == torch.initial_seed():
            draws.append("from " + before[0])  # Equal streams part when samples differ in size.
        worker = get_worker_info()
        notes = {
            "indices": _indices(indices) if fetcher.auto_collation else None,
            "samples": samples if all(samples) else [],
            "draws": draws if isinstance(fetcher, _utils.fetch._MapDatasetFetcher) else [],
            "worker": worker.id if worker else None,
            "shuffled": self.shuffled,
            "generated": self.generated,
            "drew_at": self.drew_at,
            "seeded_at": self.seeded_at,
        }
        self.shuffled = False
        if worker:
            return {_ENVELOPE: pickle.dumps(notes), "batch": batch}
        self._thread.fetched = notes
        return batch

    def _stream_for(self, loader: Any, where: str | None) -> _Stream:
        """A loader that is built anew each epoch carries on the stream of the one it replaces."""
        role = (where, id(loader.dataset), type(loader.sampler), torch.is_grad_enabled())
        earlier, stream = self._roles.get(role, (None, None))
        if stream is None or (earlier and earlier() is not None) or not stream.finished:
            self._per_line[where] += 1
            stream = _Stream(f"{where}#{self._per_line[where]}")
        self._roles[role] = (weakref.ref(loader), stream)
        # Held, so that its id is not reused; but not for ever, as datasets may be rebuilt too.
        self._datasets[role] = loader.dataset
        if len(self._roles) > 8:
            oldest = next(iter(self._roles))
            del self._roles[oldest], self._datasets[oldest]
        return stream

    def _iterate(self, original: Call, loader: Any) -> Any:
        if self.loading:
            return original(loader)  # A loader inside a dataset.
        where = self._journal.line()
        if loader not in self._streams:
            self._streams[loader] = self._stream_for(loader, where)
        stream = self._streams[loader]
        if not (stream.finished and stream.trains):
            self._forget(lambda batch: batch.stream is stream)
        stream.sweep, stream.delivered, stream.finished = stream.sweep + 1, 0, False
        sampler = getattr(loader.batch_sampler, "sampler", None)
        sizes = _length(loader.dataset), _length(loader.batch_sampler), _length(sampler)
        stream.batches = sizes[1] or _length(loader)
        sweep = Sweep(stream.name, stream.sweep, where, *sizes)
        sweep.built, sweep.sharded_at, sweep.yields_at = self._provenance.lines(loader)
        sweep.iterable, sweep.drops = isinstance(loader.dataset, IterableDataset), loader.drop_last
        self._journal.emit(sweep)
        with self._loading():
            iterator = original(loader)
        iterator.samestep_stream = stream
        return iterator

    def _next(self, original: Call, iterator: Any) -> Any:
        stream = getattr(iterator, "samestep_stream", None)
        with self._loading():
            try:
                batch = original(iterator)
            except StopIteration:
                if stream is not None and not stream.finished:
                    stream.finished = True
                    self._journal.emit(Exhausted(stream.name, stream.sweep))
                raise
            notes, self._thread.fetched = self._thread.fetched, None
            if isinstance(batch, dict) and _ENVELOPE in batch:
                notes, batch = pickle.loads(batch[_ENVELOPE]), batch["batch"]
            if stream is None or notes is None or not notes["samples"]:
                return batch
            return self._deliver(stream, batch, iterator._collate_fn, **notes)

    def _deliver(
        self, stream: _Stream, batch: Any, collate: Call, samples: list[Any], **notes: Any
    ) -> Any:
        journal = self._journal
        stream.delivered += 1
        self._serial += 1
        fed = contents = [digest(sample) for sample in samples]
        place = (stream.name, stream.sweep, stream.delivered)
        if keys := journal.settings.feed.get((journal.rank, *place)):
            stored = [pickle.loads((journal.store / f"{key}.sample").read_bytes()) for key in keys]
            batch, fed = self._collate(collate, stored, keys), keys
        journal.emit(Delivery(self._serial, *place, contents=contents, fed=fed, **notes))
        kept = samples if journal.settings.reference and journal.settings.controls else []
        tensors = [(weakref.ref(tensor), address(tensor)) for tensor in tensors_in(batch)]
        self._forget(lambda other: other.evaluated and other.stream is stream)
        with self._lock:
            self._pending.append(Batch(self._serial, stream, fed, kept, tensors))
        if len(self._pending) > max(256, 2 * journal.settings.accumulation):
            self._pending[-2].samples = []  # A pass that only counts must not fill the memory.
        return batch

    def _forget(self, done: Callable[[Batch], bool]) -> None:
        with self._lock:
            self._pending = [batch for batch in self._pending if not done(batch)]

    def trace(self, tensors: Sequence[torch.Tensor]) -> list[Batch]:
        """The batches that these tensors came from, unchanged or as views."""
        addresses = {address(tensor) for tensor in tensors}
        return [batch for batch in (*self.last, *self._pending) if batch.holds(addresses)]

    def mark_evaluated(self, by_trained_model: bool) -> bool:
        """Note a forward pass with no gradient; say if a loader other than training's fed it."""
        if not self._pending or self._pending[-1].stream.trains:
            return False
        for batch in self._pending:
            batch.evaluated |= batch.stream is self._pending[-1].stream
        stream = self._pending[-1].stream
        stream.held_out |= by_trained_model and stream.delivered > 1
        return bool(self.last)

    def upcoming(self) -> list[Batch]:
        """The batches that a micro-batch starting now is most likely made of."""
        heads: dict[_Stream, Batch] = {}
        for batch in self._pending:
            stream = batch.stream
            new = batch.serial > self._consumed_serial and not (batch.evaluated or stream.finished)
            if stream.trains or new:
                heads.setdefault(stream, batch)
        if not heads and self._pending and all(batch.stream.finished for batch in self.last):
            # A teacher may have seen a new loader's first batch, or the script kept them all.
            stream = self._pending[-1].stream
            if self._pending[-1].evaluated:
                plausible = not stream.finished and not stream.held_out
            else:
                line = stream.name.rpartition("#")[0]
                again = any(batch.stream.name.startswith(f"{line}#") for batch in self.last)
                plausible = again or not (self.last and stream.finished)
            if plausible:
                return [next(batch for batch in self._pending if batch.stream is stream)]
        return list(heads.values())

    @property
    def feeds_training(self) -> bool:
        """Whether the newest batch is one for training that has not been used yet."""
        return bool(self._pending) and (self._pending[-1].stream.trains or not self.last)

    @property
    def between_epochs(self) -> bool:
        return all(batch.stream.finished for batch in self.last) and not self.upcoming()

    def consume(self, traced: list[Batch]) -> list[Batch]:
        """Settle which new batches a micro-batch used; none if it used the last ones again."""
        for batch in traced:
            batch.stream.traceable = True
        new = [batch for batch in dict.fromkeys(traced) if batch in self._pending]
        if not traced:
            new = [batch for batch in self.upcoming() if not batch.stream.traceable]
        for batch in new:
            batch.stream.trains = True
            batch.stream.consumed += 1
            self._store(batch)
        self._forget(lambda batch: not batch.stream.trains or batch in new)
        for batch in self._pending:
            batch.evaluated = False
        self._consumed_serial = self._serial
        self.last = new or self.last
        return new or list(dict.fromkeys(traced))

    def epoch_steps(self) -> int | None:
        """How many updates an epoch takes, when asked at the first one."""
        stream = self.last[0].stream if self.last else None
        return -(-stream.batches // stream.consumed) if stream and stream.batches else None

    def epochs_done(self) -> int:
        stream = self.last[0].stream if self.last else None
        return stream.consumed // stream.batches if stream and stream.batches else 0

    def _store(self, batch: Batch) -> None:
        room = SAMPLES_CAP // self._journal.settings.processes
        for key, sample in zip(batch.keys, batch.samples, strict=False):
            path = self._journal.store / f"{key}.sample"
            size = max(len(sample or b""), 4096)
            if sample and self._stored + size <= room and not path.exists():
                self._stored += size
                path.write_bytes(sample)
        batch.samples = []
