"""Lets a manual `training_step` log a name under which a loss's term is logged already.

Lightning refuses a second call for a name with other arguments. The user's call wins.
"""

from collections.abc import Callable
from typing import Any

from samestep.lightning import compat
from samestep.lightning.entries import How

_PLAIN = How(False, None, True, False, "mean", True)
"""As returned terms are logged."""


class OwnLogs:
    """Those of one epoch. It reads Lightning's records, which a checkpoint carries too."""

    def __init__(self, trainer: Any, forget: Callable[[str], Any]) -> None:
        self._trainer = trainer
        self._forget = forget
        self._latest: dict[str, tuple[float, float]] = {}
        """The value and the weight of each name in the latest backward pass."""

    def gives_way(self, name: str, how: How, value: float, weight: float) -> bool:
        """Whether a value of a loss is left for `training_step` to log."""
        if how != _PLAIN:
            return False
        self._latest[name] = value, weight
        record = compat.training_record(self._trainer, name)
        return record is not None and not compat.is_plain_and_reduced(record)

    def log(
        self, stock: Callable[..., None], name: str, value: Any, *more: Any, **how: Any
    ) -> None:
        """Stands in for `module.log` outside the losses."""
        if name in self._latest:
            record = compat.training_record(self._trainer, name)
            if record is not None and compat.is_plain_and_reduced(record):
                compat.drop_training_record(self._trainer, name)
                self._forget(name)
            known, weight = self._latest[name]
            if isinstance(value, float) and value == known and how.get("batch_size") is None:
                how["batch_size"] = weight  # An epoch's mean weighs a `Mean` by its count.
        stock(name, value, *more, **how)
