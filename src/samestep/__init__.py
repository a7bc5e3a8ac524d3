"""A PyTorch training step that means one thing on any layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.checkpoint.finding import checkpoints
    from samestep.checkpoint.loading import load_weights
    from samestep.data.pack import pack
    from samestep.data.plan import Plan
    from samestep.data.streams.stream import Stream
    from samestep.distributed.joining import device, is_main
    from samestep.distributed.launch.launcher import launch
    from samestep.errors import SamestepError, SamestepWarning
    from samestep.losses.terms import Collect, Joint, Mean, Product, Sum
    from samestep.training.backward import backward
    from samestep.training.evaluate import evaluate
    from samestep.training.learner import Learner
    from samestep.training.run import Run
    from samestep.training.step import Step

__all__ = [
    "Collect",
    "Joint",
    "Learner",
    "Mean",
    "Plan",
    "Product",
    "Run",
    "SamestepError",
    "SamestepWarning",
    "Step",
    "Stream",
    "Sum",
    "backward",
    "checkpoints",
    "device",
    "evaluate",
    "is_main",
    "launch",
    "load_weights",
    "pack",
]

# Names load on first use, so that the command line and `Plan` start without torch.
_HOMES = {
    "checkpoint.finding": ["checkpoints"],
    "checkpoint.loading": ["load_weights"],
    "data.pack": ["pack"],
    "data.plan": ["Plan"],
    "data.streams.stream": ["Stream"],
    "distributed.joining": ["device", "is_main"],
    "distributed.launch.launcher": ["launch"],
    "errors": ["SamestepError", "SamestepWarning"],
    "losses.terms": ["Collect", "Joint", "Mean", "Product", "Sum"],
    "training.backward": ["backward"],
    "training.evaluate": ["evaluate"],
    "training.learner": ["Learner"],
    "training.run": ["Run"],
    "training.step": ["Step"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"samestep.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
