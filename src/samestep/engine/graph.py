"""Looks into the graph that a backward pass is about to run."""

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor


def nodes_behind(roots: Iterable[Tensor]) -> set[Any]:
    waiting = list({root.grad_fn for root in roots if root.grad_fn})
    seen = set(waiting)
    while waiting:
        for child, _ in waiting.pop().next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
    return seen


def leaves_behind(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    return (node.variable for node in nodes_behind(roots) if type(node) is accumulator)


def zero_gradients_of_empty(roots: list[Tensor], has_targets: list[Tensor | bool]) -> None:
    """Make means over nothing pass back zeros, as in one whole-batch pass, and not 0 / 0.

    Their backward pass must still run: FSDP communicates in it, and optimizers treat a gradient
    of zero and none at all differently. A device decides for itself, so that nothing is read.
    """
    pairs = list(zip(roots, has_targets, strict=True))
    sound = nodes_behind(root for root, known in pairs if known is True)
    users: dict[Any, list[Tensor]] = {}
    for root, known in pairs:
        for node in () if known is True else nodes_behind([root]) - sound:
            users.setdefault(node, []).extend([known] if isinstance(known, Tensor) else [])
    for node, flags in users.items():
        if node.next_functions:
            node.register_hook(partial(_zeros_unless, reduce(or_, flags) if flags else None))


def _zeros_unless(is_used: Tensor | None, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    def guarded(gradient: Any) -> Any:
        # A sparse one comes straight from zeros, and its rows say what was looked up.
        if gradient is None or gradient.is_sparse:
            return gradient
        if is_used is None:
            return torch.zeros_like(gradient)
        return torch.where(is_used.to(gradient.device), gradient, 0)

    return tuple(map(guarded, gradients))
