"""Stops a resume whose optimizer or schedule differs from the one that the run began with.

Loading a checkpoint overwrites those settings, or applies them to half a run. A branch takes the
script's instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

from samestep.arguments import differences, in_brief
from samestep.checkpoint.branching import ScriptRates, can_be_replayed
from samestep.checkpoint.settings import function_values, optimizer_settings, scheduler_settings
from samestep.errors import CheckpointError, raised_on_all_ranks

_ON_A_PLATEAU = ("ReduceLROnPlateau", "GreedyLR")
_trained: WeakSet[Any] = WeakSet()
"""Optimizers that no longer show what they were made with."""


class Settings:
    """Make it before the optimizers and schedulers have stepped or loaded a state."""

    def __init__(
        self, optimizers: Sequence[Any], schedulers: Sequence[Any], *, branches: bool
    ) -> None:
        self._optimizers = list(optimizers)
        self._schedulers = list(schedulers)
        self._initial = self._read()
        # Now, since a callback may add the groups of the parent's run before its state is loaded.
        self._rates = ScriptRates(optimizers, schedulers) if branches else None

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
            shown = in_brief(changed)
            raise raised_on_all_ranks(
                CheckpointError(
                    f"The checkpoint's run began with other settings ({shown}), so the resumed "
                    "run would follow neither the old rate and schedule nor the new. Restore them "
                    "(a schedule that decays over the run changes with its length). To go on with "
                    "the new ones, pass the checkpoint as `resume_from=`, with a new directory."
                )
            )
        self._initial = saved["initial"]

    def branch(self, saved: Mapping[str, Any] | None) -> "Branch":
        """`saved` is what `dump` gave in the parent's run; None for a stock checkpoint."""
        old = saved["initial"] if saved else {}
        for line in differences(old, {"the optimizer": self._initial["the optimizer"]}, ""):
            raise raised_on_all_ranks(
                CheckpointError(
                    f"A branch keeps the optimizer's state, but {line}. Restore it, or load only "
                    "the weights and start a new run."
                )
            )
        assert self._rates is not None
        began = [_of(old, f"optimizer {nth + 1}: ") for nth in range(len(self._optimizers))]
        updates = saved["updates"] if saved else []
        schedulers = [_of(old, f"scheduler {nth + 1}: ") for nth in range(len(updates))]
        is_new = (
            not saved
            or self._rates.has_new_schedule(began, schedulers)
            or bool(differences(saved["functions"], self._functions(updates), ""))
        )
        counts = [
            None if old.get(f"scheduler {nth}: type") in _ON_A_PLATEAU else count
            for nth, count in enumerate(updates, 1)
        ]
        return Branch(is_new, counts, self._schedulers, self._rates, began)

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


class Branch(NamedTuple):
    """Gives the loaded optimizers the script's rates and schedules."""

    has_new_schedule: bool
    """If so, the schedulers must not load the checkpoint's states."""
    parents_counts: list[int | None]
    """How often each of the checkpoint's schedulers was stepped, if that follows a clock."""
    schedulers: Sequence[Any]
    rates: ScriptRates
    began: list[dict[str, Any]]
    """The settings that each of the parent's optimizers was made with."""

    def apply(self, taken: Sequence[int | None], left: int) -> None:
        """Every rank must call, once the optimizers are loaded.

        `taken` is how often the run would have stepped each scheduler, or None if nothing tells.
        `left` is how often the branch is yet to step the first.
        """
        try:
            counts = (
                list(map(_to_replay, self.schedulers, taken)) if self.has_new_schedule else None
            )
            self.rates.apply(
                self.began, counts, [left * (not n) for n in range(len(self.schedulers))]
            )
        except CheckpointError as error:
            raise raised_on_all_ranks(error) from None


def _of(settings: Mapping[str, Any], start: str) -> dict[str, Any]:
    return {name.removeprefix(start): v for name, v in settings.items() if name.startswith(start)}


def _to_replay(scheduler: Any, taken: int | None) -> int:
    if any(kind.__name__ in _ON_A_PLATEAU for kind in type(scheduler).__mro__):
        return 0  # It follows a metric, so it starts anew.
    if taken is None or not can_be_replayed(scheduler):
        raise CheckpointError(
            f"A branch brings its new schedule to the checkpoint's step, but your own code steps "
            f"the {type(scheduler).__name__}, and the checkpoint does not say how. Keep the rate "
            "and schedule, or set the rate from `global_step` in place of that scheduler."
        )
    return taken
