"""Computes a step's gradient for a framework that applies it itself."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.errors import InputError, warn
from samestep.gradients.engine import clip_factor, compute_gradient, scale_gradients, transaction
from samestep.gradients.faults import explain_no_update, scale_of, within_range
from samestep.gradients.means import Expectations
from samestep.gradients.passes import Gradient, Job
from samestep.plan import Plan
from samestep.terms import Mean


def trained_parameters(own: Iterable[Tensor], optimizers: Iterable[Any]) -> list[Tensor]:
    """Those of a model's `own` and of its optimizers that need a gradient, each once."""
    held = (p for each in optimizers for group in each.param_groups for p in group["params"])
    parameters = list({id(p): p for p in (*own, *held) if p.requires_grad}.values())
    if not parameters:
        raise InputError("No parameter requires a gradient. Unfreeze those that should learn.")
    return parameters


class Backward:
    """The backward passes of one call of training."""

    def __init__(self, on_nonfinite: str) -> None:
        self._skips = on_nonfinite == "skip"
        self._expected = Expectations()
        self._is_first = True

    def __call__(
        self,
        job: Job,
        loss: Callable[[Any], Mean],
        scaler: Any,
        plan: Plan,
        number: int,
        clip_norm: float | None,
    ) -> Gradient:
        """Leave the gradient in `.grad`, scaled as `scaler` expects, or None if it does not apply.

        With no loss scale it is also clipped to `clip_norm`. Every rank must call.
        """
        if self._is_first:
            self._is_first = False
            job.modules.refuse_unsupported(job.group.size)
            _warn_of_batch_norm(job)
        with transaction(job) as passes:
            scale = scale_of(scaler, job.parameters[0].device)
            attempt = partial(compute_gradient, passes, loss, None, self._expected)
            gradient = within_range(job, attempt, scale)
            if scale is not None:
                # Also when unchanged: it forgets the `unscale_` of a step that made no update.
                scaler.update(job.loss_scale if gradient.applies else scale)
            if gradient.applies:
                clip = 1.0 if clip_norm is None else clip_factor(gradient.norm, clip_norm)
                scale_gradients(job.parameters, gradient.factor * (job.loss_scale or clip))
            else:
                passes.reset()
                explain_no_update(job, gradient, plan.samples(number), skips=self._skips)
        return gradient


def _warn_of_batch_norm(job: Job) -> None:
    layers = [layer for layer in job.modules.of_type(_BatchNorm) if layer.training]
    spans_ranks = job.group.size == 1 or all(isinstance(each, nn.SyncBatchNorm) for each in layers)
    if layers and job.group.rank == 0 and not (spans_ranks and len(job.share.calls) == 1):
        warn(
            f"The model's BatchNorm ({len(layers)} layer(s)) takes its statistics from each "
            "micro-batch, so the run depends on the layout. Use GroupNorm or LayerNorm, or put it "
            "in eval mode."
        )
