"""The engine, for a framework that applies each gradient itself."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from samestep import arguments
from samestep.data.planned import PlannedStep
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import held_by
from samestep.engine.findings import accepted_outcomes
from samestep.engine.job import Job
from samestep.engine.loss_scale import scale_of
from samestep.engine.step_engine import Settings, StepEngine
from samestep.engine.step_gradient import StepGradient
from samestep.engine.unfrozen import Unfrozen
from samestep.errors import InputError
from samestep.losses.terms import Loss
from samestep.modules.wrappers import Modules, distinct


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
        self.is_clipped = self.is_all_in_model = False
        self.unfrozen: Unfrozen | None = None
        """Set it when training begins, before a hook can unfreeze anything."""

    @property
    def is_sharded(self) -> bool:
        return self._comm.size > 1 and bool(self._modules and self._modules.sharded)

    def gradient(
        self,
        step: PlannedStep,
        loss: Loss,
        model: nn.Module,
        optimizer: Any,
        scaler: Any,
        clip_norm: Callable[[Sequence[Tensor]], float | None],
        owners: Sequence[Any] = (),
        counts: Callable[[Any], Any] | None = None,
        rider: Callable[[], Any] | None = None,
    ) -> StepGradient:
        """Leave it in `.grad`, scaled as `scaler` expects. Every rank must call.

        With no scaler it is also clipped, to what `clip_norm` gives for the trained parameters.
        That saves the framework two passes over the gradient, which shows in a short step.
        """

        def limit(job: Job) -> float | None:
            found = clip_norm(job.parameters) if scale is None else None
            self.is_clipped = found is not None
            return found

        def checked_rider() -> Any:
            # Before the ranks meet, so that none goes on to an update when another has to stop.
            self._refuse_new_parameters(optimizer, len(held))
            return rider and rider()

        if self._modules is None:
            self._modules = Modules([model])
            self._modules.refuse_unsupported(self._comm.size)
        modules = self._modules = self._modules.refreshed()
        modules.reshard()
        held = held_by(optimizer)
        own = modules.parameters()
        self.parameters = distinct([*own, *held])
        self.is_all_in_model = len(own) == len(self.parameters)
        if not any(parameter.requires_grad for parameter in self.parameters):
            raise InputError("No parameter requires a gradient. Unfreeze those that should learn.")
        if self.unfrozen:
            self.unfrozen.begin(own, held, held)
        scale = scale_of(scaler, modules.device, replays=True)
        gradient = self._engine.gradient(
            step,
            loss,
            modules,
            self.parameters,
            counts=counts,
            loss_scale=scale,
            clip_norm=limit,
            owners=owners,
            rider=checked_rider if rider else None,
            unfrozen=self.unfrozen,
        )
        self._refuse_new_parameters(optimizer, len(held))
        return gradient

    def _refuse_new_parameters(self, optimizer: Any, held: int) -> None:
        if sum(len(group["params"]) for group in optimizer.param_groups) == held:
            return
        if len(distinct(self.parameters + held_by(optimizer))) > len(self.parameters):
            raise InputError(
                "New parameters were made while the loss was computed, which happens for each "
                "micro-batch and differs between ranks. Make them in a hook, between steps."
            )
