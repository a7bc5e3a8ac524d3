"""A finished gradient, and what is said of one that makes no update."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from samestep.devices.transfers import Reader
from samestep.distributed.communicator import Communicator
from samestep.engine.attempt import Attempt, Outcome, correction
from samestep.engine.gradients import Gradients
from samestep.engine.job import Job
from samestep.engine.loss_scale import LossScale, ScalerScale
from samestep.errors import NonFiniteError, raised_on_all_ranks, warn
from samestep.losses.totals import Totals

_SAMPLES_NAMED = 32


class StepGradient(NamedTuple):
    totals: Totals
    loss: float
    norm: float
    """Before clipping, and with no loss scale."""
    is_empty: bool
    """Whether the step held no target at all."""
    riders: Sequence[Any] | None = None
    """What each rank's `rider` gave. None if the step was undone, or hooks have run since."""

    @classmethod
    def of(cls, totals: Totals, norm: float) -> Self:
        loss = totals.terms["loss"]
        is_empty = loss.is_empty
        return cls(totals, loss.value, 0.0 if is_empty else norm, is_empty)

    @property
    def applies(self) -> bool:
        """Whether an update can be made of it."""
        return math.isfinite(self.loss) and math.isfinite(self.norm)


def finished(
    comm: Communicator,
    job: Job,
    attempt: Attempt,
    outcome: Outcome,
    scale: LossScale | ScalerScale | None,
    clip_norm: Callable[[Job], float | None] | None,
) -> StepGradient:
    """Correct the last pass's sum for the guess and the loss scale, and clip it."""
    assert outcome.totals is not None
    factor = correction(attempt, outcome)
    norm = outcome.raw_norm * factor
    if job.hooks and not outcome.loss.is_empty:
        factor, norm = 1.0, _run_hooks(comm, job, factor)
    gradient = StepGradient.of(outcome.totals, norm)
    if job.rider and gradient.applies and not job.hooks:
        gradient = gradient._replace(riders=outcome.riders)
    if clip_norm and (limit := clip_norm(job)) is not None:
        factor *= min(1.0, limit / (gradient.norm + 1e-6))  # As `clip_grad_norm_` does.
    if scale and attempt.loss_scale:
        factor *= attempt.loss_scale if scale.stays_in_gradient else 1
        scale.settle(attempt.loss_scale, gradient.applies)
    job.gradients.finish(factor)
    return gradient


def _run_hooks(comm: Communicator, job: Job, factor: float) -> float:
    """Give the parameters' hooks the true gradient. Returns its norm afterwards."""
    job.gradients.finish(factor)
    job.hooks.run()
    job.gradients = Gradients(comm, job.modules, job.parameters, is_cut=False, bitwise=False)
    norms = job.gradients.norms(reader := Reader())
    reader.read()
    return math.hypot(*comm.job.exchange(job.step.label, job.gradients.share_of_norm(norms)))


def explain_no_update(job: Job, gradient: StepGradient, *, skips: bool, warns: bool) -> None:
    """Raise for a step that is not finite, unless it is to be skipped; otherwise warn."""
    if gradient.is_empty:
        message = f"{job.title} has no targets at all (its count is 0), so it makes no update."
    else:
        message = f"{job.title}: the loss is {gradient.loss}."
        if math.isfinite(gradient.loss):
            message = (
                f"{job.title}: the gradient is not finite, though the loss is. A NaN or infinity "
                "among values that `where` masks still reaches the gradient; replace such inputs."
            )
        samples = job.step.samples()
        more = f" and {len(samples) - _SAMPLES_NAMED} more" * (len(samples) > _SAMPLES_NAMED)
        message += (
            f" The step's samples are {samples[:_SAMPLES_NAMED]}{more}. No weight was changed."
        )
        if not skips:
            fix = 'Mend the cause, or pass `on_nonfinite="skip"` to skip such steps.'
            raise raised_on_all_ranks(NonFiniteError(f"{message} {fix}"))
    if warns:
        warn(message)
