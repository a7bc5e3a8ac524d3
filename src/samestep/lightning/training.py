"""Runs a step's micro-batches through the engine, and logs what they logged."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.communicator import Communicator
from samestep.engine.step_engine import Settings
from samestep.engine.step_gradient import StepGradient
from samestep.integrations.recording import Recording
from samestep.integrations.steps import AdaptedEngine
from samestep.lightning import compat
from samestep.lightning.counting import Counter
from samestep.lightning.epoch import Epoch
from samestep.lightning.loaders import Notify
from samestep.lightning.logs import Tally
from samestep.lightning.losses import StepLoss
from samestep.lightning.steps import LightningStepInput


class Training:
    """The state of one `fit`, whoever steps the optimizers."""

    def __init__(
        self,
        trainer: Any,
        comm: Communicator,
        count: Counter,
        settings: Settings,
        notify: Notify,
        recording: Recording,
    ) -> None:
        self.recording = recording
        self.resumed: Any = {"values": {}, "metrics": {}}
        """What the epoch had logged before this `fit`, should it start within one."""
        self.is_in_pass = False
        """Whether micro-batches are running, of which the ranks have different numbers."""
        self.is_midway = False
        """Whether a step has changed the model, and has more to do."""
        self.skipped = 0
        """How many of the run's steps did not advance a per-step scheduler."""
        self._trainer = trainer
        self._comm = comm
        self._count = count
        self._settings = settings
        self._notify = notify
        self._epoch: Epoch | None = None

    def epoch_state(self) -> Any:
        """Every rank must call."""
        return self.resumed if self._epoch is None else self._epoch.state()

    def gradients_to_save(self) -> dict[str, Any]:
        """Those that a later step may use. Every rank must call."""
        return {}

    def load_gradients(self, saved: dict[str, Any]) -> None:
        """Takes what `gradients_to_save` gave."""

    @property
    def _scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def _begin(self, step: LightningStepInput) -> Epoch:
        if self._epoch is None or step.starts_epoch:
            module, has_count = self._trainer.lightning_module, self._count.is_given
            tally = Tally(module, self._comm, self._notify, training=True, has_count=has_count)
            saved = None if step.starts_epoch else self.resumed
            self._epoch = Epoch(tally, self._comm, self._notify, saved)
        return self._epoch

    def _gradient(
        self, engine: AdaptedEngine, loss: StepLoss, optimizer: Any, limit: Callable[..., Any]
    ) -> StepGradient:
        """Leave the whole step's gradient in `.grad`, and log what its micro-batches logged."""
        assert self._epoch is not None
        step, module, own = loss.step, self._trainer.lightning_module, loss.for_engine(engine)
        tally = self._epoch.tally
        rider = tally.report_in_step if self._comm.size > 1 else None
        self.is_in_pass = True
        try:
            with tally.listening():
                gradient = engine.gradient(
                    step, own, module, optimizer, self._scaler, limit, loss.owners, rider=rider
                )
        finally:
            self.is_in_pass = False
        by_norm = self._trainer.gradient_clip_algorithm in (None, "norm")
        self.recording.add_update(gradient, self._trainer.gradient_clip_val if by_norm else None)
        self._count.note_denominators(
            gradient.totals.terms["loss"].denominators.values(), step.rows
        )
        self._epoch.log_step(step.label, step.rows, gradient.riders)
        # Lightning would weigh what is logged later by the rows of the first micro-batch.
        compat.weigh_later_logs(self._trainer, step.rows)
        return gradient


def as_tensors(values: Mapping[str, Any], parameters: Sequence[Tensor]) -> dict[str, Any]:
    """A step's values, in the form in which Lightning's hooks expect them."""
    first = next((each for each in parameters if each.requires_grad), parameters[0])
    dtype = torch.promote_types(first.dtype, torch.float32)
    return {
        name: torch.full((), v, dtype=dtype, device=first.device) if isinstance(v, float) else v
        for name, v in values.items()
    }
