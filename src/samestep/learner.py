"""A model with its optimizers and schedulers, and how one update is applied to them."""

import numbers
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep import arguments
from samestep.checkpoint.settings import optimizer_settings, scheduler_settings
from samestep.errors import InputError
from samestep.gradients.engine import clip_factor, compute_gradient, scale_gradients, transaction
from samestep.gradients.faults import explain_no_update, within_range
from samestep.gradients.means import Counts, Expectations
from samestep.gradients.passes import Gradient, Job
from samestep.parallel import prepared
from samestep.parallel.tensors import held_by
from samestep.terms import Loss
from samestep.terms.ledger import Result

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class LossScale:
    """GradScaler's rule and defaults. The optimizer is never called on an overflow."""

    value: float = 2.0**16
    good_updates: int = 0

    GROWTH_INTERVAL = 2000

    def record_success(self, scale: float) -> None:
        if scale < self.value:
            self.value, self.good_updates = scale, 0
        self.good_updates += 1
        if self.good_updates == self.GROWTH_INTERVAL:
            self.value, self.good_updates = min(2 * self.value, 2.0**64), 0


class Learner:
    """What `step.update` trains. Each applied update steps every optimizer and scheduler once.

    Args:
        model: A plain, DataParallel, DDP, FSDP2 or compiled module. It, the optimizer and the
            scheduler may have been prepared by Accelerate or Fabric.
        optimizer: A torch optimizer, or a sequence of them over different parameters.
        scheduler: A torch scheduler that counts updates, or a sequence of them.
        clip_norm: The largest norm of the whole step's gradient.
        precision: `"bf16"` or `"fp16"` runs the loss under autocast.
        on_nonfinite: Whether a NaN or infinite step raises, or is skipped by all ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: Literal["bf16", "fp16"] | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"`model` is a {type(model).__name__}. Pass a `torch.nn.Module`.")
        arguments.one_of("precision", precision, (None, "bf16", "fp16"))
        arguments.one_of("on_nonfinite", on_nonfinite, ("raise", "skip"))
        self._model = model
        optimizers, schedulers = _as_list(optimizer), _as_list(scheduler)
        prepared.warn_of_bypassed_hooks(optimizers)
        self._optimizers = _checked_optimizers(list(map(prepared.plain_optimizer, optimizers)))
        self._schedulers = list(map(prepared.plain_scheduler, schedulers))
        _checked_schedulers(self._schedulers, self._optimizers)
        self._clip_norm = _checked_clip_norm(clip_norm)
        self._precision = precision
        self._on_nonfinite = on_nonfinite
        self._updates = 0
        self._loss_scale = LossScale()
        if scaler := prepared.gradient_scaler(
            [*model.modules()], optimized(self), self._schedulers
        ):
            if precision == "bf16":
                raise InputError(
                    '`precision` is "bf16", but the model was prepared for fp16. Remove one.'
                )
            # The learner's own scale takes over, since the framework's would skip steps.
            self._precision, self._loss_scale = "fp16", LossScale(float(scaler.get_scale()))
        self._expected = Expectations()
        # Taken before anything has stepped, to tell a changed schedule when resuming.
        self._optimizer_settings = list(map(optimizer_settings, self._optimizers))
        self._scheduler_settings = list(map(scheduler_settings, self._schedulers))
        if not set(map(id, model.parameters())) & set(map(id, optimized(self))):
            raise InputError(
                "The optimizer holds none of the model's parameters, so the model would not learn. "
                "Make the optimizer from `model.parameters()`, after any `fully_shard`."
            )

    @property
    def updates(self) -> int:
        """How many updates were applied. Skipped and empty steps do not count."""
        return self._updates


def optimized(learner: Learner) -> list[Tensor]:
    """Every parameter of the learner's optimizers, in their order."""
    return [parameter for optimizer in learner._optimizers for parameter in held_by(optimizer)]


def autocast(precision: str | None, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision]) if precision else nullcontext()


def update(
    learner: Learner, job: Job, loss: Loss, counts: Counts | None, samples: Callable[[], list[int]]
) -> Result:
    """Compute the job's gradient and apply it. Every rank must call."""
    rate = float(learner._optimizers[0].param_groups[0]["lr"])
    with transaction(job) as passes:

        def compute() -> Gradient:
            scale = learner._loss_scale.value if learner._precision == "fp16" else None
            attempt = partial(compute_gradient, passes, loss, counts, learner._expected)
            gradient = within_range(job, attempt, scale)
            if job.loss_scale is not None and gradient.applies:
                learner._loss_scale.record_success(job.loss_scale)
            return gradient

        gradient = compute()
        if gradient.applies:
            _apply(learner, job, gradient, compute)
        else:
            passes.reset()
            explain_no_update(job, gradient, samples(), skips=learner._on_nonfinite == "skip")
    return gradient.totals.result(grad_norm=0.0 if gradient.is_empty else gradient.norm, lr=rate)


def _apply(learner: Learner, job: Job, gradient: Gradient, again: Callable[[], Gradient]) -> None:
    def finish(gradient: Gradient) -> Gradient:
        limit = learner._clip_norm
        clip = 1.0 if limit is None else clip_factor(gradient.norm, limit)
        scale_gradients(job.parameters, gradient.factor * clip)
        return gradient

    def closure() -> Tensor:
        current = unused.pop() if unused else finish(again())
        return torch.tensor(current.totals.terms["loss"].value, dtype=torch.float64)

    unused = [finish(gradient)]
    for optimizer in learner._optimizers:
        if isinstance(optimizer, LBFGS):
            optimizer.step(closure)
        else:
            optimizer.step()
    for scheduler in learner._schedulers:
        scheduler.step()
    learner._updates += 1


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) else [] if given is None else [given]


def _checked_optimizers(optimizers: list[Any]) -> list[Optimizer]:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise InputError(
            f"`optimizer` is {optimizers!r:.80}. Pass a torch optimizer, or a list of them."
        )
    held = [id(parameter) for each in optimizers for parameter in held_by(each)]
    if len(set(held)) < len(held):
        raise InputError(
            "A parameter is held twice by the optimizers, so it would move twice in an update. "
            "Give each parameter to one group of one optimizer."
        )
    return optimizers


def _checked_schedulers(schedulers: list[Any], optimizers: list[Optimizer]) -> list[Any]:
    for scheduler in schedulers:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError(
                "ReduceLROnPlateau follows a metric, not the updates. Put it in the run's `state` "
                'instead, and call `plateau.step(run.evaluate(val, loss)["loss"])` on every rank.'
            )
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise InputError(f"`scheduler` is {scheduler!r:.60}. Pass a torch scheduler.")
        made_for = prepared.plain_optimizer(getattr(scheduler, "optimizer", optimizers[0]))
        if not any(made_for is each for each in optimizers):
            raise InputError(
                f"The {type(scheduler).__name__} was made for another optimizer, so this learner's "
                "rate would never change. Make it from the optimizer that is passed here."
            )
    return schedulers


def _checked_clip_norm(given: Any) -> float | None:
    value = given.item() if getattr(given, "ndim", None) == 0 else given
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"`clip_norm` is {given!r}. Pass a positive number, or None not to clip.")
    return float(value)
