"""The strategy for the `pytorch_lightning` package, whose Trainer takes only its own classes."""

from pytorch_lightning.strategies import DDPStrategy, Strategy

from samestep.lightning.manual import ManualStep
from samestep.lightning.strategy import SameStep

__all__ = ["ManualStep", "SameStepStrategy"]


class SameStepStrategy(SameStep, DDPStrategy):  # type: ignore[misc]
    __doc__ = SameStep.__doc__
    _plain = Strategy
    _home = "pytorch_lightning; for lightning.pytorch, import samestep.lightning"
