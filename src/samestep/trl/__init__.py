"""Drop-ins for TRL's trainers whose steps mean the same on any layout."""

from importlib.util import find_spec

if find_spec("trl") is None:
    raise ModuleNotFoundError(
        '`samestep.trl` needs trl. Install it with `pip install ".[trl]"` in a clone of samestep.',
        name="trl",
    )

from samestep.trl.dpo import SameStepDPOTrainer
from samestep.trl.sft import SameStepSFTTrainer

__all__ = ["SameStepDPOTrainer", "SameStepSFTTrainer"]
