"""Clips with the norm that the engine has found, unless the user's code could see the difference.

Lightning's own clipping reads the gradient twice more. It stays in charge when a hook runs before
it, since nothing shows whether that hook changed a gradient: `.data` leaves no trace.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from torch import Tensor

from samestep.distributed.tensors import held_by
from samestep.lightning.refusals import LIGHTNING_PACKAGES

# All that runs from the end of `training_step` to the end of clipping, on the module, the
# callbacks, the precision plugin and the strategy.
_ON_THE_WAY = frozenset(
    {
        "_after_closure",
        "_clip_gradients",
        "_wrap_closure",
        "backward",
        "clip_grad_by_norm",
        "clip_gradients",
        "configure_gradient_clipping",
        "main_params",
        "on_after_backward",
        "on_before_backward",
        "on_before_optimizer_step",
        "on_before_zero_grad",
        "optimizer_step",
        "optimizer_zero_grad",
        "post_backward",
        "pre_backward",
    }
)


class Clipping:
    """Stands in for the precision plugin's `clip_grad_by_norm` until `undo` closes."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self.is_done = False
        """Whether the open step's gradient is clipped already."""
        self._trainer = trainer
        plugin = trainer.precision_plugin
        # For this fit alone: a notebook may add a hook to a class before the next.
        self._overrides_hooks = cache(_overrides_hooks)
        self._is_in_place = not self._has_own_hooks(plugin)
        if self._is_in_place:
            self._lightnings = plugin.clip_grad_by_norm
            plugin.clip_grad_by_norm = self._clip_unless_done
            undo.callback(delattr, plugin, "clip_grad_by_norm")

    def limit(self, parameters: Sequence[Tensor]) -> float | None:
        """The norm that the engine may clip these parameters' gradient to, in Lightning's place."""
        trainer = self._trainer
        limit = trainer.gradient_clip_val
        by_norm = trainer.gradient_clip_algorithm in (None, "norm")
        if not (self._is_in_place and by_norm and limit and limit > 0):
            return None
        owners = (trainer.lightning_module, trainer.strategy, *trainer.callbacks)
        if any(map(self._has_own_hooks, owners)):
            return None
        # Lightning's norm counts each parameter as often as its optimizer holds it.
        held = held_by(trainer.optimizers[0])
        once = set(map(id, held))
        return limit if len(once) == len(held) and once.issuperset(map(id, parameters)) else None

    def _clip_unless_done(self, optimizer: Any, clip_val: float) -> None:
        is_done, self.is_done = self.is_done, False
        if not is_done:
            self._lightnings(optimizer, clip_val)

    def _has_own_hooks(self, owner: Any) -> bool:
        return not vars(owner).keys().isdisjoint(_ON_THE_WAY) or self._overrides_hooks(
            owner.__class__
        )


def _overrides_hooks(kind: type) -> bool:
    return any(
        base.__module__.partition(".")[0] not in (*LIGHTNING_PACKAGES, "samestep")
        and not _ON_THE_WAY.isdisjoint(vars(base))
        for base in kind.__mro__
    )
