"""One call of `train`: computes each step's gradient, and keeps Trainer's clock on the plan."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import TrainerCallback

from samestep.data.feed import Feed
from samestep.data.plan import PlanSpec, StepSamples
from samestep.data.planned import StepShare
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError
from samestep.integrations.plans import warn_of_long_schedule
from samestep.integrations.steps import Backward, adapted_job
from samestep.losses.terms import Mean
from samestep.modules.wrappers import Modules
from samestep.rng.generators import seed_all
from samestep.rng.keys import Purpose, key


class Stepper(TrainerCallback):
    """It comes first among the callbacks, so that the others see the plan's epoch."""

    def __init__(
        self, feed: Feed, comm: Communicator, loss: Callable[[Any], Mean], on_nonfinite: str
    ) -> None:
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
        self._loss = loss
        self._modules: Modules | None = None
        self._backward = Backward(on_nonfinite)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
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
        number: int,
        model: nn.Module,
        optimizer: Any,
        scaler: Any,
        clip_norm: Callable[[], float | None],
    ) -> bool:
        """Leave a step's gradient in `.grad`, scaled as `scaler` expects; False if it has none."""
        feed = self.feed
        modules = self._modules = self._modules.refreshed() if self._modules else Modules([model])
        for ddp in modules.ddp:
            # It never reduces, and its search would hide the loss's graph from the count's check.
            ddp.find_unused_parameters = False
        own = modules.parameters()
        share = StepShare(feed, number, 0, "model")
        share.label = f"step {number}"
        job = adapted_job(self.comm, modules, own, optimizer, share)
        # Trainer's norm leaves out what only the optimizer holds.
        is_same_norm = len(job.parameters) + len(job.frozen) == len(own)
        limit = clip_norm if is_same_norm else lambda: None
        gradient = self._backward(job, self._loss, optimizer, scaler, feed.plan, number, limit)
        if applies := gradient.applies:
            self.losses.append(gradient.totals.terms["loss"].value)
            self.unlogged.append(self.losses[-1])
        self.norm = gradient.norm if applies and is_same_norm and job.loss_scale is None else None
        seed_all(key(feed.plan.seed, Purpose.BODY, number, 1))
        return applies

    @property
    def is_clipped(self) -> bool:
        return self._backward.is_clipped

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
