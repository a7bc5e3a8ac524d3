"""Measures, at a few steps, how far the loop itself changes weights between two updates.

In most runs that is exactly 0, so it shows a hand-written decay however far two runs have drifted.
"""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.tensors import held_by
from samestep.record.sketch import Rings

_BITS = 3


def is_probed(step: int) -> bool:
    """The first eight steps, and then four for each doubling."""
    return not step % (1 << max(step.bit_length() - _BITS, 0))


class Edits:
    """For one model whose weights are whole on this rank."""

    def __init__(self, optimizers: Any, rings: Rings, hooks: ExitStack) -> None:
        self.is_on = False
        self._rings = rings
        self._left: dict[int, tuple[list[Tensor], Tensor | None]] = {}
        for nth, optimizer in enumerate(optimizers):
            hook = torch.compiler.disable(partial(self._after_step, nth))
            with suppress(AttributeError):  # A wrapper that never ran `Optimizer.__init__`.
                hooks.enter_context(optimizer.register_step_post_hook(hook))

    def _after_step(self, nth: int, optimizer: Any, *_: Any) -> None:
        self._left.pop(nth, None)
        if self.is_on:
            with suppress(Exception):  # What cannot be read stays unknown.
                weights = [each for each in held_by(optimizer) if each.requires_grad]
                self._left[nth] = weights, self._ring(weights)

    def take(self) -> Tensor | None:
        """The relative change since the last update, if that was probed."""
        if not self._left:
            return None
        left, self._left = self._left.values(), {}
        rings = [(then, self._ring(weights)) for weights, then in left if then is not None]
        if not rings:
            return None
        before, after = (
            torch.cat([r.to(rings[0][0].device) for r in own]) for own in zip(*rings, strict=True)
        )
        found: Tensor = (after - before).norm() / before.norm()
        return found

    def _ring(self, weights: list[Tensor]) -> Any:
        return self._rings.of([each.detach() for each in weights])
