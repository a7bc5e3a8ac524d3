"""Validation and test loaders that give each sample to one rank, once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import cycle
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from samestep.data.history import History
from samestep.data.prefetch import Prefetcher, Workers
from samestep.data.source import Request, evaluation_request, seed_evaluation
from samestep.devices.accelerator import has_streams
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError, raised_on_all_ranks
from samestep.integrations.counts import as_number
from samestep.integrations.plans import is_shuffled
from samestep.lightning import compat
from samestep.lightning.counting import Counter, loss_of
from samestep.lightning.loaders import (
    LoaderSource,
    Notify,
    Options,
    StandIn,
    has_own_batches,
)
from samestep.lightning.logs import Tally
from samestep.lightning.scopes import Scopes
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules
from samestep.noise.draws import Draws


class Evaluations:
    """Runs the evaluation steps of a Trainer's call, and reduces what they log."""

    def __init__(
        self,
        module: Any,
        comm: Communicator,
        count: Counter,
        options: Options,
        history: History,
        notify: Notify,
    ) -> None:
        self._count = count
        self.comm = comm
        self.seed = options.run_seed
        self.notify = notify
        self.fetched: list[tuple[int, int, bool]] = []
        """Of each batch loaded since the last step: its place, rows, and if all ranks have one."""
        self.ends_early = False
        """Whether the latest batch's loader gives other ranks one more than this one."""
        self.between_batches: Callable[[], None] = lambda: None
        self.loaders: WeakSet[EvaluationLoader] = WeakSet()
        self.draws: Draws | None = None
        """Those of the latest batch."""
        self._history = history
        self._module = module
        self._tally: Tally | None = None
        self._options = options
        self._limit: int | float = 1.0

    @property
    def keys_by_sample(self) -> bool:
        return self._history.noise == "sample"

    @property
    def device(self) -> torch.device:
        device: torch.device = self._module.trainer.strategy.root_device
        return device

    def attach(self, trainer: Any, undo: ExitStack) -> None:
        loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
        self.in_fit, *_ = [Scopes(trainer, loop, undo) for loop in loops]
        undo.callback(self._close_loaders)
        for loop in loops:
            limit = "limit_test_batches" if loop is trainer.test_loop else "limit_val_batches"
            compat.process_loaders(loop, partial(EvaluationLoader, evaluations=self), undo)
            compat.wrap(loop, "setup_data", partial(self._set_up, trainer, limit), undo)

    def _close_loaders(self) -> None:
        for loader in self.loaders:
            loader.close()

    def _set_up(self, trainer: Any, name: str, stock: Callable[[], None]) -> None:
        """Take the limit from Lightning, which would count each rank's batches."""
        with ExitStack() as undo:
            if getattr(trainer, name) and not trainer.fast_dev_run:
                self._limit = getattr(trainer, name)
                compat.replace(trainer, name, 1.0, undo)
            stock()

    def limited(self, batches: list[list[int]]) -> list[list[int]]:
        """Only the first samples: a fraction of all, or as many as `limit` steps hold."""
        indices, limit = sorted({index for batch in batches for index in batch}), self._limit
        if isinstance(limit, int):
            wanted = limit * self._options.step_samples
        else:
            wanted = max(1, int(round(limit * len(indices), 6)))
        kept = set(indices[:wanted])
        return [own for batch in batches if (own := [index for index in batch if index in kept])]

    def step(self, run: Callable[..., Any], lengths: list[Any], batch: Any, *args: Any) -> Any:
        """`lengths` holds how many batches this rank takes from each loader."""
        if len(self.fetched) != 1:
            raise InputError(
                "Several evaluation loaders are combined into one batch, which would repeat or "
                'drop samples. Pass a list of loaders, or a CombinedLoader in "sequential" mode.'
            )
        place, rows, is_on_all_ranks = self.fetched.pop()
        if is_on_all_ranks:
            self.between_batches()
        if self._tally is None or place == 0:
            self._tally = Tally(self._module, self.comm, self.notify, training=False)
        tally, weight = self._tally, as_number(self._count(batch, rows))
        tally.metrics.count, tally.may_sync = weight, is_on_all_ranks
        with tally.listening():
            with self.draws or nullcontext():
                output = run(batch, *args)
            # With no `count`, a `batch_size` is all that says what this loss is a mean of.
            tally.end_batch(weight, rows, loss_of(output) if self._count.is_given else None)
        if place + 1 == lengths[args[-1] if len(lengths) > 1 else 0]:
            if self.ends_early and (modules := Modules([self._module])).sharded:
                # Other ranks have one more batch, for which they gather this rank's shards.
                tally.is_muted = True
                with Snapshot(modules, thorough=True).undoing(), tally.listening():
                    run(batch, *args)
            for name, entry, value, _ in tally.gather("the end of an evaluation loader"):
                how = entry.how._replace(on_step=False)
                if entry.how.on_step:
                    tally.send(f"{name}_epoch", how, float(value), 1)
                    how = how._replace(logger=False, prog_bar=False)  # For `monitor` alone.
                tally.send(name, how, float(value), 1)
        return output


class EvaluationLoader(StandIn):
    """This rank's part of a loader's batches, with no padding."""

    def __init__(self, loader: Any, evaluations: Evaluations) -> None:
        super().__init__(loader)
        source, comm = LoaderSource(loader, "evaluation"), evaluations.comm
        batches = evaluations.limited(_all_batches(loader, source.size, evaluations))
        batches = _evened(batches, comm.size)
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
            evaluations.fetched.append((place, len(indices), place < self._shared))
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


def _all_batches(loader: Any, size: int, evaluations: Evaluations) -> list[list[int]]:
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
