"""Manual optimization: `training_step` runs once a step, and asks for whole gradients."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from samestep.distributed.tensors import held_by
from samestep.engine.unfrozen import Unfrozen
from samestep.errors import InputError, code_of
from samestep.integrations import shards
from samestep.integrations.steps import AdaptedEngine
from samestep.lightning import compat
from samestep.lightning.leftovers import Leftovers
from samestep.lightning.losses import StepLoss, users_function
from samestep.lightning.own_logs import OwnLogs
from samestep.lightning.steps import LightningStepInput
from samestep.lightning.training import Training, as_tensors
from samestep.lightning.unfreezing import unfrozen_since_now
from samestep.losses.terms import Joint, Loss, Term
from samestep.losses.totals import Result
from samestep.modules.wrappers import Modules, distinct
from samestep.rng import seeds
from samestep.rng.generators import seed_all

_FIX = (
    "Move the loss into a function of a batch, and call `step.backward(function)` in place of "
    "`self.manual_backward(loss)`, where `step` is the first argument of `training_step`. See "
    '"Manual optimization" in docs/lightning.md.'
)


class _NoBatch(InputError, AttributeError):
    """Lets `hasattr` work."""


class _NoTerm(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError would quote the message.


class _Terms(Result):
    def __missing__(self, name: str) -> NoReturn:
        raise _NoTerm(
            f"`step.backward` returned {list(self)}, and no {name!r}. A plain tensor or number "
            'beside "loss" is that of one micro-batch, and nothing says how those add up. Return '
            "it as a term: `samestep.Mean` of the values for each sample, `Sum` or `Collect`."
        )


class ManualStep:
    """What `training_step` gets in place of a batch under manual optimization: the whole step."""

    def __init__(self, backward: Callable[[Loss], Result]) -> None:
        self._backward = backward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self, loss: Loss) -> Result:
        """Add the gradient of `loss` over the whole step to `.grad`. Call it on every rank.

        `loss` is a `Joint`, or a function of a batch that returns what an automatic
        `training_step` may. The result holds the step's "loss", its "grad_norm" and other terms.
        """
        return self._backward(loss)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _NoBatch(
            "Manual optimization runs `training_step` once for a whole step, which is cut into "
            f"micro-batches, so it gets no batch. {_FIX}"
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    def __bool__(self) -> bool:
        return True

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"Manual optimization gives `training_step` no batch. {_FIX}")


class _NoUpdate(Exception):
    """Leaves an optimizer's `step` from inside its closure."""


class _Optimizers:
    """All of a Trainer's, as one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def param_groups(self) -> list[Any]:
        return [group for each in self._trainer.optimizers for group in each.param_groups]


class Manual(Training):
    """The user's code steps the optimizers. `global_step` counts steps, however many it makes."""

    def __init__(self, *arguments: Any, undo: ExitStack) -> None:
        super().__init__(*arguments)
        self._engines: dict[Any, AdaptedEngine] = {}
        self._unfrozen: dict[Any, Unfrozen] = defaultdict(unfrozen_since_now(self._trainer))
        self._optimizers = _Optimizers(self._trainer)
        self._step: LightningStepInput | None = None
        self._leftovers = Leftovers()
        self._updates = 0
        self._unapplied: set[Tensor] = set()
        """The parameters that got a gradient after their optimizer's last step."""
        self._has_skipped = self._is_stepping = False
        self._scale = 1.0
        """The loss scale that `.grad` holds."""
        self._metric_updates: dict[str, int] = {}
        if self._scaler is not None and self._scaler.is_enabled():
            compat.wrap(self._trainer.precision_plugin, "clip_gradients", self._clip, undo)

    def run(self, step: LightningStepInput, training_step: Callable[[Any], Any]) -> Any:
        trainer = self._trainer
        epoch = self._begin(step)
        epoch.own_logs = epoch.own_logs or OwnLogs(trainer, epoch.tally.forget)
        self._step, self._updates, self._has_skipped = step, 0, False
        self._metric_updates = self._count_metric_updates()
        compat.weigh_later_logs(trainer, step.rows)
        step.set_first_aside()
        seed_all(seeds.body(step.feed.plan.seed, step.number, 0))
        try:
            with ExitStack() as undo:
                undo.callback(self._leftovers.give_back)
                compat.count_no_optimizer_steps(trainer, undo)
                compat.wrap(trainer.lightning_module, "log", epoch.own_logs.log, undo)
                # Autocast's cache would outlast an update, or a pass that keeps no graph.
                with self._autocast(None):
                    output = training_step(ManualStep(partial(self._backward, step)))
        finally:
            self._step = None
        self._require_untouched_metrics()
        if not self._updates:
            step.end()
        self.is_midway = False
        if isinstance(output, Result):
            return as_tensors(output, list(trainer.lightning_module.parameters()))
        if isinstance(output, Mapping) and isinstance(output.get("loss"), float):
            return {**output, "loss": torch.tensor(output["loss"], dtype=torch.float64)}
        if isinstance(output, Term | Joint) or callable(output):
            raise InputError(f"Manual optimization trains nothing that is returned. {_FIX}")
        return output

    def _autocast(self, is_on: bool | None) -> torch.autocast:
        """With no cache. None leaves it on or off."""
        kind = self._trainer.strategy.root_device.type
        is_on = torch.is_autocast_enabled(kind) if is_on is None else is_on
        return torch.autocast(kind, enabled=is_on, cache_enabled=False)

    def _backward(self, step: LightningStepInput, loss: Loss) -> Result:
        if step is not self._step or self.is_in_pass:
            raise InputError(
                "`step.backward` was called inside a loss, or after its `training_step` had "
                "returned. Call it in `training_step` itself."
            )
        if not callable(loss) and not isinstance(loss, Joint):
            raise InputError(
                f"`step.backward` was given a {type(loss).__name__}. Pass a function that takes a "
                "batch and returns its loss, or a `Joint`: it is called for each micro-batch."
            )
        assert self._epoch is not None
        trainer, module = self._trainer, self._trainer.lightning_module
        self._require_untouched_metrics()
        self._updates += 1
        step.update = self._updates if self._updates > 1 else 0  # A framework's first is 0.
        step.label = f"step {trainer.global_step + 1} (backward {self._updates})"
        parameters = distinct([*module.parameters(), *held_by(self._optimizers)])
        earlier = [(each, each.grad) for each in parameters if each.grad is not None]
        own = StepLoss(loss, step, self._epoch.tally, self._count, trainer)
        try:
            with self._autocast(False), self._leftovers.watching(module, loss, step):
                engine = self._engine_for(loss, parameters)
                gradient = self._gradient(engine, own, self._optimizers, lambda _: None)
            self._unapplied.update(each for each in engine.parameters if each.grad is not None)
        finally:
            self._add(earlier)
        self.is_midway, self._has_skipped = True, self._has_skipped or not gradient.applies
        self._metric_updates = self._count_metric_updates()
        # The gradient is there already, as it is for these hooks under automatic optimization.
        value = as_tensors({"loss": gradient.loss}, engine.parameters)["loss"]
        plugin = trainer.precision_plugin
        plugin.post_backward(plugin.pre_backward(value, module), module)
        result = gradient.totals.result(grad_norm=gradient.norm)
        return _Terms(result, result.counts)

    def _engine_for(self, loss: Loss, parameters: list[Tensor]) -> AdaptedEngine:
        """Each is audited by itself: one function may compute another loss in each update."""
        trained = tuple(each.requires_grad for each in parameters)
        key = self._updates, code_of(users_function(loss)), trained
        if key not in self._engines:
            settings = replace(self._settings, name=f"update {len(self._engines) + 1}")
            self._engines[key] = AdaptedEngine(self._comm, settings)
            self._engines[key].unfrozen = self._unfrozen[key[:2]]
        return self._engines[key]

    def _add(self, earlier: list[tuple[Tensor, Tensor]]) -> None:
        """Gradients add up until `zero_grad`, as in torch."""
        before, self._scale = self._scale, self._scaler.get_scale() if self._scaler else 1.0
        for parameter, gradient in earlier:
            if self._scale != before:
                gradient.mul_(self._scale / before)
            new = parameter.grad
            parameter.grad = gradient if new is None or new is gradient else _sum(gradient, new)

    def backward(self, loss: Tensor) -> NoReturn:
        raise InputError(
            "Manual optimization cannot use `manual_backward`: a tensor holds the loss of one "
            f"micro-batch at most, so the update would follow the layout. {_FIX}"
        )

    def optimizer_step(self, stock: Callable[[Any], Any], optimizer: Any, closure: Any) -> Any:
        """`stock` steps the optimizer with a closure. A gradient that was skipped moves nothing."""
        own = held_by(optimizer)

        def checked() -> Any:
            self._is_stepping = False
            loss = closure()
            if self._has_skipped and not any(True for _ in self._waiting(own)):
                raise _NoUpdate
            self._is_stepping, self.is_midway = True, self._step is not None
            return loss

        try:
            return stock(checked)
        except _NoUpdate:
            return None
        finally:
            self._is_stepping = False
            self._unapplied.difference_update(own)

    def _waiting(self, parameters: Any) -> Iterator[Tensor]:
        return (each for each in parameters if each in self._unapplied and each.grad is not None)

    def _clip(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._is_stepping:
            raise InputError(
                "`clip_gradients` was called on a gradient that still holds the loss scale of "
                "float16, which may follow the layout. Call it in `on_before_optimizer_step`."
            )
        stock(*args, **kwargs)

    def _count_metric_updates(self) -> dict[str, int]:
        assert self._epoch is not None
        return {name: each.update_count for name, each in self._epoch.tally.metrics.named.items()}

    def _require_untouched_metrics(self) -> None:
        for name, updates in self._count_metric_updates().items():
            if updates > self._metric_updates[name]:
                raise InputError(
                    f'The metric "{name}" was updated in `training_step` itself, which every rank '
                    "runs, so the step would count once for each. Update it in the function that "
                    "`step.backward` is given, or pass the number to `self.log`."
                )

    def gradients_to_save(self) -> dict[str, Any]:
        module = self._trainer.lightning_module
        waiting = set(self._waiting(module.parameters()))
        own = {name: each.grad for name, each in module.named_parameters() if each in waiting}
        if Modules([module]).has_shards:
            own = shards.gathered(self._comm, own)
        return {"by_name": own, "scale": self._scale} if own else {}

    def load_gradients(self, saved: dict[str, Any]) -> None:
        if not saved:
            return
        module, self._scale = self._trainer.lightning_module, saved["scale"]
        own = shards.module_shards(module, saved["by_name"])
        for name, parameter in module.named_parameters():
            if name in own:
                parameter.grad = own[name].to(parameter.device, copy=True)
                self._unapplied.add(parameter)


def _sum(first: Tensor, second: Tensor) -> Tensor:
    return second.add_(first) if first.is_sparse else first.add_(second)
