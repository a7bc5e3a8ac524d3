"""Stops a loop that steps a learner's optimizer on the gradient that its update has applied.

That gradient stays in `.grad`. A few of its numbers are kept to know it by, even once clipped.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from samestep.checkpoint.compat import version_of
from samestep.distributed.tensors import held_by, local
from samestep.engine.findings import STEPPED_TWICE, how_to_accept
from samestep.errors import InputError

# Any two gradients of a scalar are multiples of each other, as are those of two classes' biases.
_LEAST_NUMBERS, _MOST_NUMBERS = 8, 64


class _Witness(NamedTuple):
    """One parameter's gradient, as an update left it."""

    number: int
    name: str
    parameter: Tensor
    gradient: weakref.ref[Tensor]
    version: int
    numbers: Tensor


class AppliedGradients:
    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._witnesses: dict[int, _Witness] = {}
        for optimizer in optimizers:
            # A wrapper that skips `Optimizer.__init__` runs no hooks.
            if "_optimizer_step_pre_hooks" in vars(optimizer):
                hook = optimizer.register_step_pre_hook(partial(_before_step, self._witnesses))
                weakref.finalize(self, hook.remove)

    def note(self, number: int, name: str, optimizer: Optimizer) -> None:
        """After an update."""
        found = None
        for parameter in reversed(list(held_by(optimizer))):
            if (gradient := parameter.grad) is not None:
                found = parameter, gradient
                if gradient.numel() >= _LEAST_NUMBERS:
                    break
        if found:
            parameter, gradient = found
            kept = weakref.ref(gradient), version_of(gradient), _first_numbers(gradient).clone()
            self._witnesses[id(optimizer)] = _Witness(number, name, parameter, *kept)

    def forget(self, optimizer: Optimizer) -> None:
        self._witnesses.pop(id(optimizer), None)


def _before_step(witnesses: dict[int, _Witness], optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not (witness := witnesses.get(id(optimizer))):
        return
    has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
    if not has_closure and _is_still_there(witness, optimizer):
        raise InputError(
            f'The loop steps the {type(optimizer).__name__} of "{witness.name}" on the gradient '
            f"that `update` has applied in step {witness.number}, so it would be applied twice. "
            "Remove that `step()`, and leave any clipping to the learner's `clip_norm`. "
            + how_to_accept(STEPPED_TWICE)
        )


def _is_still_there(witness: _Witness, optimizer: Optimizer) -> bool:
    gradient = witness.parameter.grad
    if gradient is None or gradient is not witness.gradient():
        return False
    # Clipping is one write. Zeroing and filling again are two.
    if (writes := version_of(gradient) - witness.version) > 1:
        return False
    before, now = witness.numbers, _first_numbers(gradient)
    if not now.any():
        others = (local(p.grad) for p in held_by(optimizer) if p.grad is not None)
        return not writes and not before.any() and any(each.any() for each in others)
    rounding = 4 * torch.finfo(now.dtype).eps
    return torch.allclose(now / now.abs().max(), before / before.abs().max(), 0, rounding)


def _first_numbers(gradient: Tensor) -> Tensor:
    own = local(gradient)
    return torch.empty(0) if own.layout != torch.strided else own.reshape(-1)[:_MOST_NUMBERS]
