"""The factor that keeps a float16 gradient in range."""

import math
from dataclasses import dataclass
from typing import Any

import torch

_LOWEST_SCALE = 2.0**-8


@dataclass
class LossScale:
    """GradScaler's rule and defaults. The optimizer is never called on an overflow."""

    value: float = 2.0**16
    good_updates: int = 0

    GROWTH_INTERVAL = 2000
    lowest = _LOWEST_SCALE
    """A step that overflows is replayed at half the scale, down to this one."""
    stays_in_gradient = False

    def settle(self, scale: float, applies: bool) -> None:
        """Note the last scale that a step tried."""
        if not applies:
            return
        if scale < self.value:
            self.value, self.good_updates = scale, 0
        self.good_updates += 1
        if self.good_updates == self.GROWTH_INTERVAL:
            self.value, self.good_updates = min(2 * self.value, 2.0**64), 0


class ScalerScale:
    """A GradScaler's scale for one step. Its owner unscales the gradient and steps the scaler."""

    stays_in_gradient = True

    def __init__(self, scaler: Any, *, replays: bool) -> None:
        self.value = float(scaler.get_scale())
        self.lowest = _LOWEST_SCALE if replays else math.inf
        self._scaler = scaler if replays else None

    def settle(self, scale: float, applies: bool) -> None:
        if self._scaler is not None:
            # Also when unchanged: it forgets the `unscale_` of a step that made no update.
            self._scaler.update(scale if applies else self.value)


def scale_of(scaler: Any, device: torch.device, *, replays: bool) -> ScalerScale | None:
    if scaler is None or not scaler.is_enabled():
        return None
    scaler.scale(torch.zeros((), device=device))  # Its `step` and `update` fail before any use.
    return ScalerScale(scaler, replays=replays)
