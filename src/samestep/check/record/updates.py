"""Optimizers: what each update was made from, and the control that restores the weights."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import clip_grad
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..events import Cleared, Clip, End, Sketch, Start, Update
from .journal import Journal, digest, stack
from .loaders import Loaders
from .patching import Call, argument, wrap
from .rates import catch_up, watch_rates
from .sketch import Sketcher, is_sharded
from .weights import Weights


class RecordedGroup:
    """The parameters of one optimizer."""

    def __init__(self, key: str, parameters: list[torch.Tensor]) -> None:
        self.key = key
        self.parameters = parameters
        self.sketcher = Sketcher(parameters)
        self.sharded = any(is_sharded(parameter) for parameter in parameters)
        self.held: list[int] = []
        self.number = 0
        self.ticks = 0
        self.aligned = False
        self.started = False
        self.rate_set_at: str | None = None
        self.by_scheduler = False

    def gradient(self) -> Sketch:
        return self.sketcher.of(parameter.grad for parameter in self.parameters)


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Optimizers:
    def __init__(self, journal: Journal, loaders: Loaders) -> None:
        self._journal, self._loaders = journal, loaders
        self._weights = Weights(journal)
        self._optimizers: list[Any] = []
        self._groups: dict[tuple[int, ...], RecordedGroup] = {}
        self._shapes: list[str] = []
        self._names: dict[int, str] = {}
        self._named: set[int] = set()
        self._norms: list[Any] = []
        self.statistics_moved = False
        """Whether BatchNorm's running statistics have left the reference's."""
        self._stepping: list[Any] = []
        self._seen: tuple[Sketch, list[int]] | None = None
        self._updates = 0
        self.scale = 1.0
        self.can_probe = True
        self.by_hand: bool | None = None
        """Whether the script fills `.grad` itself, so that an empty one means nothing."""
        self._limit: int | None = None
        self._ticking = 0
        self.models: list[nn.Module] = []
        self.on_created: list[Call] = []
        self.before_update: list[Call] = []
        self.after_update: list[Call] = []
        """Each is told the number of the update."""
        watch_rates(self._rate_set)
        wrap(Optimizer, "__init__", self._created)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        wrap(Optimizer, "zero_grad", self._zero_grad)
        wrap(nn.Module, "zero_grad", self._zero_grad)
        wrap(torch.amp.GradScaler, "scale", self._scaled)
        wrap(torch.amp.GradScaler, "step", self._scaler_step)
        for scheduler in (lr_scheduler.LRScheduler, *lr_scheduler.LRScheduler.__subclasses__()):
            if "step" in vars(scheduler):
                wrap(scheduler, "step", self._tick)
        # clip_grad_norm_ calls the first, and Accelerate its public alias.
        wrap(clip_grad, "_clip_grads_with_norm_", self._clip)
        wrap(nn.utils, "clip_grads_with_norm_", self._clip)
        wrap(clip_grad, "clip_grad_value_", self._clip)
        wrap(nn.utils, "clip_grad_value_", self._clip)

    @property
    def groups(self) -> list[RecordedGroup]:
        """Read afresh each time, because wrappers may exchange an optimizer's parameters."""
        found = (self._group(optimizer) for optimizer in self._optimizers)
        return list(dict.fromkeys(group for group in found if group is not None))

    @property
    def exist(self) -> bool:
        return bool(self._optimizers)

    @property
    def stepping(self) -> bool:
        return self._seen is not None

    def _group(self, optimizer: Any) -> RecordedGroup | None:
        parameters = _parameters(optimizer)
        identity = tuple(map(id, parameters))
        if identity not in self._groups:
            if not parameters or any(map(nn.parameter.is_lazy, parameters)):
                return None
            shapes = digest(repr([tuple(p.shape) for p in parameters]).encode())
            self._groups[identity] = RecordedGroup(shapes, parameters)
        return self._groups[identity]

    def _created(self, original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.append(optimizer)
        self._journal.fact("optimizer")
        for hook in self.on_created:
            hook()

    def _rate_set(self, optimizer: Any) -> None:
        if not self.stepping and (group := self._group(optimizer)):
            group.rate_set_at, group.by_scheduler = self._journal.line(), bool(self._ticking)

    def holds(self, module: nn.Module) -> bool:
        own = {id(parameter) for parameter in module.parameters()}
        return any(id(p) in own for group in self.groups for p in group.parameters)

    def owns(self, tensor: torch.Tensor) -> bool:
        plain = [p for group in self.groups if not group.sharded for p in group.parameters]
        return any(parameter.data_ptr() == tensor.data_ptr() for parameter in plain)

    def before_training(self, module: nn.Module | None) -> None:
        """Called before each training forward pass, which is when initial weights are final."""
        if module is not None and id(module) not in self._named:
            prefix = f"{type(module).__name__}." if self._named else ""
            self._named.add(id(module))
            self.models += [module] * self.holds(module)
            self._norms += [m for m in module.modules() if isinstance(m, _BatchNorm)]
            for name, parameter in module.named_parameters():
                self._names.setdefault(id(parameter), prefix + name)
                if hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "ds_id"):
                    self._journal.fact("flattened")
        for group in self.groups:
            if not group.started:
                self._start(group)

    def _start(self, group: RecordedGroup) -> None:
        group.started = True
        self._shapes.append(group.key)
        group.key += f"-{self._shapes.count(group.key)}"
        self._journal.emit(Start(group.key, group.sketcher.of(group.parameters)))
        total = self._bytes()
        self._journal.fact("bytes", str(total))
        if group.sharded:
            self.can_probe = False
            self._journal.fact("sharded")
        group.aligned = self._weights.align(group.key, 0, group.parameters, total)

    @property
    def _reached_limit(self) -> bool:
        limit = self._journal.settings.steps or self._limit
        return limit is not None and any(group.number >= limit for group in self.groups)

    def before_backward(self) -> None:
        self.before_training(None)
        if (self._reached_limit or self._journal.full) and self._seen is None:
            # Here, and not at the update, so that its logs and validation have been seen.
            self._journal.emit(End("stopped"))
            while True:
                time.sleep(60)
        for group in self.groups:
            self._notice_clearing(group)

    def after_backward(self, serial: int, gradients: dict[str, Sketch]) -> None:
        for group in self.groups:
            if group.key in gradients:
                group.held.append(serial)

    def _zero_grad(self, original: Call, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        for group in self.groups:
            self._notice_clearing(group, called=True)

    def _notice_clearing(self, group: RecordedGroup, called: bool = False) -> None:
        """Looks at the gradients themselves, since `zero_grad` is only one way to clear them."""
        if not group.held or self.by_hand or (group.sharded and not called):
            return
        gradients = (p.grad for p in group.parameters if p.grad is not None)
        if group.sharded or not any(g.is_sparse or bool(g.any()) for g in gradients):
            group.held = []
            self._journal.emit(Cleared(group.key, self._journal.line() if called else None))

    def _scaled(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self.scale = float(scaler.get_scale())
        if scaler.is_enabled():
            self._journal.fact("scaler")
        return result

    def _scaler_step(
        self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        updates = self._updates
        result = original(scaler, optimizer, *args, **kwargs)
        group = self._group(optimizer)
        if self._updates == updates and group is not None and scaler.is_enabled():
            self._record(optimizer, group, group.gradient(), list(group.held), skipped=True)
        return result

    def _tick(self, original: Call, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        group = self._group(scheduler.optimizer)
        ticks = group.ticks if group else 0
        self._ticking += 1
        try:
            result = original(scheduler, *args, **kwargs)
        finally:
            self._ticking -= 1
        if group is not None and not group.started:
            self._journal.fact("scheduler-made")
        if group is not None and group.started:
            group.ticks = ticks + 1  # Once, however many schedulers this one contains.
            self._journal.fact("scheduler", group.key)
        return result

    def _clip(self, original: Call, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        limit = float(argument(args, kwargs, 0, "max_norm", kwargs.get("clip_value")))
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        clipped = set(map(id, parameters)) if math.isfinite(limit) else set()
        groups = [g for g in self.groups if any(id(p) in clipped for p in g.parameters)]
        before = [group.gradient() for group in groups]
        result = original(parameters, *args, **kwargs)
        for group, sketch in zip(groups, before, strict=True):
            where = self._journal.line()
            self._journal.emit(Clip(group.key, where, limit, sketch, group.gradient()))
        return result

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stepping.append(optimizer)
        catch_up(optimizer)
        if len(self._stepping) > 1:
            return None  # An optimizer inside another.
        closure = argument(args, kwargs, 1, "closure")
        if not callable(closure):
            self._look(optimizer)
            return None

        def observed() -> Any:
            # Lightning runs the last micro-batch here, inside the step.
            loss = closure()
            self._look(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], observed, *args[2:]), kwargs
        return args, {**kwargs, "closure": observed}

    def _look(self, optimizer: Any) -> None:
        group = self._group(optimizer)
        if group is not None and self._seen is None:
            for hook in self.before_update:
                hook()
            self.before_training(None)
            self._notice_clearing(group)
            # A fused optimizer is handed the scaled gradient, and unscales it itself.
            scale = getattr(optimizer, "grad_scale", None)
            self._seen = group.gradient() / (1 if scale is None else float(scale)), list(group.held)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._stepping.pop()
        group = self._group(optimizer)
        if not self._stepping and group is not None:
            self._look(optimizer)
            (gradient, held), self._seen = self._seen or (group.gradient(), []), None
            skipped = bool(getattr(optimizer, "found_inf", None) or False)
            self._record(optimizer, group, gradient, held, skipped)

    def _record(
        self, optimizer: Any, group: RecordedGroup, gradient: Sketch, held: list[int], skipped: bool
    ) -> None:
        self._updates += 1
        group.number += 1
        event = Update(
            optimizer=group.key,
            number=group.number,
            where=self._journal.line(),
            skipped=skipped,
            held=held,
            gradient=gradient,
            weights=group.sketcher.of(group.parameters),
            aligned=group.aligned,
            rates=[float(options.get("lr") or 0) for options in optimizer.param_groups],
            ticks=group.ticks,
            layers=self._layers(group) if group.number == 1 else [],
            guard=self._journal.guard(),
            rate_set_at=group.rate_set_at,
            by_scheduler=group.by_scheduler,
        )
        self._journal.emit(event)
        self._journal.last_update = stack()
        if self.by_hand:
            group.held = []
        total = self._bytes()
        group.aligned = self._weights.align(group.key, group.number, group.parameters, total)
        if statistics := self._statistics():
            # No gradient depends on them, but with them an evaluation can be compared.
            key = f"{group.key}-{digest(repr([len(s) for s in statistics]).encode())}"
            self.statistics_moved = not self._weights.align(key, group.number, statistics, total)
        if self._updates == 1:
            self._limit = _default_limit(self._loaders.epoch_steps(), total)
            _note_precision(self._journal, group.parameters)
            if self._journal.settings.on_cpu:
                self._journal.fact("on-cpu")
            if self._journal.settings.processes > 1 and _is_alone():
                self._journal.fact("alone")
        if self._reached_limit or (
            self._loaders.epochs_done() >= 2 and not self._journal.settings.steps
        ):
            self._journal.fact("enough")
        for hook in self.after_update:
            hook(max(group.number for group in self.groups))

    def _statistics(self) -> list[torch.Tensor]:
        found = (s for norm in self._norms for s in (norm.running_mean, norm.running_var))
        return [s for s in found if s is not None and not nn.parameter.is_lazy(s)]

    def _bytes(self) -> int:
        """What one update's weights take on disk."""
        kept = [t for group in self.groups for t in (*group.parameters, *self._statistics())]
        return sum(tensor.numel() * tensor.element_size() for tensor in kept)

    def _layers(self, group: RecordedGroup) -> list[tuple[str, int]]:
        names = [self._names.get(id(p), f"parameter {i}") for i, p in enumerate(group.parameters)]
        return list(zip(names, group.sketcher.widths, strict=True))


def _default_limit(epoch: int | None, size: int) -> int:
    """Past the first epoch's end where that is near; what is near depends on the model's size."""
    few, near = (6, 12) if size > 40 * 2**20 else (24, 200)
    if epoch is None:
        return few if few < 24 else 40
    if epoch > near:
        return few
    return max(few, epoch + 4, 2 * epoch + 2 if 4 * epoch <= near else 0)


def _is_alone() -> bool:
    # Accelerate may join the group, and still count itself as the only process.
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    only = getattr(state, "_shared_state", {}).get("num_processes") == 1
    return only or not torch.distributed.is_initialized()


def _note_precision(journal: Journal, parameters: Sequence[torch.Tensor]) -> None:
    backends: Any = torch.backends
    if backends.cudnn.benchmark:
        journal.fact("precision", "cudnn.benchmark")
    if backends.cuda.matmul.fp32_precision == "tf32":
        journal.fact("precision", "TF32 matrix products")
    if any(p.is_cuda and p.dim() > 2 for p in parameters) and (
        backends.cudnn.conv.fp32_precision == "tf32"
    ):
        journal.fact("precision", "TF32 convolutions")
