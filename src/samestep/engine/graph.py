"""Looks into the graph that a backward pass is about to run."""

from collections.abc import Iterable, Iterator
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


def zero_gradients_of(spoiled: list[Tensor], sound: list[Tensor]) -> None:
    """Make means over nothing pass back zeros, as in one whole-batch pass, and not 0 / 0.

    Their backward pass must still run: FSDP communicates in it, and optimizers treat a gradient
    of zero and none at all differently.
    """
    for node in nodes_behind(spoiled) - nodes_behind(sound):
        if node.next_functions:
            node.register_hook(_zeros)


def _zeros(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    # A sparse one comes straight from zeros, and its rows say what was looked up.
    return tuple(g if g is None or g.is_sparse else torch.zeros_like(g) for g in gradients)
