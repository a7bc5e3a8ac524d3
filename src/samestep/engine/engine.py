"""One update's gradient as a transaction. `Run`, `backward` and the adapters all come here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from samestep.distributed.tensors import local_gradients
from samestep.engine.joint import joint_gradient
from samestep.engine.means import Counts, Expectations, mean_gradient
from samestep.engine.passes import Gradient, Job, Passes, Redo
from samestep.errors import InputError
from samestep.losses.terms import Joint, Loss


@contextmanager
def transaction(job: Job) -> Iterator[Passes]:
    """Passes whose buffers and gradients are undone on an error; other gradients never change."""
    others = {} if job.trains_all else _other_gradients(job)
    for parameter in others:
        parameter.grad = None
    passes = Passes(job)
    try:
        with job.comm.together(), job.modules.unsynced(), torch.set_grad_enabled(True):
            yield passes
    except BaseException:
        passes.reset()
        raise
    finally:
        for parameter, gradient in others.items():
            parameter.grad = gradient


def _other_gradients(job: Job) -> dict[Tensor, Tensor | None]:
    trained = set(map(id, job.parameters))
    return {p: p.grad for p in job.modules.parameters() if p.requires_grad and id(p) not in trained}


def compute_gradient(
    passes: Passes, loss: Loss, counts: Counts | None, expected: Expectations
) -> Gradient:
    """Leave the step's gradient, up to the returned factor, in `.grad` on every rank."""
    require_loss(loss)
    if counts is not None and (isinstance(loss, Joint) or not callable(counts)):
        raise InputError("`counts` is a function of a batch, and goes only with a loss of `Mean`s.")
    while True:
        try:
            if isinstance(loss, Joint):
                return joint_gradient(passes, loss, expected)
            return mean_gradient(passes, loss, counts, expected)
        except Redo:
            continue


def trained_and_frozen(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The frozen ones lose their last gradient, which an optimizer would apply again."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.grad = None
    return [parameter for parameter in parameters if parameter.requires_grad], frozen


def require_loss(loss: object) -> None:
    if not callable(loss) and not isinstance(loss, Joint):
        raise InputError(
            f"The loss is a {type(loss).__name__}. Pass a function that takes a batch and returns "
            "a `Mean`: samestep calls it once for each micro-batch."
        )


def clip_factor(norm: float, limit: float) -> float:
    """What torch's `clip_grad_norm_` would multiply a gradient of this norm by."""
    return min(1.0, limit / (norm + 1e-6))


def scale_gradients(parameters: Sequence[Tensor], factor: float) -> None:
    if factor != 1 and (gradients := local_gradients(parameters)):
        torch._foreach_mul_(gradients, factor)
