"""Turns dataset indices into a collated batch, with keyed randomness."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from samestep.arguments import Integers
from samestep.data.batches import stack
from samestep.data.pack import Packer
from samestep.data.packing import Packing
from samestep.errors import InputError
from samestep.noise import kernels
from samestep.noise.draws import Draws, Rows
from samestep.noise.evaluating import Evaluated, evaluation_rows
from samestep.noise.placement import Placement
from samestep.noise.report import Report
from samestep.noise.rules import Rules
from samestep.rng import seeds
from samestep.rng.generators import DrawDetector, seed_all
from samestep.rng.keys import Keys, Purpose

Collate = Callable[[list[Any]], Any]
OnRead = Callable[[Any, "Request", list[Any] | None], None]
"""Takes the dataset, a request, and its samples before `collate`; None for a `TensorDataset`'s."""

EVALUATION = 0
"""The `step` of an evaluation's requests."""

_new_hook: ContextVar[Callable[[], OnRead | None] | None] = ContextVar("new_hook", default=None)


class Request(NamedTuple):
    """All that it takes to load one micro-batch, in any process."""

    indices: Integers
    sample_keys: Callable[[], Keys]
    """Called only for a dataset that draws random numbers."""
    collate_key: int
    rows: Rows | None = None
    """What keys the noise of `collate`, if that is keyed by sample."""
    records: dict[int, Any] | None = None
    """Those of a stream, for a worker, whose copy of the dataset is older than they are."""
    step: int | None = None
    """None if it is for neither training nor an evaluation, as the audit's are."""
    positions: Integers | None = None
    """The samples' places in that step."""


class Collated(NamedTuple):
    """A batch whose `collate` drew noise, or shared rows among samples."""

    batch: Any
    report: Report | None
    placement: Placement | None


def evaluation_request(seed: int, indices: Integers, *, keys_by_sample: bool) -> Request:
    sample_keys = partial(seeds.evaluation_samples, seed, indices)
    rows = evaluation_rows(seed, Purpose.COLLATE, indices) if keys_by_sample else None
    collate_key = seeds.evaluation_collate(seed, int(indices[0]))
    return Request(indices, sample_keys, collate_key, rows, step=EVALUATION)


@contextmanager
def hooking(new_hook: Callable[[], OnRead | None]) -> Iterator[None]:
    """Each source that is made inside gets its `on_read` from that function."""
    before = _new_hook.get()
    _new_hook.set(new_hook)
    try:
        yield
    finally:
        _new_hook.set(before)  # Not by its token: a notebook's next cell has another context.


def seed_evaluation(seed: int, indices: Integers, *, keys_by_sample: bool) -> Draws | None:
    """Get the generators ready for a batch. Its function is to run inside what this returns."""
    seed_all(seeds.evaluation_model(seed, int(indices[0])))
    return Evaluated(evaluation_rows(seed, Purpose.MODEL, indices)) if keys_by_sample else None


def dataset_size(dataset: Any) -> int:
    """The length of a dataset that can be read by index."""
    if isinstance(dataset, DataLoader) or hasattr(dataset, "batch_sampler"):
        raise InputError(
            "A DataLoader was passed where a dataset belongs. samestep forms the batches itself: "
            "pass `loader.dataset`, and its collate function as `collate`."
        )
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise InputError(
            f"Iterable datasets are not supported here, and this {type(dataset).__name__} cannot "
            "be read by index. Pass one with `__len__` and `__getitem__`, such as `list(dataset)`."
        )
    if len(dataset) == 0:
        raise InputError("The dataset is empty. Check its path, split and filters.")
    return len(dataset)


class Source:
    """A dataset with its collate function. Loading reseeds the global generators."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        if collate is not None and not callable(collate):
            raise InputError(f"`collate` is {collate!r:.60}. Pass a function of a list of samples.")
        self.dataset = dataset
        self.collate = None if collate is default_collate else collate
        self.rules = Rules()
        """Of all the run's draws. They are here because workers get a copy of the source."""
        self.packing: Packing | None = None
        self.on_read: OnRead | None = new_hook() if (new_hook := _new_hook.get()) else None
        """It is called where the samples are loaded, which may be in a worker."""
        self._draws = False

    def load(self, request: Request) -> Any:
        is_table = type(self.dataset) is TensorDataset and self.collate is None
        samples: Any = None if is_table else self.samples(request)
        if self.on_read:
            self.on_read(self.dataset, request, samples)
        if is_table:
            rows = torch.from_numpy(request.indices)
            return [
                tensor.index_select(0, rows.to(tensor.device)) for tensor in self.dataset.tensors
            ]
        if self.collate is not None:
            seed_all(request.collate_key)
            with Packer(self.packing, len(request.indices)) as packer:
                return self._collated(self.collate, samples, request.rows, packer)
        try:
            return stack(samples)
        except (RuntimeError, TypeError, ValueError) as error:
            error.add_note("If the samples differ in size, pass a `collate` that pads them.")
            raise

    def _collated(self, collate: Collate, samples: Any, rows: Rows | None, packer: Packer) -> Any:
        if rows is None:
            return collate(samples)
        if rows.purpose == Purpose.EVALUATION:
            with Evaluated(rows):
                return collate(samples)
        kernels.install()
        with Draws(self.rules, rows) as draws:
            batch = collate(samples)
        found = draws.report(looks_at_generators=True), packer.placement
        return Collated(batch, *found) if any(found) and batch is not None else batch

    def samples(self, request: Request) -> list[Any]:
        indices = request.indices.tolist()
        if request.records is not None:
            self.dataset.records = request.records
        if not self._draws:
            # Seeding for every sample can cost more than loading it, so wait for a first draw.
            detector = DrawDetector()
            samples = self._read(indices)
            self._draws = detector.saw_draws()
            if not self._draws:
                return samples
        samples = []
        for index, key in zip(indices, request.sample_keys().tolist(), strict=True):
            seed_all(key)
            alone = self._read([index])
            if not isinstance(alone, Sequence) or len(alone) != 1:
                raise InputError(
                    "`__getitems__` draws random numbers and does not return a list of samples, "
                    "so a sample's noise would depend on its micro-batch. Return such a list."
                )
            samples.append(alone[0])
        return samples

    def _read(self, indices: list[int]) -> list[Any]:
        if read_many := getattr(self.dataset, "__getitems__", None):
            samples: list[Any] = read_many(indices)
            return samples
        return [self.dataset[index] for index in indices]
