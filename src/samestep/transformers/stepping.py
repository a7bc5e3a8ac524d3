"""One call of `train`: computes each step's gradient, and keeps Trainer's clock on the plan."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

from samestep.data.feed import Feed
from samestep.data.plan import PlanSpec, StepSamples
from samestep.data.planned import PlannedStep
from samestep.distributed.communicator import Communicator
from samestep.engine.findings import COUPLED, Finding
from samestep.engine.step_engine import Settings
from samestep.errors import InputError
from samestep.integrations.plans import warn_of_long_schedule
from samestep.integrations.steps import AdaptedEngine
from samestep.losses.terms import Mean
from samestep.transformers.settings import has_custom_loss

# Its weight is often too small for the audit to see.
_ROUTER_LOSS = Finding(
    COUPLED,
    "its samples are coupled: the model's load-balancing loss (`output_router_logits`) takes its "
    "statistics from each micro-batch, so the run would depend on the layout. Turn it off.",
)


class Stepper(TrainerCallback):
    """It comes first among the callbacks, so that the others see the plan's epoch."""

    def __init__(self, feed: Feed, comm: Communicator, settings: Settings) -> None:
        self.feed = feed
        self.comm = comm
        self.epoch_is_over = True
        self.losses: list[float] = []
        """The loss of each step that made an update."""
        self.unlogged: list[float] = []
        """Those since the last log, which may go back to before a checkpoint."""
        self.operations: dict[tuple[Any, ...], int] = {}
        """Floating-point operations, by the shapes of a batch."""
        self.norm: float | None = None
        """The norm of the open step's gradient, if it is the one that Trainer would compute."""
        self._engine = AdaptedEngine(comm, settings)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        config = getattr(objects["model"], "config", None)
        if getattr(config, "output_router_logits", False) and getattr(
            config, "router_aux_loss_coef", 1
        ):
            self._engine.findings.add(_ROUTER_LOSS)
        if args.process_index == 0:
            warn_of_long_schedule(objects["lr_scheduler"], state.max_steps, "trainer.plan.steps")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.epoch_is_over:
            raise InputError(
                f"A callback ended the epoch after step {state.global_step} (`should_epoch_stop`), "
                "but a plan cannot skip steps. Use `should_training_stop`, or a smaller dataset."
            )
        self.epoch_is_over = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        samples = self.feed.step(state.global_step).samples
        state.epoch = _epochs_after(self.feed.plan, samples)
        self.epoch_is_over = samples.ends_epoch
        self.feed.release(state.global_step)

    def backward(
        self,
        step: PlannedStep,
        loss: Callable[[Any], Mean],
        model: nn.Module,
        trainer: Any,
        clip_norm: Callable[[], float | None],
    ) -> bool:
        """Leave a step's gradient in `.grad`, scaled as Trainer expects; False if it has none."""
        if isinstance(model, DistributedDataParallel):
            # It never reduces, and its search would hide the loss's graph from the count's check.
            model.find_unused_parameters = False
        # A subclass may keep state in `compute_loss`.
        owners = [trainer] if has_custom_loss(trainer) else []
        scaler = trainer.accelerator.scaler

        def limit(_: Any) -> float | None:
            # Trainer's norm leaves out what only the optimizer holds.
            return clip_norm() if self._engine.is_all_in_model else None

        gradient = self._engine.gradient(
            step, loss, model, trainer.optimizer, scaler, limit, owners
        )
        is_trainers = gradient.applies and self._engine.is_all_in_model and scaler is None
        self.norm = gradient.norm if is_trainers else None
        if gradient.applies:
            self.losses.append(gradient.loss)
            self.unlogged.append(gradient.loss)
        return gradient.applies

    @property
    def is_clipped(self) -> bool:
        return self._engine.is_clipped

    def batches(self, number: int) -> list[Any]:
        """This rank's micro-batches of the open step, on the host."""
        calls = self.feed.step(number).calls
        return [self.feed.batch(number, n) for n, call in enumerate(calls) if not call.is_filler]


def _epochs_after(plan: PlanSpec, step: StepSamples) -> float:
    """How many epochs are done after a step: by steps, or by samples where steps straddle."""
    if plan.tail == "carry":
        last = step.spans[-1]
        return last.epoch + (last.start + len(last.indices)) / plan.size
    first, stop = map(plan.schedule.steps_before, (step.epoch - 1, step.epoch))
    return step.epoch - 1 + (step.number - first) / (stop - first)


def mean_of(losses: list[float]) -> float:
    return math.fsum(losses) / len(losses) if losses else math.nan
