"""Runs validation and test steps, and reduces what they log and return."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from samestep.data.history import History
from samestep.distributed.communicator import Communicator
from samestep.engine.experts import Experts
from samestep.errors import InputError
from samestep.integrations.counts import as_number
from samestep.lightning import compat
from samestep.lightning.counting import Counter, loss_of
from samestep.lightning.loaders import (
    Notify,
    Options,
)
from samestep.lightning.logs import Tally
from samestep.lightning.losses import log_combined, stand_in
from samestep.lightning.scopes import Scopes
from samestep.lightning.validation_loaders import EvaluationLoader
from samestep.losses.balance import WithBalance
from samestep.losses.rows import Encoded, assemble, checked_rows, combine
from samestep.losses.terms import Collect, Joint, Loss, Mean, Term, functions_of
from samestep.losses.totals import on_host
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules
from samestep.noise.draws import Draws
from samestep.rng import seeds
from samestep.rng.generators import seed_all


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
        self.loss: Loss | None = None
        """The strategy's, for a module that lacks an evaluation step."""
        self.indices: list[int] = []
        """Those of the latest batch's samples."""
        self._encoded: list[Encoded] = []
        self._experts, self._has_experts = Experts(is_accepted=True), False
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
            self._tally = Tally(
                self._module, self.comm, self.notify, training=False, has_count=self._count.is_given
            )
            self._encoded = []
            self._has_experts = self._experts.are_in(Modules([self._module]))
        is_test = self._module.trainer.testing
        prefix = "test_" if is_test else "val_"
        if (
            is_supplied := getattr(self._module, "test_step" if is_test else "validation_step")
            is stand_in
        ):
            run = self._run_loss
        tally, weight = self._tally, as_number(self._count(batch, rows))
        tally.metrics.count, tally.may_sync = weight, is_on_all_ranks
        with tally.listening():
            experts = self._experts.balancing(bool) if self._has_experts else nullcontext()
            with self.draws or nullcontext(), experts:
                output = run(batch, *args)
            if is_supplied and isinstance(self.loss, Joint):
                indices = np.array(self.indices)
                self._encoded.append(
                    Encoded(indices, list(map(on_host, checked_rows(output, indices))))
                )
            elif is_supplied and isinstance(loss := loss_of(output), Tensor):
                self._count.note_plain_loss(batch)
                tally.log_returned({"loss": Mean.from_mean(loss, weight)}, prefix)
            self._end_batch(tally, batch, output, prefix, weight, rows)
        if place + 1 == lengths[args[-1] if len(lengths) > 1 else 0]:
            if self.ends_early and (modules := Modules([self._module])).sharded:
                # Other ranks have one more batch, for which they gather this rank's shards.
                tally.is_muted = True
                with Snapshot(modules, thorough=True).undoing(), tally.listening():
                    run(batch, *args)
            if is_supplied and isinstance(self.loss, Joint):
                self._combine(self.loss, tally, f"{prefix}loss")
            for name, entry, value, _ in tally.gather("the end of an evaluation loader"):
                how = entry.how._replace(on_step=False)
                if entry.how.on_step:
                    tally.send(f"{name}_epoch", how, float(value), 1)
                    how = how._replace(logger=False, prog_bar=False)  # For `monitor` alone.
                tally.send(name, how, float(value), 1)
        return output

    def _end_batch(
        self, tally: Tally, batch: Any, output: Any, prefix: str, count: float, rows: int
    ) -> None:
        named = output if isinstance(output, Mapping) else {"loss": output}
        if any(isinstance(each, Collect | Joint) for each in named.values()):
            raise InputError(
                "An evaluation step returned a `Collect` or a `Joint`, but Lightning has no place "
                "for its result. Keep rows yourself and call `self.all_gather` when the epoch "
                "ends. The strategy evaluates its own `loss` if the module has no such step."
            )
        tally.log_returned(named, prefix)
        if not tally.has_terms and not self._encoded:
            self._count.note_plain_loss(batch)
        loss = named.get("loss")
        loss = Mean.from_mean(loss, count) if isinstance(loss, WithBalance) else loss
        # With no `count`, a `batch_size` is all that says what a plain loss is a mean of.
        tally.end_batch(
            count, rows, loss if self._count.is_given or isinstance(loss, Term) else None
        )

    def _precision(self) -> AbstractContextManager[None]:
        trainer = self._module.trainer
        plugin = trainer.precision_plugin
        context: AbstractContextManager[None] = (
            plugin.test_step_context() if trainer.testing else plugin.val_step_context()
        )
        return context

    def _run_loss(self, batch: Any, *_: Any) -> Any:
        assert self.loss is not None
        with self._precision():
            return (functions_of(self.loss)[0] if isinstance(self.loss, Joint) else self.loss)(
                batch
            )

    def _combine(self, joint: Joint, tally: Tally, name: str) -> None:
        """In consecutive groups of a step's size, since a coupled loss depends on that."""
        own, self._encoded = self._encoded, []
        pieces = [piece for each in self.comm.exchange("a `Joint`'s rows", own) for piece in each]
        tensors, _ = assemble(pieces)
        size = self._options.step_samples
        for start in range(0, len(tensors[0]), size):
            rows = [tensor[start : start + size].to(self.device) for tensor in tensors]
            seed_all(seeds.evaluation_combine(self.seed, start))
            with tally.listening(), tally.whole(len(rows[0])), self._precision():
                log_combined(tally, name, combine(joint, rows), len(rows[0]))
