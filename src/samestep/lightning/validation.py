"""Validation and test loaders that give each sample to one rank, once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from samestep.data.source import Request
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError, raised_on_all_ranks
from samestep.integrations.plans import is_shuffled
from samestep.lightning import compat
from samestep.lightning.counting import Counter, loss_of
from samestep.lightning.loaders import LoaderSource, Notify, Options, StandIn, has_own_batches
from samestep.lightning.logs import Tally
from samestep.lightning.scopes import Scopes
from samestep.rng.generators import seed_all
from samestep.rng.keys import Purpose, key, keys

_WORKER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class _Batches(Dataset[Any]):
    def __init__(self, source: LoaderSource, batches: list[list[int]], seed: int) -> None:
        self._source = source
        self._batches = batches
        self._seed = seed

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, place: int) -> Any:
        indices = np.array(self._batches[place], np.int64)
        sample_keys = partial(keys, key(self._seed, Purpose.EVALUATION, Purpose.SAMPLE), indices)
        collate_key = key(self._seed, Purpose.EVALUATION, Purpose.COLLATE, int(indices[0]))
        return self._source.load(Request(indices, sample_keys, collate_key))


def _as_it_is(batch: Any) -> Any:
    return batch


class Evaluations:
    """Runs the evaluation steps of a Trainer's call, and reduces what they log."""

    def __init__(
        self, module: Any, comm: Communicator, count: Counter, options: Options, notify: Notify
    ) -> None:
        self._count = count
        self.comm = comm
        self.seed = options.run_seed
        self.notify = notify
        self.fetched: list[tuple[int, int]] = []
        """The place and rows of each batch that was loaded since the last step."""
        self._module = module
        self._tally: Tally | None = None
        self._options = options
        self._limit: int | float = 1.0

    def attach(self, trainer: Any, undo: ExitStack) -> None:
        loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
        self.in_fit, *_ = [Scopes(trainer, loop, undo) for loop in loops]
        for loop in loops:
            limit = "limit_test_batches" if loop is trainer.test_loop else "limit_val_batches"
            compat.process_loaders(loop, partial(EvaluationLoader, evaluations=self), undo)
            compat.wrap(loop, "setup_data", partial(self._set_up, trainer, limit), undo)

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
        place, rows = self.fetched.pop()
        if self._tally is None or place == 0:
            self._tally = Tally(self._module, self.comm, self.notify, training=False)
        tally, weight = self._tally, self._count(batch, rows)
        tally.metrics.count = weight
        with tally.listening():
            output = run(batch, *args)
            # With no `count`, a `batch_size` is all that says what this loss is a mean of.
            tally.end_batch(weight, rows, loss_of(output) if self._count.is_given else None)
        if place + 1 == lengths[args[-1] if len(lengths) > 1 else 0]:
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
        self._evaluations = evaluations
        self._batches = batches[comm.rank :: comm.size]
        self._stream = DataLoader(
            _Batches(source, self._batches, evaluations.seed),
            batch_size=None,
            collate_fn=_as_it_is,
            **{name: getattr(loader, name) for name in _WORKER_SETTINGS},
        )

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        seed = self._evaluations.seed
        for place, batch in enumerate(self._stream):
            indices = self._batches[place]
            self._evaluations.fetched.append((place, len(indices)))
            seed_all(key(seed, Purpose.EVALUATION, Purpose.MODEL, indices[0]))
            yield batch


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
