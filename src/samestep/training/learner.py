"""A model with its optimizers and schedulers, and how one update is applied to them."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep import arguments
from samestep.checkpoint.optimizers import load_optimizer_state
from samestep.checkpoint.settings import optimizer_settings, scheduler_settings
from samestep.distributed.tensors import held_by
from samestep.engine.attempt import Expectations
from samestep.engine.loss_scale import LossScale
from samestep.errors import InputError
from samestep.modules import compat
from samestep.modules.wrappers import plain_name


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
        self._record = LearnerRecord(
            model, optimizer, scheduler, clip_norm, precision, on_nonfinite
        )

    @property
    def updates(self) -> int:
        """How many updates were applied. Skipped and empty steps do not count."""
        return self._record.updates


def record_of(learner: Learner) -> "LearnerRecord":
    return learner._record


class LearnerRecord:
    """A learner's checked parts and its progress, as the rest of samestep reads them."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        clip_norm: Any,
        precision: str | None,
        on_nonfinite: str,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"`model` is a {type(model).__name__}. Pass a `torch.nn.Module`.")
        arguments.one_of("precision", precision, (None, "bf16", "fp16"))
        arguments.one_of("on_nonfinite", on_nonfinite, ("raise", "skip"))
        self.model = model
        optimizers, schedulers = _as_list(optimizer), _as_list(scheduler)
        compat.warn_of_bypassed_hooks(optimizers)
        self.optimizers = _checked_optimizers(list(map(compat.plain_optimizer, optimizers)))
        self.schedulers = list(map(compat.plain_scheduler, schedulers))
        _checked_schedulers(self.schedulers, self.optimizers)
        self.clip_norm = _checked_clip_norm(clip_norm)
        self.precision = precision
        self.on_nonfinite = on_nonfinite
        self.updates = 0
        self.loss_scale = LossScale()
        parts = [*model.modules()]
        if scaler := compat.gradient_scaler(parts, self.parameters(), self.schedulers, optimizers):
            if precision == "bf16":
                raise InputError(
                    '`precision` is "bf16", but the model was prepared for fp16. Remove one.'
                )
            # The learner's own scale takes over, since the framework's would skip steps.
            self.precision, self.loss_scale = "fp16", LossScale(float(scaler.get_scale()))
        self.expected = Expectations()
        # Taken before anything has stepped, to tell a changed schedule when resuming.
        self.optimizer_settings = list(map(optimizer_settings, self.optimizers))
        self.scheduler_settings = list(map(scheduler_settings, self.schedulers))
        if not set(map(id, model.parameters())) & set(map(id, self.parameters())):
            raise InputError(
                "The optimizer holds none of the model's parameters, so the model would not learn. "
                "Make the optimizer from `model.parameters()`, after any `fully_shard`."
            )

    def parameters(self) -> list[Tensor]:
        """Every parameter of the optimizers, in their order."""
        return [parameter for optimizer in self.optimizers for parameter in held_by(optimizer)]

    def outsiders(self) -> list[Tensor]:
        """Parameters that the optimizers train but the model does not hold: a temperature, say."""
        own = set(map(id, self.model.parameters()))
        return [parameter for parameter in self.parameters() if id(parameter) not in own]

    def group_names(self) -> list[list[list[str]]]:
        """The names of each optimizer's parameters, by group."""
        names = {id(p): plain_name(self.model, name) for name, p in self.model.named_parameters()}
        return [
            [
                [names.get(id(p), str(tuple(p.shape))) for p in group["params"]]
                for group in optimizer.param_groups
            ]
            for optimizer in self.optimizers
        ]

    def dump(self) -> dict[str, Any]:
        """What a checkpoint holds beside the model."""
        return {
            "other_parameters": self.outsiders(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "optimizer_parameters": self.group_names(),
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
            "updates": self.updates,
            "loss_scale": asdict(self.loss_scale),
            "count_per_unit": self.expected.count_per_unit,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        for parameter, value in zip(self.outsiders(), saved["other_parameters"], strict=True):
            parameter.detach().copy_(value)
        # Schedulers first: some write to their optimizer as they load.
        for scheduler, state in zip(self.schedulers, saved["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
            load_optimizer_state(optimizer, state)
        self.updates = saved["updates"]
        self.loss_scale = LossScale(**saved["loss_scale"])
        self.expected.count_per_unit = saved["count_per_unit"]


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
        made_for = compat.plain_optimizer(getattr(scheduler, "optimizer", optimizers[0]))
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
