"""Runs validation and test steps, and reduces what they log and return."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from samestep.data.history import History
from samestep.data.prefetch import Workers
from samestep.data.source import Source
from samestep.distributed.communicator import Communicator
from samestep.engine.experts import Experts
from samestep.engine.findings import COUPLED
from samestep.engine.packing import evaluates_alone
from samestep.errors import InputError
from samestep.integrations.counts import as_number
from samestep.lightning import compat
from samestep.lightning.counting import Counter
from samestep.lightning.loaders import (
    Notify,
    Options,
)
from samestep.lightning.logs import Tally
from samestep.lightning.scopes import Scopes
from samestep.lightning.supplied import SuppliedStep, stand_in
from samestep.lightning.validation_loaders import EvaluationLoader, Fetched
from samestep.losses.balance import WithBalance
from samestep.losses.terms import Collect, Joint, Loss, Mean, Term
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
        loss: Loss | None,
        accept: Collection[str],
    ) -> None:
        self._count = count
        self.comm = comm
        self.seed = options.run_seed
        self.notify = notify
        self.fetched: list[Fetched] = []
        """The batches that were loaded since the last step."""
        self.ends_early = False
        """Whether the latest batch's loader gives other ranks one more than this one."""
        self.between_batches: Callable[[], None] = lambda: None
        self.loaders: WeakSet[EvaluationLoader] = WeakSet()
        self.draws: Draws | None = None
        """Those of the latest batch."""
        self._loss = loss
        self._keeps_groups = COUPLED not in accept
        self._supplied: SuppliedStep | None = None
        self._prefix = ""
        self._experts, self._modules = Experts(is_accepted=True), Modules([])
        self._history = history
        self._module = module
        self._tally: Tally | None = None
        self._options = options
        self._limit: int | float = 1.0

    @property
    def keys_by_sample(self) -> bool:
        return self._history.noise == "sample"

    def takes_one_at_a_time(self, source: Source, workers: Workers) -> bool:
        modules = Modules([self._module])
        return evaluates_alone(source, workers, modules, packed=self._options.packed)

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

    @property
    def most_samples(self) -> int | None:
        """As many as `limit` steps hold, if it is a whole number."""
        return self._limit * self._options.step_samples if isinstance(self._limit, int) else None

    def limited(self, batches: list[list[int]]) -> list[list[int]]:
        """Only the first samples: a fraction of all, or `most_samples`."""
        indices = sorted({index for batch in batches for index in batch})
        wanted = self.most_samples or max(1, int(round(self._limit * len(indices), 6)))
        kept = set(indices[:wanted])
        return [own for batch in batches if (own := [index for index in batch if index in kept])]

    def grouped(self, batches: list[list[int]]) -> list[list[int]] | None:
        """Groups of a step's size, for a module's own step that may compute a `Joint`'s loss."""
        if not isinstance(self._loss, Joint) or self._is_supplied or not self._keeps_groups:
            return None
        indices = sorted(index for batch in batches for index in batch)
        size = self._options.step_samples
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    @property
    def _is_supplied(self) -> bool:
        """Whether the strategy's `loss` takes the place of the step."""
        name = "test_step" if self._module.trainer.testing else "validation_step"
        return getattr(self._module, name) is stand_in

    def step(self, run: Callable[..., Any], lengths: list[Any], batch: Any, *args: Any) -> Any:
        """`lengths` holds how many batches this rank takes from each loader."""
        if len(self.fetched) != 1:
            raise InputError(
                "Several evaluation loaders are combined into one batch, which would repeat or "
                'drop samples. Pass a list of loaders, or a CombinedLoader in "sequential" mode.'
            )
        fetched = self.fetched.pop()
        if fetched.is_on_all_ranks:
            self.between_batches()
        if self._tally is None or fetched.place == 0:
            self._tally = self._begin_loader()
        tally, output = self._tally, None
        run = self._supplied.run if self._supplied else run
        tally.may_sync = fetched.is_on_all_ranks
        if fetched.is_filler:
            self._run_without_trace(tally, run, batch, *args)
        else:
            with tally.listening():
                output = self._run(tally, fetched.indices, run, batch, *args)
        if fetched.place + 1 == lengths[args[-1] if len(lengths) > 1 else 0]:
            if self.ends_early and Modules([self._module]).sharded:
                # Other ranks have one more batch, for which they gather this rank's shards.
                self._run_without_trace(tally, run, batch, *args)
            self._end_loader(tally)
        return output

    def _begin_loader(self) -> Tally:
        module, count = self._module, self._count
        tally = Tally(module, self.comm, self.notify, training=False, has_count=count.is_given)
        tally.doubts_losses = count.differs_from_terms
        self._prefix = "test_" if module.trainer.testing else "val_"
        self._modules = Modules([module])
        self._supplied = None
        if self._loss is not None and self._is_supplied:
            self._supplied = SuppliedStep(self._loss, module.trainer, self.comm, self._options)
        return tally

    def _run(self, tally: Tally, indices: list[int], run: Any, batch: Any, *args: Any) -> Any:
        count = tally.metrics.count = as_number(self._count(batch, len(indices)))
        with self.draws or nullcontext(), self._experts.balancing(self._modules):
            output = run(batch, *args)
        if self._supplied and isinstance(self._loss, Joint):
            self._supplied.keep(output, indices)
            tally.end_batch(count, len(indices), None)
            return None
        named = dict(output) if isinstance(output, Mapping) else {"loss": output}
        if any(isinstance(each, Collect | Joint) for each in named.values()) and not self._supplied:
            raise InputError(
                "An evaluation step returned a `Collect` or a `Joint`, but Lightning has no place "
                "for its result. Keep rows yourself and call `self.all_gather` when the epoch "
                "ends. The strategy evaluates its own `loss` if the module has no such step."
            )
        loss = named.get("loss")
        if not isinstance(loss, Term) and not tally.has_terms:
            self._count.note_plain_loss(batch)
        if isinstance(loss, WithBalance if self._supplied is None else Tensor):
            loss = Mean.from_mean(loss, count)
        tally.log_returned(named | {"loss": loss} if self._supplied else named, self._prefix)
        # With no `count`, a `batch_size` is all that says what a plain loss is a mean of.
        is_known = self._count.is_given or isinstance(loss, Term)
        tally.end_batch(count, len(indices), loss if is_known else None)
        return output

    def _run_without_trace(self, tally: Tally, run: Any, *args: Any) -> None:
        tally.is_muted = True
        with Snapshot(Modules([self._module]), thorough=True).undoing(), tally.listening():
            run(*args)
        tally.unmute()

    def _end_loader(self, tally: Tally) -> None:
        if self._supplied:
            self._supplied.combine(tally, f"{self._prefix}loss")
        for name, entry, value, _ in tally.gather("the end of an evaluation loader"):
            how = entry.how._replace(on_step=False)
            if entry.how.on_step:
                tally.send(f"{name}_epoch", how, float(value), 1)
                how = how._replace(logger=False, prog_bar=False)  # For `monitor` alone.
            tally.send(name, how, float(value), 1)
