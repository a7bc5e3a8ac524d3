"""Runs a step's micro-batches through the engine, in place of one `training_step`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.communicator import Communicator
from samestep.engine.step_engine import Settings
from samestep.errors import InputError
from samestep.integrations.steps import AdaptedEngine
from samestep.lightning import compat
from samestep.lightning.clipping import Clipping
from samestep.lightning.counting import Counter, loss_of
from samestep.lightning.epoch import Epoch
from samestep.lightning.loaders import Notify
from samestep.lightning.logs import Tally
from samestep.lightning.refusals import check_outputs
from samestep.lightning.steps import LightningStepInput
from samestep.losses.terms import Mean, checked

_NEVER = 1 << 62


class Training:
    """The state of one `fit`."""

    def __init__(
        self,
        trainer: Any,
        comm: Communicator,
        count: Counter,
        clipping: Clipping,
        settings: Settings,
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
        self._engine = AdaptedEngine(comm, settings)
        self._epoch: Epoch | None = None
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._outputs: set[Any] = set()
        self._held: list[tuple[Any, int]] = []

    def run(self, step: LightningStepInput, training_step: Callable[[Any], Any]) -> dict[str, Any]:
        """Compute the step's gradient, and set it aside: Lightning zeroes gradients next."""
        self.release_schedulers()
        trainer, epoch = self._trainer, self._epoch_of(step)
        module, scaler = trainer.lightning_module, getattr(trainer.precision_plugin, "scaler", None)
        extras: dict[str, Any] = {}
        loss = self._loss(step, training_step, epoch.tally, extras)
        with epoch.tally.listening():
            gradient = self._engine.gradient(
                step, loss, module, trainer.optimizers[0], scaler, self._clipping.limit
            )
        self._clipping.is_done = self._engine.is_clipped and gradient.applies
        self.applies = gradient.applies
        if not self.applies:
            self._hold_schedulers()
        parameters = self._engine.parameters
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        if not step.is_one_piece and (new := extras.keys() - self._outputs):
            self._outputs |= new
            check_outputs(trainer, new, self._notify)
        epoch.log_step(step.label)
        # Lightning would weigh what later hooks log by the rows of the first micro-batch.
        compat.weigh_later_logs(trainer, step.rows)
        first = next(parameter for parameter in parameters if parameter.requires_grad)
        dtype = torch.promote_types(first.dtype, torch.float32)
        return extras | {"loss": torch.full((), gradient.loss, dtype=dtype, device=first.device)}

    def restore_gradients(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        # As in Lightning, a CPU's live through the next forward pass. Freed before it, malloc
        # would return their pages to the system, and fault them in again on every step.
        if not self._gradients[0][0].is_cpu:
            self._gradients = []

    def epoch_state(self) -> Any:
        """Every rank must call."""
        return self.resumed if self._epoch is None else self._epoch.state()

    def _epoch_of(self, step: LightningStepInput) -> Epoch:
        if self._epoch is None or step.starts_epoch:
            tally = Tally(self._trainer.lightning_module, self._comm, self._notify, training=True)
            saved = None if step.starts_epoch else self.resumed
            self._epoch = Epoch(tally, self._comm, self._notify, saved)
        return self._epoch

    def _loss(
        self,
        step: LightningStepInput,
        training_step: Callable[[Any], Any],
        tally: Tally,
        extras: dict[str, Any],
    ) -> Callable[[Any], Mean]:
        def loss(batch: Any) -> Mean:
            call = step.call
            assert call.positions is not None
            rows = len(call.positions)
            count = tally.metrics.count = self._count(batch, rows)
            tally.is_muted = call.is_filler
            output = training_step(batch)
            self._gradients = []
            mean = loss_of(output)
            tally.end_batch(count, rows, mean)
            if output is None:
                if self._engine.is_sharded:
                    raise InputError(
                        "`training_step` returned None, but under FSDP the other ranks wait for "
                        "its backward pass. Return the loss, and a `count` of 0 for this batch."
                    )
                return Mean.from_sum(0.0, 0)
            if not isinstance(mean, Tensor):
                raise InputError(
                    f"`training_step` returned {output!r:.60}. Return the mean loss as a tensor, "
                    'a dict with it under "loss", or None to leave this micro-batch out.'
                )
            checks = []
            if not call.is_filler:
                if isinstance(output, Mapping) and call.ordinal == step.calls[0].ordinal:
                    extras.update(output)
                checks = self._count.verify(mean, count, is_cut=step.is_cut)
            return checked(Mean.from_mean(mean, count), checks)

        step.before_pass = lambda: tally.clear(alone=step.is_one_piece)
        # Messages and the audit look at the user's function.
        vars(loss)["__wrapped__"] = self._trainer.lightning_module.training_step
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
