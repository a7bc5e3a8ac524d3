"""Stops a resume that trains other parameters than its checkpoint's run did.

The frameworks give an optimizer's state to its parameters by position, and save no names.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from samestep.arguments import in_brief
from samestep.errors import CheckpointError, raised_on_all_ranks
from samestep.modules.wrappers import plain_name


class Trainable:
    """Make it before any hook of the training has run."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._began = _frozen(model)

    def dump(self, optimizers: Iterable[Any]) -> dict[str, Any]:
        """JSON-ready."""
        return {
            "began_frozen": self._began,
            "frozen": _frozen(self._model),
            "held": self._held(optimizers),
        }

    def require_same_frozen(self, saved: Mapping[str, Any] | None) -> None:
        """Every rank must call, unless it branches."""
        if not saved:
            return
        own, began, latest = set(self._began), set(saved["began_frozen"]), set(saved["frozen"])
        # A script may follow its run, and freeze at once what a hook had frozen by then.
        if changed := (own ^ began) & (own ^ latest) & _named(self._model).keys():
            lines = [f"`{n}` was {'not ' * (n in own)}frozen" for n in sorted(changed)]
            raise raised_on_all_ranks(
                CheckpointError(
                    f"The checkpoint's run trained other layers ({in_brief(lines)}). Restore "
                    "them. To go on with these, pass the checkpoint as `resume_from=`, with a new "
                    "directory and an optimizer of the same parameters."
                )
            )
        self._began = saved["began_frozen"]

    def require_same_held(self, saved: Mapping[str, Any] | None, optimizers: Sequence[Any]) -> None:
        """Every rank must call, before the optimizers load."""
        old, new = saved and saved["held"], self._held(optimizers)
        if old and new and old != new:
            raise raised_on_all_ranks(
                CheckpointError(
                    "The optimizer holds other parameters than the checkpoint's, so its state does "
                    "not fit. Freeze the same layers before it is made (a callback may freeze more "
                    "afterwards), or load only the weights and start a new run."
                )
            )

    def _held(self, optimizers: Iterable[Any]) -> str | None:
        """A digest of the names. None if some have none, as while FSDP has gathered them."""
        names = {id(each): name for name, each in _named(self._model).items()}
        held = [id(p) for each in optimizers for g in each.param_groups for p in g["params"]]
        if not names.keys() >= set(held):
            return None
        return hashlib.sha256(repr(sorted(names[each] for each in held)).encode()).hexdigest()


def _frozen(model: nn.Module) -> list[str]:
    return [name for name, each in _named(model).items() if not each.requires_grad]


def _named(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(model, name): each for name, each in model.named_parameters()}
