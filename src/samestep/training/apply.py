"""Applies one update to a learner."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS

from samestep.engine.engine import clip_factor, compute_gradient, scale_gradients, transaction
from samestep.engine.faults import explain_no_update, within_range
from samestep.engine.means import Counts
from samestep.engine.passes import Gradient, Job
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.training.learner import LearnerRecord

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: str | None, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision]) if precision else nullcontext()


def update(
    learner: LearnerRecord,
    job: Job,
    loss: Loss,
    counts: Counts | None,
    samples: Callable[[], list[int]],
) -> Result:
    """Compute the job's gradient and apply it. Every rank must call."""
    rate = float(learner.optimizers[0].param_groups[0]["lr"])
    with transaction(job) as passes:

        def compute() -> Gradient:
            scale = learner.loss_scale.value if learner.precision == "fp16" else None
            attempt = partial(compute_gradient, passes, loss, counts, learner.expected)
            gradient = within_range(job, attempt, scale)
            if job.loss_scale is not None and gradient.applies:
                learner.loss_scale.record_success(job.loss_scale)
            return gradient

        gradient = compute()
        if gradient.applies:
            _apply(learner, job, gradient, compute)
        else:
            passes.reset()
            explain_no_update(job, gradient, samples(), skips=learner.on_nonfinite == "skip")
    return gradient.totals.result(grad_norm=0.0 if gradient.is_empty else gradient.norm, lr=rate)


def _apply(
    learner: LearnerRecord, job: Job, gradient: Gradient, again: Callable[[], Gradient]
) -> None:
    def finish(gradient: Gradient) -> Gradient:
        limit = learner.clip_norm
        clip = 1.0 if limit is None else clip_factor(gradient.norm, limit)
        scale_gradients(job.parameters, gradient.factor * clip)
        return gradient

    def closure() -> Tensor:
        current = unused.pop() if unused else finish(again())
        return torch.tensor(current.totals.terms["loss"].value, dtype=torch.float64)

    unused = [finish(gradient)]
    for optimizer in learner.optimizers:
        if isinstance(optimizer, LBFGS):
            optimizer.step(closure)
        else:
            optimizer.step()
    for scheduler in learner.schedulers:
        scheduler.step()
    learner.updates += 1
