"""Steps that overflow float16, and steps that make no update."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samestep.engine.passes import Gradient, Job
from samestep.errors import NonFiniteError, raised_on_all_ranks, warn

_LOWEST_SCALE = 2.0**-8
_SAMPLES_NAMED = 32


def scale_of(scaler: Any, device: torch.device) -> float | None:
    """A GradScaler's scale, if there is one and it is enabled."""
    if scaler is None or not scaler.is_enabled():
        return None
    scaler.scale(torch.zeros((), device=device))  # Its `step` and `update` fail before any use.
    return float(scaler.get_scale())


def within_range(job: Job, compute: Callable[[], Gradient], scale: float | None) -> Gradient:
    """The gradient at a loss scale, replayed at lower ones until it does not overflow.

    The last one tried stays in `job.loss_scale`. Keep it only if the gradient applies.
    """
    while True:
        job.loss_scale = scale
        gradient = compute()
        overflowed = gradient.loss_is_finite and not math.isfinite(gradient.raw_norm)
        if scale is None or not overflowed or scale <= _LOWEST_SCALE:
            return gradient
        scale /= 2


def explain_no_update(job: Job, gradient: Gradient, samples: Sequence[int], *, skips: bool) -> None:
    """Raise for a step that is not finite, unless it is to be skipped; otherwise warn."""
    if gradient.is_empty:
        message = f"{job.title} has no targets at all (its count is 0), so it makes no update."
    else:
        message = f"{job.title}: the loss is {gradient.totals.terms['loss'].value}."
        if gradient.loss_is_finite:
            message = (
                f"{job.title}: the gradient is not finite, though the loss is. A NaN or infinity "
                "among values that `where` masks still reaches the gradient; replace such inputs."
            )
        more = f" and {len(samples) - _SAMPLES_NAMED} more" * (len(samples) > _SAMPLES_NAMED)
        message += (
            f" The step's samples are {samples[:_SAMPLES_NAMED]}{more}. No weight was changed."
        )
        if not skips:
            fix = 'Mend the cause, or pass `on_nonfinite="skip"` to skip such steps.'
            raise raised_on_all_ranks(NonFiniteError(f"{message} {fix}"))
    if job.comm.rank == 0:
        warn(message)
