"""The factor that keeps a float16 gradient in range."""

from dataclasses import dataclass


@dataclass
class LossScale:
    """GradScaler's rule and defaults. The optimizer is never called on an overflow."""

    value: float = 2.0**16
    good_updates: int = 0

    GROWTH_INTERVAL = 2000

    def record_success(self, scale: float) -> None:
        if scale < self.value:
            self.value, self.good_updates = scale, 0
        self.good_updates += 1
        if self.good_updates == self.GROWTH_INTERVAL:
            self.value, self.good_updates = min(2 * self.value, 2.0**64), 0
