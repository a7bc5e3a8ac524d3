"""Stops a resume whose optimizer or schedule differs from the one that the run began with.

Loading a checkpoint overwrites those settings, or applies them to half a run.
"""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

from samestep.arguments import differences
from samestep.checkpoint.settings import function_values, optimizer_settings, scheduler_settings
from samestep.errors import CheckpointError, raised_on_all_ranks

_SHOWN = 4
_trained: WeakSet[Any] = WeakSet()
"""Optimizers that no longer show what they were made with."""


class Settings:
    """Make it before the optimizers and schedulers have stepped or loaded a state."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        self._optimizers = list(optimizers)
        self._schedulers = list(schedulers)
        self._initial = self._read()

    def note_training(self) -> None:
        _trained.update(self._optimizers)

    def dump(self) -> dict[str, Any]:
        """JSON-ready."""
        updates = [max(0, int(getattr(each, "last_epoch", 0))) for each in self._schedulers]
        return {
            "initial": self._initial,
            "latest": self._read(),
            "updates": updates,
            "functions": self._functions(updates),
        }

    def require_same(self, saved: Mapping[str, Any]) -> None:
        """Every rank must call."""
        # What equals the latest value is not lost by loading: the script has followed the run.
        own = {n: v for n, v in self._initial.items() if (n, v) not in saved["latest"].items()}
        is_used = any(each in _trained for each in self._optimizers)
        changed = [] if is_used else differences(saved["initial"], own, "")
        changed += differences(saved["functions"], self._functions(saved["updates"]), "")
        if changed:
            shown = "; ".join(changed[:_SHOWN]) + ("; ..." if changed[_SHOWN:] else "")
            raise raised_on_all_ranks(
                CheckpointError(
                    f"The checkpoint's run began with other settings ({shown}), so the resumed "
                    "run would follow neither the old rate and schedule nor the new. Restore them "
                    "(a schedule that decays over the run changes with its length), or load only "
                    "the weights and start a new run."
                )
            )
        self._initial = saved["initial"]

    def _read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for role, objects, read in (
            ("optimizer", self._optimizers, optimizer_settings),
            ("scheduler", self._schedulers, scheduler_settings),
        ):
            found[f"the {role}"] = ", ".join(type(each).__name__ for each in objects)
            for nth, each in enumerate(objects, 1):
                found |= {f"{role} {nth}: {name}": value for name, value in read(each).items()}
        return found

    def _functions(self, updates: Sequence[int]) -> dict[str, Any]:
        return {
            f"scheduler {nth}: {name}": value
            for nth, (each, done) in enumerate(zip(self._schedulers, updates, strict=False), 1)
            for name, value in function_values(each, done).items()
        }
