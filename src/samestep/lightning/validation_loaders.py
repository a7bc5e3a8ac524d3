"""Validation and test loaders that give each sample to one rank, once."""

from collections.abc import Iterator
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from samestep.data.prefetch import Prefetcher, Workers
from samestep.data.source import Request, evaluation_request, seed_evaluation
from samestep.devices.accelerator import has_streams
from samestep.errors import InputError, raised_on_all_ranks
from samestep.integrations.plans import is_shuffled
from samestep.integrations.streams import held_loader
from samestep.lightning.loaders import (
    LoaderSource,
    StandIn,
    has_own_batches,
)

if TYPE_CHECKING:
    from samestep.lightning.validation import Evaluations


class Fetched(NamedTuple):
    place: int
    indices: list[int]
    is_on_all_ranks: bool
    """Whether every rank has a batch at this place."""
    is_filler: bool
    """Whether it repeats another rank's, since Lightning needs a batch on each."""


class EvaluationLoader(StandIn):
    """This rank's part of a loader's batches, with no padding."""

    def __init__(self, loader: Any, evaluations: "Evaluations") -> None:
        source, comm = LoaderSource(loader, "evaluation"), evaluations.comm
        if source.is_streamed:
            most = evaluations.most_samples
            loader = held_loader(loader, loader.dataset, loader.batch_size, comm, most)
            source.dataset, source.size = loader.dataset, len(loader.dataset)
        super().__init__(loader)
        batches = evaluations.limited(_all_batches(loader, source.size, evaluations))
        groups = evaluations.grouped(batches)
        if not groups and evaluations.takes_one_at_a_time(source, Workers.of(loader)):
            batches = [[index] for batch in batches for index in batch]
        batches = groups or _evened(batches, comm.size)
        self._is_filler = comm.rank >= len(batches)
        if groups:
            batches = batches + batches[-1:] * (comm.size - len(batches))
        if len(batches) < comm.size:
            problem = f"An evaluation loader has {len(batches)} sample(s) for {comm.size} ranks"
            raise raised_on_all_ranks(
                InputError(f"{problem}, but Lightning needs a batch on each. Use fewer.")
            )
        evaluations.loaders.add(self)
        self._evaluations = evaluations
        self._batches = batches[comm.rank :: comm.size]
        self._shared = len(batches) // comm.size
        """How many batches every rank has."""
        self._ends_early = len(self._batches) * comm.size < len(batches)
        self._source = source
        self._stream: Prefetcher | None = None
        self._is_midway = False

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        evaluations, loader = self._evaluations, self._loader
        if self._is_midway:
            self.close()
        if self._stream is None:
            order = cycle(self._batches) if loader.persistent_workers else self._batches
            requests = ((None, self._request(indices)) for indices in order)
            pin = loader.pin_memory and has_streams(evaluations.device)
            self._stream = Prefetcher(self._source, requests, Workers.of(loader), pin)
        stream = self._stream
        for place, indices in enumerate(self._batches):
            self._is_midway = True
            _, batch = next(stream)
            self._is_midway = place + 1 < len(self)
            if not (self._is_midway or loader.persistent_workers):
                self.close()
            evaluations.fetched.append(
                Fetched(place, indices, place < self._shared, self._is_filler)
            )
            evaluations.ends_early = self._ends_early
            evaluations.draws = seed_evaluation(
                evaluations.seed, np.array(indices), keys_by_sample=evaluations.keys_by_sample
            )
            yield batch

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None

    def _request(self, batch: list[int]) -> Request:
        own, indices = self._evaluations, np.array(batch, np.int64)
        return evaluation_request(own.seed, indices, keys_by_sample=own.keys_by_sample)


def _all_batches(loader: Any, size: int, evaluations: "Evaluations") -> list[list[int]]:
    """The batches of the whole evaluation, the same on every rank."""
    comm, sampler = evaluations.comm, loader.batch_sampler
    if len(set(comm.exchange("an evaluation loader", size))) > 1:
        problem = "The ranks have evaluation datasets of different sizes."
        raise raised_on_all_ranks(
            InputError(f"{problem} Pass the whole one on each; samestep shares it out.")
        )
    if not has_own_batches(loader):
        order = sampler.sampler if is_shuffled(sampler, size) is None else range(size)
        if sampler.drop_last:
            evaluations.notify(
                "An evaluation loader has `drop_last=True`, which would leave out other samples "
                "for each batch size. All samples are evaluated; remove it to silence this."
            )
        sampler = type(sampler)(order, sampler.batch_size, drop_last=False)
    own = [list(map(int, batch)) for batch in sampler]
    # A sampler may give every rank the whole dataset, or a padded shard of it.
    batches: list[list[int]] = []
    seen: set[int] = set()
    for theirs in comm.exchange("an evaluation loader's batches", own):
        new = [[index for index in batch if index not in seen] for batch in theirs]
        batches += filter(None, new)
        seen.update(index for batch in new for index in batch)
    return batches


def _evened(batches: list[list[int]], ranks: int) -> list[list[int]]:
    """Halve the largest batches until all ranks get equally many, if that can be done."""
    batches = list(batches)
    while len(batches) % ranks:
        place = max(range(len(batches)), key=lambda at: (len(batches[at]), at))
        if not (half := len(batches[place]) // 2):
            break
        batches[place : place + 1] = batches[place][:half], batches[place][half:]
    return batches
