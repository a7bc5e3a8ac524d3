"""samestep's promise for Lightning's Trainer: pass `strategy=SameStepStrategy(...)`."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING or find_spec("lightning"):
    from samestep.lightning.unified import SameStepStrategy
elif find_spec("pytorch_lightning"):
    from samestep.lightning.pytorch_lightning import SameStepStrategy
else:
    raise ModuleNotFoundError(
        '`samestep.lightning` needs Lightning. In the clone, run `pip install ".[lightning]"`.',
        name="lightning",
    )

from samestep.lightning.manual import ManualStep

__all__ = ["ManualStep", "SameStepStrategy"]
