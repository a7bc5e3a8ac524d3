"""Runs the hooks on parameters once, on the whole step's gradient, as one pass over it would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.tensors import is_sharded


class GradientHooks:
    """Autograd would call them for each micro-batch, with a partial sum at a provisional scale."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._held = [
            (p, _take(p._backward_hooks), _take(p._post_accumulate_grad_hooks))
            for p in parameters
            if p._backward_hooks or p._post_accumulate_grad_hooks
        ]

    def __bool__(self) -> bool:
        return bool(self._held)

    def run(self) -> None:
        with torch.no_grad():
            for parameter, before, after in self._held:
                if parameter.grad is not None:
                    _run(parameter, before, after)

    def give_back(self) -> None:
        for parameter, before, after in self._held:
            if before:
                parameter._backward_hooks.update(before)
            if after:
                parameter._post_accumulate_grad_hooks.update(after)


def _take(hooks: dict[int, Any] | None) -> dict[int, Any]:
    taken = dict(hooks or {})
    if hooks:
        hooks.clear()
    return taken


def _run(parameter: Tensor, before: dict[int, Any], after: dict[int, Any]) -> None:
    # FSDP never calls the first kind.
    for hook in () if is_sharded(parameter) else before.values():
        if (changed := hook(parameter.grad)) is not None:
            parameter.grad = changed
    for hook in after.values():
        hook(parameter)
