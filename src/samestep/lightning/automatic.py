"""Automatic optimization: all of a step's micro-batches run in place of one `training_step`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from samestep.errors import InputError
from samestep.integrations.steps import AdaptedEngine
from samestep.lightning.clipping import Clipping
from samestep.lightning.losses import StepLoss
from samestep.lightning.refusals import check_outputs
from samestep.lightning.steps import LightningStepInput
from samestep.lightning.training import Training, as_tensors
from samestep.lightning.unfreezing import unfrozen_since_now
from samestep.lightning.upstream import CallOrder
from samestep.losses.terms import Loss

_NEVER = 1 << 62


class Automatic(Training):
    """Lightning steps the one optimizer. `loss` takes the place of `training_step`, if given."""

    def __init__(self, *arguments: Any, loss: Loss | None, undo: ExitStack) -> None:
        super().__init__(*arguments)
        self._clipping = Clipping(self._trainer, undo)
        self._loss = loss
        self._engine = AdaptedEngine(self._comm, self._settings)
        self._engine.unfrozen = unfrozen_since_now(self._trainer)()
        self._applies = True
        """Whether the latest step makes an update."""
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._order = CallOrder(self._trainer)
        self._outputs: set[Any] = set()
        self._held: list[tuple[Any, int]] = []
        undo.callback(self._release_schedulers)

    def run(self, step: LightningStepInput, training_step: Callable[[Any], Any]) -> dict[str, Any]:
        """Compute the step's gradient, and set it aside: Lightning zeroes gradients next."""
        self._release_schedulers()
        trainer, tally = self._trainer, self._begin(step).tally
        if len(trainer.optimizers) > 1:
            raise InputError(
                f"The Trainer has {len(trainer.optimizers)} optimizers, but automatic optimization "
                "steps only the first. Use manual optimization; see docs/lightning.md."
            )
        own = trainer.lightning_module.training_step if self._loss is None else self._loss
        loss = StepLoss(own, step, tally, self._count, trainer)
        loss.after_forward, loss.logs_loss = self._gradients.clear, self._loss is not None
        if self._loss is None:
            loss.call = training_step
        gradient = self._gradient(self._engine, loss, trainer.optimizers[0], self._clipping.limit)
        self._clipping.is_done = self._engine.is_clipped and gradient.applies
        self._applies = gradient.applies
        if not self._applies:
            self.skipped += 1
            self._hold_schedulers()
        parameters = self._engine.parameters
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        if not step.is_one_piece and (new := loss.extras.keys() - self._outputs):
            self._outputs |= new
            check_outputs(trainer, new, self._notify)
        self._order.note_step()
        return loss.extras | as_tensors(gradient.totals.result(), parameters)

    def backward(self, loss: Tensor) -> Tensor:
        """The backward passes are over, so it only gives the gradient back."""
        plugin, module = self._trainer.precision_plugin, self._trainer.lightning_module
        loss = plugin.pre_backward(loss, module)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        # As in Lightning, a CPU's live through the next forward pass. Freed before it, malloc
        # would return their pages to the system, and fault them in again on every step.
        if self._gradients and not self._gradients[0][0].is_cpu:
            self._gradients = []
        detached: Tensor = plugin.post_backward(loss, module)
        self._order.note_backward(self._engine.parameters)
        return detached

    def optimizer_step(self, stock: Callable[[Any], Any], _: Any, closure: Any) -> Any:
        """`stock` steps the optimizer with a closure."""

        def checked() -> Any:
            loss = self._order.checked(closure)
            # None tells a GradScaler that there are no gradients to unscale.
            return loss if self._applies or self._scaler is None else None

        return stock(checked)

    def _hold_schedulers(self) -> None:
        """A schedule counts applied updates, as a `Learner`'s does."""
        for config in self._trainer.lr_scheduler_configs:
            if config.interval == "step":
                self._held.append((config, config.frequency))
                config.frequency = _NEVER

    def _release_schedulers(self) -> None:
        while self._held:
            config, frequency = self._held.pop()
            config.frequency = frequency
