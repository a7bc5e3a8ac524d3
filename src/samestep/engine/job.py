"""What one gradient is computed from."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from samestep.data.planned import PlannedStep
from samestep.data.step_input import StepInput
from samestep.engine.gradients import Gradients
from samestep.engine.hooks import GradientHooks
from samestep.engine.passes import Counts
from samestep.engine.unfrozen import Unfrozen
from samestep.errors import InputError
from samestep.losses.terms import Joint, Loss, functions_of, require_loss
from samestep.modules.attributes import is_users_object
from samestep.modules.wrappers import Modules

_IS_CPU = attrgetter("is_cpu")


class Job:
    gradients: Gradients
    """Those of the latest pass."""
    hooks: GradientHooks
    rider: Callable[[], Any] | None = None
    without_optimizer: Unfrozen | None = None

    def __init__(
        self,
        step: StepInput,
        loss: Loss,
        modules: Modules,
        parameters: Sequence[Tensor],
        autocast: Callable[[], AbstractContextManager[Any]],
        counts: Counts | None = None,
        owners: Sequence[Any] = (),
    ) -> None:
        require_loss(loss)
        if counts is not None and (isinstance(loss, Joint) or not callable(counts)):
            raise InputError(
                "`counts` is a function of a batch, and goes only with a loss of `Mean`s."
            )
        self.step = step
        self.is_grouped = isinstance(step, PlannedStep) and step.feed.plan.norm_group is not None
        """Whether the plan gives BatchNorm its groups."""
        self.loss = loss
        self.modules = modules
        self.autocast = autocast
        self.function = functions_of(loss)[0] if isinstance(loss, Joint) else loss
        """The user's, which takes a batch."""
        self.counts = counts
        # A loss may be an object that keeps state, or a method of one.
        owner = getattr(self.function, "__self__", self.function)
        self.owners = [*owners, owner] if is_users_object(owner) else owners
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        """Those that get the gradient, in the same order on every rank."""
        self.frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        """Those that join them, should the loss unfreeze them."""

    @property
    def title(self) -> str:
        """Opens a message about this job."""
        return self.step.label[0].upper() + self.step.label[1:]

    @property
    def is_on_cpu(self) -> bool:
        return not self.modules.has_shards and all(map(_IS_CPU, self.parameters))

    @property
    def syncs_batch_norm(self) -> bool:
        """On GPUs, a collective of ours could then overtake one of its own, and both would hang."""
        return not self.is_grouped and bool(self.modules.of_type(nn.SyncBatchNorm))

    def untrained(self) -> list[Tensor]:
        """The modules' other parameters that a backward pass may reach."""
        return self.modules.trainable_besides(self.parameters)

    def clear_gradients(self) -> None:
        """A frozen parameter loses its last gradient too, which an optimizer would apply again."""
        for parameter in self.parameters + self.frozen:
            parameter.grad = None

    def unfrozen(self) -> list[int]:
        return [index for index, parameter in enumerate(self.frozen) if parameter.requires_grad]

    def unfreeze(self, indices: Collection[int]) -> None:
        self.parameters += [self.frozen[index].requires_grad_() for index in sorted(indices)]
        self.frozen = [p for index, p in enumerate(self.frozen) if index not in indices]
