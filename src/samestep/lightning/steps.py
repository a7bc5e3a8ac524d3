"""The training loader: one of Lightning's batches stands for one whole step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from samestep.data.batches import map_leaves, to_device
from samestep.data.feed import Feed
from samestep.data.history import History
from samestep.data.plan import digest, membership
from samestep.data.planned import PlannedStep
from samestep.data.prefetch import Workers
from samestep.data.step_input import MicroBatch
from samestep.distributed.communicator import Communicator
from samestep.engine.layout import make_feed
from samestep.errors import InputError, raised_on_all_ranks
from samestep.integrations.streams import open_streams
from samestep.lightning import compat, upstream
from samestep.lightning.clock import Clock
from samestep.lightning.loaders import (
    LoaderSource,
    Notify,
    Options,
    StandIn,
    has_own_batches,
    limits,
    make_plan,
    make_stream_plan,
)
from samestep.lightning.refusals import is_users, refuse_accumulation
from samestep.modules.wrappers import Modules
from samestep.noise import kernels
from samestep.noise.draws import Draws
from samestep.noise.rules import Rules
from samestep.rng.generators import RandomState, seed_host


class LightningStepInput(PlannedStep):
    """This rank's micro-batches of a step. Lightning itself brings the first to the device."""

    def __init__(
        self, feed: Feed, number: int, trainer: Any, place: int, *, copies: bool = False
    ) -> None:
        """With `copies`, a further pass need not load the batches anew."""
        super().__init__(feed, number, 0, f"step {trainer.global_step + 1}")
        self._copies = copies
        self.visits = 0
        """How often the micro-batches were run."""
        self.rows = len(feed.step(number).samples.indices)
        self.starts_epoch = place == 0
        self.call = MicroBatch(0, None)
        """That of the latest batch. The audit's are fillers, since they too must leave no trace."""
        self.before_pass: Callable[[], None] = lambda: None
        self._trainer = trainer
        self._passes = 0
        self._first: Any = None
        self._marks: list[Any] = []
        self._generators: RandomState | None = None

    @property
    def calls(self) -> list[MicroBatch]:
        return self.feed.step(self.number).calls

    @property
    def is_one_piece(self) -> bool:
        """Whether the step is a single micro-batch on a single process."""
        return self.feed.layout.processes == 1 and len(self.calls) == 1

    def on_host(self, index: int) -> Any:
        """A call's batch, with the generators ready for it."""
        feed = self.feed
        if self.calls:
            call, batch = self.calls[index], feed.batch(self.number, index)
            if self._copies:
                batch = to_device(batch, torch.device("cpu"))
        else:
            # Lightning's hooks need a batch on this rank too. It is not trained on.
            cut = feed.step(self.number)
            call = MicroBatch(*(piece := cut.shares[0][0]))
            batch = feed.source.load(cut.request(piece.positions, feed.plan.seed))
        self.seed_model(call)
        if self.draws is not None:
            kernels.install()
        return batch

    def transferring(self) -> AbstractContextManager[Any]:
        """Wraps a transfer hook, which may draw noise for the latest batch."""
        return nullcontext() if self.draws is None or self.is_audited else self.draws

    def take_rules(self, rules: Rules) -> None:
        if self.feed.take_rules(rules) or (self.draws is not None and self.draws.has_drawn):
            self._passes += 1  # The first batch has other noise than it should.
        elif self.draws is not None:
            self.draws.rules = rules
            self.draws.seed_host()

    def end(self) -> None:
        super().end()
        self.draws = None  # Validation batches pass the same hooks.

    def note_transferred(self, batch: Any) -> None:
        has_groups = (self.feed.plan.norm_group or self.rows) < self.rows  # They may be kept apart.
        if self._first is None and (has_groups or not self.is_one_piece):
            self._marks = _marks(batch)
        if self._first is None and self.draws is not None and _has_start_hook(self._trainer):
            self._generators = RandomState()

    def begin(self, first: Any) -> None:
        if self._marks and not self._passes and self._marks != _marks(first):
            raise InputError(
                "An `on_train_batch_start` hook changed the batch. It runs once a step and sees "
                "one micro-batch, so the others would stay as they are. Make the change in "
                "`on_after_batch_transfer`, which sees them all."
            )
        self._first = first
        if self._generators is not None:
            self._generators.restore()  # The other micro-batches follow no such hook.

    def set_first_aside(self) -> None:
        """Its noise goes on from the generators' state, which other code is about to change."""
        self._passes += 1

    def _micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        if self._passes and not self._copies:
            # The module may have changed its batches. Most runs seldom get here, and never copy.
            self._copies = True
            self.feed.close()
            self.feed.release(self.feed.plan.steps)
        self._passes, self.visits = self._passes + 1, self.visits + 1
        self.before_pass()
        for index, call in enumerate(self.calls):
            self.call = call
            if index == 0 and self._passes == 1:
                yield call, self._first
            else:
                yield call, self._transferred(index)

    def _transferred(self, index: int) -> Any:
        """In Lightning all updates of a step see one batch, so the hooks draw as for the first."""
        update, self.update = self.update, 0
        try:
            batch = compat.transferred(self._trainer, self.on_host(index))
        finally:
            self.update = update
        if update:
            self.seed_model(self.call)
        return batch

    def keep_groups_apart(self) -> None:
        super().keep_groups_apart()
        self._passes += 1  # The batch that Lightning brought belongs to the old cut.

    def on_device(self, batch: Any, rows: int) -> Any:
        self.call = MicroBatch(0, np.arange(rows), is_filler=True)
        batch, trial = to_device(batch, torch.device("cpu")), Draws.current()
        if not (self.update and trial):
            return compat.transferred(self._trainer, batch)
        # The hooks' draws belong to the first update, which has found their rules.
        with Draws(self.feed.source.rules, trial.rows._replace(update=0)) as draws:
            draws.placement = trial.placement
            batch = compat.transferred(self._trainer, batch)
        seed_host(trial.step_key)
        return batch

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """A module may also write to its loggers directly."""
        trainer, loggers = self._trainer, self._trainer.loggers
        dummy = compat.module_of(trainer, "loggers.logger").DummyLogger
        trainer.loggers = [dummy() for _ in loggers]
        try:
            with super().auditing():
                yield
        finally:
            trainer.loggers = loggers


def _has_start_hook(trainer: Any) -> bool:
    owners = (trainer.lightning_module, *trainer.callbacks)
    return any(is_users(each.on_train_batch_start) for each in owners)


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
        self,
        loader: Any,
        trainer: Any,
        options: Options,
        history: History,
        comm: Communicator,
        notify: Notify,
    ) -> None:
        super().__init__(loader)
        source, modules = LoaderSource(loader, "training"), Modules([trainer.lightning_module])
        if source.is_streamed:
            plan = make_stream_plan(loader, options, trainer)
            # The length that Lightning would warn of is this stand-in's, and it is exact.
            warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")
        else:
            plan = make_plan(loader, source.size, options, trainer.max_epochs, notify)
        plan, reader = open_streams(plan, source, comm)
        self.identity = membership(plan) | {"limit_train_batches": trainer.limit_train_batches}
        own = limits(loader, options, plan.lengths)
        shared = self.identity, digest(plan.lengths), history.noise, options.packed
        answers = comm.exchange("the training loader", (shared, own))
        if any(other != shared for other, _ in answers):
            problem = "The ranks have different training datasets, lengths, seeds or keywords."
            fix = "Pass the whole dataset, which samestep shares out, and the same arguments."
            raise raised_on_all_ranks(InputError(f"{problem} {fix}"))
        agreed = answers[0][1]
        self.feed = make_feed(
            plan, source, agreed, comm, modules, Workers.of(loader), history, reader=reader
        )
        if has_own_batches(loader):
            notify(
                f"The training loader's {type(loader.batch_sampler).__name__} is replaced: steps "
                f"follow `batch_tokens={plan.ramp.plain}` and `shuffle={plan.shuffle}` over "
                f"the whole dataset, with `micro_tokens={agreed.micro_tokens}` and "
                f"`micro_batch={agreed.micro_batch}`."
            )
        self.sampler = Clock(trainer, plan)
        self.step: LightningStepInput | None = None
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
            feed.end_step(number - 1)
            feed.begin_step(number)
            is_manual = not self._trainer.lightning_module.automatic_optimization
            repeats = is_manual or (self.step is not None and self.step.visits > 1)
            self.step = LightningStepInput(feed, number, self._trainer, place, copies=repeats)
            done = self._trainer.global_step
            yield self.step.on_host(0)
            upstream.require_one_step(self._trainer, done)

    def close(self) -> None:
        self.feed.end()
        self.feed.release(self.feed.plan.steps)
        self.step = None
