"""Runs a step's micro-batches through the engine, in place of one `training_step`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.communicator import Communicator
from samestep.errors import InputError
from samestep.integrations.steps import Backward, adapted_job
from samestep.lightning import compat
from samestep.lightning.clipping import Clipping
from samestep.lightning.counting import Counter, loss_of
from samestep.lightning.epoch import Epoch
from samestep.lightning.loaders import Notify
from samestep.lightning.logs import Tally
from samestep.lightning.refusals import check_outputs
from samestep.lightning.steps import Step
from samestep.losses.terms import Mean
from samestep.modules.wrappers import Modules

_NEVER = 1 << 62


class Training:
    """The state of one `fit`."""

    def __init__(
        self,
        trainer: Any,
        comm: Communicator,
        count: Counter,
        clipping: Clipping,
        on_nonfinite: str,
        notify: Notify,
    ) -> None:
        self.resumed: Any = {"values": {}, "metrics": {}}
        """What the epoch had logged before this `fit`, should it start within one."""
        self.applies = True
        """Whether the latest step makes an update."""
        self._trainer = trainer
        self._comm = comm
        self._count = count
        self._clipping = clipping
        self._notify = notify
        self._backward = Backward(on_nonfinite)
        self._view: tuple[Modules, Epoch] | None = None
        self._own: list[Any] = []
        """The module's parameters, as found with `_view`."""
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._outputs: set[Any] = set()
        self._held: list[tuple[Any, int]] = []

    def run(self, step: Step, training_step: Callable[[Any], Any]) -> dict[str, Any]:
        """Compute the step's gradient, and set it aside: Lightning zeroes gradients next."""
        self.release_schedulers()
        modules, epoch = self._look(step)
        tally = epoch.tally
        optimizer = self._trainer.optimizers[0]
        job = adapted_job(self._comm, modules, self._own, optimizer, step)
        extras: dict[str, Any] = {}
        loss = self._loss(step, training_step, tally, extras)
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        clip_norm = partial(self._clipping.limit, job)
        with tally.listening():
            gradient = self._backward(
                job, loss, optimizer, scaler, step.plan, step.number, clip_norm
            )
        self._clipping.is_done = self._backward.is_clipped
        self.applies = gradient.applies
        if not self.applies:
            self._hold_schedulers()
        self._gradients = [(parameter, parameter.grad) for parameter in job.parameters]
        for parameter in job.parameters:
            parameter.grad = None
        if not step.is_one_piece and (new := extras.keys() - self._outputs):
            self._outputs |= new
            check_outputs(self._trainer, new, self._notify)
        epoch.log_step(step.label)
        # Lightning would weigh what later hooks log by the rows of the first micro-batch.
        compat.weigh_later_logs(self._trainer, step.rows)
        step.end()
        value = gradient.totals.terms["loss"].value
        dtype = torch.promote_types(job.parameters[0].dtype, torch.float32)
        return extras | {"loss": torch.tensor(value, dtype=dtype, device=job.parameters[0].device)}

    def restore_gradients(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        # As in Lightning, a CPU's live through the next forward pass. Freed before it, malloc
        # would return their pages to the system, and fault them in again on every step.
        if not self._gradients[0][0].is_cpu:
            self._gradients = []

    def epoch_state(self) -> Any:
        """Every rank must call."""
        return self.resumed if self._view is None else self._view[1].state()

    def _look(self, step: Step) -> tuple[Modules, Epoch]:
        """Find the submodules once an epoch, since hooks may swap some between epochs."""
        if self._view is None or step.starts_epoch:
            module = self._trainer.lightning_module
            tally = Tally(module, self._comm, self._notify, training=True)
            saved = None if step.starts_epoch else self.resumed
            self._view = Modules([module]), Epoch(tally, self._comm, self._notify, saved)
            self._own = self._view[0].parameters()
        return self._view

    def _loss(
        self,
        step: Step,
        training_step: Callable[[Any], Any],
        tally: Tally,
        extras: dict[str, Any],
    ) -> Callable[[Any], Mean]:
        metrics = tally.metrics
        saved: list[Any] = []

        def before_pass() -> None:
            tally.clear(alone=step.is_one_piece)
            if saved:
                metrics.restore(saved[0])
            else:
                saved.append(metrics.snapshot())

        def loss(batch: Any) -> Mean:
            call = step.call
            assert call.positions is not None
            rows = len(call.positions)
            count = metrics.count = self._count(batch, rows)
            tally.is_muted = call.is_filler
            before_filler = metrics.snapshot() if call.is_filler else None
            output = training_step(batch)
            self._gradients = []
            if before_filler is not None:
                metrics.restore(before_filler)
            mean = loss_of(output)
            tally.end_batch(count, rows, mean)
            if output is None:
                return Mean.from_sum(0.0, 0)
            if not isinstance(mean, Tensor):
                raise InputError(
                    f"`training_step` returned {output!r:.60}. Return the mean loss as a tensor, "
                    'a dict with it under "loss", or None to leave this micro-batch out.'
                )
            if isinstance(output, Mapping) and call.ordinal == step.calls[0].ordinal:
                extras.update(output)
            self._count.verify(mean, count)
            return Mean.from_mean(mean, count)

        step.before_pass = before_pass
        return loss

    def _hold_schedulers(self) -> None:
        """A schedule counts applied updates, as a `Learner`'s does."""
        for config in self._trainer.lr_scheduler_configs:
            if config.interval == "step":
                self._held.append((config, config.frequency))
                config.frequency = _NEVER

    def release_schedulers(self) -> None:
        while self._held:
            config, frequency = self._held.pop()
            config.frequency = frequency
