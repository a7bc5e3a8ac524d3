"""Computes a step's gradient for a framework that applies it itself."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.data.plan import PlanSpec
from samestep.data.step_input import StepInput
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import held_by
from samestep.engine.engine import clip_factor, compute_gradient, scale_gradients, transaction
from samestep.engine.faults import explain_no_update, scale_of, within_range
from samestep.engine.means import Expectations
from samestep.engine.passes import Gradient, Job
from samestep.errors import InputError, warn
from samestep.losses.terms import Mean
from samestep.modules.wrappers import Modules


def adapted_job(
    comm: Communicator, modules: Modules, own: Iterable[Tensor], optimizer: Any, share: StepInput
) -> Job:
    """It trains a model's `own` parameters and its optimizer's, each once."""
    known = {id(p): p for p in (*own, *held_by(optimizer))}.values()
    trained = [parameter for parameter in known if parameter.requires_grad]
    if not trained:
        raise InputError("No parameter requires a gradient. Unfreeze those that should learn.")
    frozen = [parameter for parameter in known if not parameter.requires_grad]
    return Job(comm, modules, trained, frozen, share, trains_all=True)


class Backward:
    """The backward passes of one call of training."""

    def __init__(self, on_nonfinite: str) -> None:
        self._skips = on_nonfinite == "skip"
        self._expected = Expectations()
        self._is_first = True
        self.is_clipped = False
        """Whether the latest gradient was clipped here."""

    def __call__(
        self,
        job: Job,
        loss: Callable[[Any], Mean],
        optimizer: Any,
        scaler: Any,
        plan: PlanSpec,
        number: int,
        clip_norm: Callable[[], float | None],
    ) -> Gradient:
        """Leave the gradient in `.grad`, scaled as `scaler` expects, or None if it does not apply.

        With no loss scale it is also clipped, to what `clip_norm` gives after the passes. Every
        rank must call.
        """
        if self._is_first:
            self._is_first = False
            job.modules.refuse_unsupported(job.comm.size)
            _warn_of_batch_norm(job)
        self.is_clipped = False
        held = len(held_by(optimizer))
        with transaction(job) as passes:
            scale = scale_of(scaler, job.parameters[0].device)
            attempt = partial(compute_gradient, passes, loss, None, self._expected)
            gradient = within_range(job, attempt, scale)
            if len(held_by(optimizer)) != held:
                _refuse_new_parameters(job, optimizer)
            if scale is not None:
                # Also when unchanged: it forgets the `unscale_` of a step that made no update.
                scaler.update(job.loss_scale if gradient.applies else scale)
            if gradient.applies:
                limit = clip_norm() if scale is None else None
                clip = 1.0 if limit is None else clip_factor(gradient.norm, limit)
                self.is_clipped = limit is not None
                scale_gradients(job.parameters, gradient.factor * (job.loss_scale or clip))
            else:
                passes.reset()
                explain_no_update(job, gradient, plan.samples(number), skips=self._skips)
        return gradient


def _refuse_new_parameters(job: Job, optimizer: Any) -> None:
    if set(map(id, held_by(optimizer))) - set(map(id, job.parameters + job.frozen)):
        raise InputError(
            "New parameters were made while the loss was computed, which happens for each "
            "micro-batch and differs between ranks. Make them in a hook, between steps."
        )


def _warn_of_batch_norm(job: Job) -> None:
    layers = [layer for layer in job.modules.of_type(_BatchNorm) if layer.training]
    spans_ranks = job.comm.size == 1 or all(isinstance(each, nn.SyncBatchNorm) for each in layers)
    if layers and job.comm.rank == 0 and not (spans_ranks and len(job.share.calls) == 1):
        warn(
            f"The model's BatchNorm ({len(layers)} layer(s)) takes its statistics from each "
            "micro-batch, so the run depends on the layout. Use GroupNorm or LayerNorm, or put it "
            "in eval mode."
        )
