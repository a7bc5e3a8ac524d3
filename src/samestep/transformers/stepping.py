"""One call of `train`: computes each step's gradient, and keeps Trainer's clock on the plan."""

import math
from collections.abc import Callable
from functools import partial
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
from samestep.engine.unfrozen import Unfrozen
from samestep.errors import InputError
from samestep.integrations.plans import warn_of_long_schedule
from samestep.integrations.recording import Recording
from samestep.integrations.steps import AdaptedEngine
from samestep.losses.totals import Result
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules
from samestep.transformers.gathering import Samples
from samestep.transformers.objective import Objective, reported_in

# For a model that computes it in a way of its own. Its weight is often too small for the audit.
_ROUTER_LOSS = Finding(
    COUPLED,
    "its samples are coupled: the model's load-balancing loss (`output_router_logits`) takes its "
    "statistics from each micro-batch, so the run would depend on the layout. Turn it off.",
)


class Stepper(TrainerCallback):
    """It comes first among the callbacks, so that the others see the plan's epoch."""

    def __init__(
        self, feed: Feed, comm: Communicator, settings: Settings, recording: Recording
    ) -> None:
        self.recording = recording
        self.feed = feed
        self.comm = comm
        self.epoch_is_over = True
        self.losses: list[float] = []
        """The loss of each step that made an update."""
        self.unlogged: list[float] = []
        """Those since the last log, which may go back to before a checkpoint."""
        self.unlogged_terms: dict[str, list[float]] = {}
        """The same for the loss's other terms."""
        self.operations: dict[tuple[Any, ...], int] = {}
        """Floating-point operations, by the shapes of a batch."""
        self.norm: float | None = None
        """The norm of the open step's gradient, if it is the one that Trainer would compute."""
        self._modules: Modules | None = None
        self._engine = AdaptedEngine(comm, settings)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._engine.unfrozen = Unfrozen(objects["model"].parameters())
        config = getattr(objects["model"], "config", None)
        is_balanced = getattr(config, "output_router_logits", False)
        is_balanced = is_balanced and getattr(config, "router_aux_loss_coef", 1)
        if is_balanced and not Modules([objects["model"]]).balance_homes:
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
        self.recording.end_step(samples)
        self.feed.end_step(state.global_step)

    def backward(
        self,
        step: PlannedStep,
        objective: Objective,
        model: nn.Module,
        trainer: Any,
        clip_norm: Callable[[], float | None],
    ) -> bool:
        """Leave a step's gradient in `.grad`, scaled as Trainer expects; False if it has none."""
        if isinstance(model, DistributedDataParallel):
            # It never reduces, and its search would hide the loss's graph from the count's check.
            model.find_unused_parameters = False
        owners = [trainer] if objective.is_custom else []
        scaler = trainer.accelerator.scaler

        def limit(_: Any) -> float | None:
            # Trainer's norm leaves out what only the optimizer holds.
            return clip_norm() if self._engine.is_all_in_model else None

        loss = objective.own or objective.for_training(step)
        with objective.computing(may_gather=objective.is_custom and not objective.own) as before:
            gradient = self._engine.gradient(
                step, loss, model, trainer.optimizer, scaler, limit, owners, counts=objective.counts
            )
            self.recording.add_update(gradient, max(trainer.args.max_grad_norm, 0))
            result = gradient.totals.result()
            if before and gradient.applies:
                self._settle(step, objective, result, before, model)
        is_trainers = gradient.applies and self._engine.is_all_in_model and scaler is None
        self.norm = gradient.norm if is_trainers else None
        if gradient.applies:
            values = reported_in(result)
            self.losses.append(values.pop("loss"))
            self.unlogged.append(self.losses[-1])
            for name, value in values.items():
                # A mean over nothing is NaN, and would hide the other steps'.
                is_empty = gradient.totals.terms[name].is_empty
                self.unlogged_terms.setdefault(name, []).extend([] if is_empty else [value])
        return gradient.applies

    def _settle(
        self, step: PlannedStep, objective: Objective, result: Result, before: Snapshot, model: Any
    ) -> None:
        feed, cut = self.feed, self.feed.step(step.number)
        request = partial(cut.request, seed=feed.plan.seed)
        size, lengths = len(cut.samples.indices), cut.samples.lengths
        self._modules = self._modules.refreshed() if self._modules else Modules([model])
        with self.comm.together():
            objective.gathering.settle(
                result,
                before,
                objective.for_training(None),
                self._modules,
                Samples(feed.source, feed.workers, request, size, lengths),
            )

    @property
    def is_clipped(self) -> bool:
        return self._engine.is_clipped

    def sources_seen(self, done: int) -> dict[str, float]:
        plan = self.feed.plan
        return plan.seen.row(min(done, plan.steps))  # A checkpoint may be past the plan's end.

    def batches(self, number: int) -> list[Any]:
        """This rank's micro-batches of the open step, on the host."""
        calls = self.feed.step(number).calls
        return [self.feed.batch(number, n) for n, call in enumerate(calls) if not call.is_filler]


def _epochs_after(plan: PlanSpec, step: StepSamples) -> float:
    """How many epochs are done after a step: by steps, or by samples where steps straddle."""
    if plan.tail == "carry":
        last = step.spans[-1]
        return last.epoch + (last.start + len(last.indices)) / plan.epoch_size
    first, stop = map(plan.schedule.steps_before, (step.epoch - 1, step.epoch))
    return step.epoch - 1 + (step.number - first) / (stop - first)


def mean_of(losses: list[float]) -> float:
    return math.fsum(losses) / len(losses) if losses else math.nan
