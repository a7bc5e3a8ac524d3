"""The engine, for a framework that applies each gradient itself."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from samestep import arguments
from samestep.data.planned import PlannedStep
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import held_by
from samestep.engine.findings import accepted_outcomes
from samestep.engine.loss_scale import scale_of
from samestep.engine.step_engine import Settings, StepEngine
from samestep.engine.step_gradient import StepGradient
from samestep.errors import InputError
from samestep.losses.terms import Mean
from samestep.modules.wrappers import Modules


def adapter_settings(on_nonfinite: str, audit: bool, accept: Any) -> Settings:
    arguments.one_of("on_nonfinite", on_nonfinite, ("raise", "skip"))
    return Settings(on_nonfinite=on_nonfinite, audits=bool(audit), accept=accepted_outcomes(accept))


class AdaptedEngine:
    """One for each call of training."""

    def __init__(self, comm: Communicator, settings: Settings) -> None:
        self._comm = comm
        self._engine = StepEngine(comm, settings)
        self.findings = self._engine.findings
        self._modules: Modules | None = None
        self.parameters: list[Tensor] = []
        """The model's and the optimizer's in the latest step, each once."""

    def gradient(
        self,
        step: PlannedStep,
        loss: Callable[[Any], Mean],
        model: nn.Module,
        optimizer: Any,
        scaler: Any,
        owners: Sequence[Any] = (),
    ) -> StepGradient:
        """Leave it in `.grad`, scaled as `scaler` expects. Every rank must call."""
        if self._modules is None:
            self._modules = Modules([model])
            self._modules.refuse_unsupported(self._comm.size)
        modules = self._modules = self._modules.refreshed()
        held = held_by(optimizer)
        known: dict[int, Tensor] = {id(p): p for p in (*modules.parameters(), *held)}
        self.parameters = list(known.values())
        if not any(parameter.requires_grad for parameter in self.parameters):
            raise InputError("No parameter requires a gradient. Unfreeze those that should learn.")
        scale = scale_of(scaler, modules.device, replays=True)
        gradient = self._engine.gradient(
            step, loss, modules, self.parameters, loss_scale=scale, owners=owners
        )
        if len(now := held_by(optimizer)) != len(held) and not known.keys() >= set(map(id, now)):
            raise InputError(
                "New parameters were made while the loss was computed, which happens for each "
                "micro-batch and differs between ranks. Make them in a hook, between steps."
            )
        return gradient
