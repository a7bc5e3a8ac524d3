"""The training loader: one of Lightning's batches stands for one whole step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from samestep.data.batches import map_leaves
from samestep.data.feed import Feed
from samestep.data.plan import digest, membership
from samestep.data.planned import StepShare
from samestep.data.step_input import MicroBatch
from samestep.distributed.communicator import Communicator
from samestep.engine.layout import make_feed, make_layout
from samestep.errors import InputError, raised_on_all_ranks
from samestep.lightning import compat
from samestep.lightning.clock import Clock
from samestep.lightning.loaders import (
    LoaderSource,
    Notify,
    Options,
    StandIn,
    has_own_batches,
    limits,
    make_plan,
    unused_worker_settings,
)
from samestep.lightning.refusals import refuse_accumulation
from samestep.modules.wrappers import Modules
from samestep.rng.generators import seed_all
from samestep.rng.keys import Purpose, key


class Step(StepShare):
    """This rank's micro-batches of a step. Lightning itself brings the first to the device."""

    def __init__(self, feed: Feed, number: int, trainer: Any, place: int) -> None:
        super().__init__(feed, number, 0, "")
        self.label = f"step {trainer.global_step + 1}"
        self.plan = feed.plan
        self.number = number
        self.rows = len(feed.step(number).samples.indices)
        self.starts_epoch = place == 0
        self.call = MicroBatch(0, None)
        """The call whose batch was asked for last."""
        self.before_pass: Callable[[], None] = lambda: None
        self._trainer = trainer
        self._passes = 0
        self._first: Any = None
        self._marks: list[Any] = []

    @property
    def is_one_piece(self) -> bool:
        """Whether the step is a single micro-batch on a single process."""
        return self._feed.layout.processes == 1 and len(self.calls) == 1

    def on_host(self, index: int) -> Any:
        """A call's batch, with the generators ready for it."""
        feed, seed = self._feed, self.plan.seed
        if self.calls:
            positions, batch = self.calls[index].positions, feed.batch(self.number, index)
        else:
            # Lightning's hooks need a batch on this rank too. It is not trained on.
            cut = feed.step(self.number)
            positions = cut.shares[0][0].positions
            batch = feed.source.load(cut.request(positions, seed))
        assert positions is not None
        seed_all(key(seed, Purpose.MODEL, self.number, int(positions[0]), 0))
        return batch

    def note_transferred(self, batch: Any) -> None:
        if not self._passes and not self.is_one_piece:
            self._marks = _marks(batch)

    def begin(self, first: Any) -> None:
        if self._marks and not self._passes and self._marks != _marks(first):
            raise InputError(
                "An `on_train_batch_start` hook changed the batch. It runs once a step and sees "
                "one micro-batch, so the others would stay as they are. Make the change in "
                "`on_after_batch_transfer`, which sees them all."
            )
        self._first = first

    def start_pass(self) -> None:
        if self._passes:
            # The module may have changed its batches. Loading anew is rare; copying would not be.
            self._feed.close()
            self._feed.release(self.plan.steps)
        self._passes += 1
        self.before_pass()

    def batch(self, index: int) -> Any:
        self.call = self.calls[index]
        if index == 0 and self._passes == 1:
            return self._first
        return compat.transferred(self._trainer, self.on_host(index))

    def end(self) -> None:
        """Key what hooks draw from here on, alike on all ranks."""
        seed_all(key(self.plan.seed, Purpose.BODY, self.number, 1))


def _marks(batch: Any) -> list[tuple[int, int]]:
    """Something that differs once a tensor of the batch is replaced or written to."""
    marks: list[tuple[int, int]] = []

    def mark(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            marks.append((id(leaf), 0 if leaf.is_inference() else leaf._version))
        return leaf

    map_leaves(batch, mark)
    return marks


class StepLoader(StandIn):
    """Yields the first micro-batch of the step that `global_step` is at."""

    batch_sampler = None

    def __init__(
        self, loader: Any, trainer: Any, options: Options, comm: Communicator, notify: Notify
    ) -> None:
        super().__init__(loader)
        source, modules = LoaderSource(loader, "training"), Modules([trainer.lightning_module])
        plan = make_plan(loader, source.size, options, trainer.max_epochs, notify)
        self.identity = membership(plan) | {"limit_train_batches": trainer.limit_train_batches}
        own = limits(loader, options, plan.lengths)
        answers = comm.exchange("the training loader", (self.identity, digest(plan.lengths), own))
        if any(answer[:2] != answers[0][:2] for answer in answers):
            problem = "The ranks have different training datasets, lengths or seeds."
            fix = "Pass the whole dataset and one `seed` on every rank; samestep shares it out."
            raise raised_on_all_ranks(InputError(f"{problem} {fix}"))
        layout = make_layout(comm, modules, *answers[0][2], plan.lengths)
        if has_own_batches(loader):
            notify(
                f"The training loader's {type(loader.batch_sampler).__name__} is replaced: steps "
                f"follow `batch_tokens={plan.batch_tokens}` and `shuffle={plan.shuffle}` over "
                f"the whole dataset, with `micro_tokens={layout.micro_tokens}` and "
                f"`micro_batch={layout.micro_batch}`."
            )
        if unused := unused_worker_settings(loader):
            notify(f"The training loader's workers run with the default {' and '.join(unused)}.")
        self.feed = make_feed(plan, source, layout, comm, modules, loader.num_workers)
        self.sampler = Clock(trainer, plan)
        self.step: Step | None = None
        self._trainer = trainer

    def __len__(self) -> int:
        return self.sampler.planned(self.sampler.position()[0])

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning makes the iterator before it has restored a checkpoint.
        clock, feed = self.sampler, self.feed
        while True:
            refuse_accumulation(self._trainer)
            epoch, place = clock.position()
            number = clock.number(epoch, place)
            follows = self.step is not None and self.step.number + 1 == number
            if not follows or (place == 0 and feed.workers and not self._loader.persistent_workers):
                feed.close()  # New workers see what the epoch's hooks did to the dataset.
                feed.release(feed.plan.steps)
            if place == 0 or not follows:
                clock.enter_epoch(place)
            feed.release(number - 1)
            self.step = Step(feed, number, self._trainer, place)
            yield self.step.on_host(0)

    def close(self) -> None:
        self.feed.close()
        self.feed.release(self.feed.plan.steps)
        self.step = None
