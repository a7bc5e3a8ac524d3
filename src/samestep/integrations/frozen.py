"""Carries through a checkpoint which parameters a run has frozen or unfrozen on its way.

The frameworks save no `requires_grad`, and a resume does not repeat the hook that changed it.
"""

from collections.abc import Mapping

from torch import nn

from samestep.modules.wrappers import plain_name


class Frozen:
    """Make it once the script and its first hooks have set the model up."""

    def __init__(self, model: nn.Module, saved: Mapping[str, bool]) -> None:
        """`saved` is what `changes` gave for the loaded checkpoint."""
        self._model = model
        self._began = {name: each.requires_grad for name, each in self._named().items()}
        for name, parameter in self._named().items():
            if name in saved:
                parameter.requires_grad_(saved[name])

    def changes(self) -> dict[str, bool]:
        now = {name: each.requires_grad for name, each in self._named().items()}
        return {name: flag for name, flag in now.items() if flag != self._began.get(name, flag)}

    def _named(self) -> dict[str, nn.Parameter]:
        model = self._model
        return {plain_name(model, name): each for name, each in model.named_parameters()}
