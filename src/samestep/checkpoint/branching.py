"""A branch keeps a checkpoint's optimizer state, and takes the script's rates and schedule."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from samestep.arguments import differences
from samestep.checkpoint.compat import with_inner
from samestep.checkpoint.schedules import Trial
from samestep.checkpoint.settings import (
    MACHINE_SETTINGS,
    Settings,
    optimizer_settings,
    scheduler_settings,
)
from samestep.errors import CheckpointError

# What schedulers write, so that the checkpoint holds the old schedule's values.
_SCHEDULED = ("lr", "initial_lr", "momentum", "betas")
# OneCycleLR and CyclicLR keep their arguments in the groups.
_SHAPES_A_SCHEDULE = re.compile(r"groups\[\d+\]\.((initial_|min_|max_)?lr|(base|max)_momentum)")
_HOLDS_A_RATE = re.compile(r"\b(base_lrs|_last_lr)\b")
# Settings for which an optimizer makes state at its first step alone.
_NEEDS_STATE = {
    "Adam": {"amsgrad": "max_exp_avg_sq"},
    "AdamW": {"amsgrad": "max_exp_avg_sq"},
    "RMSprop": {"momentum": "momentum_buffer", "centered": "grad_avg"},
    "Adafactor": {"beta1": "exp_avg"},
}
_MOST_STEPS_TRIED = 100_000


class ScriptRates:
    """Make it before the checkpoint's groups are added or loaded, and call `apply` afterwards."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers, self._schedulers = list(optimizers), list(schedulers)
        self._settings = list(map(optimizer_settings, optimizers))
        self._schedule = list(map(scheduler_settings, schedulers))
        self._groups = [[_copied(group) for group in each.param_groups] for each in optimizers]
        self._states = [copy.deepcopy(each.state_dict()) for each in schedulers]
        self._has_parents_arguments = False

    def has_new_schedule(
        self, optimizers: Sequence[Settings], schedulers: Sequence[Settings]
    ) -> bool:
        """Against the settings that the checkpoint's run made them with.

        A new schedule is replayed, and none of the old one's state may be loaded. The values of
        a scheduler's functions are no settings; see `function_values`.
        """
        has_new_rate = any(
            _SHAPES_A_SCHEDULE.fullmatch(name) and (name, value) not in old.items()
            for old, new in zip(optimizers, self._settings, strict=True)
            for name, value in new.items()
        )
        changes = [
            line
            for old, new in zip_longest(schedulers, self._schedule)
            for line in (differences(old, new, "") if old and new else ["another scheduler"])
        ]
        self._has_parents_arguments = all(map(_HOLDS_A_RATE.search, changes))
        return has_new_rate or bool(changes)

    def apply(
        self, began: Sequence[Settings], taken: Sequence[int] | None, left: Sequence[int]
    ) -> None:
        """Put back the settings in which the script differs from `began`.

        Others stay as saved, since an optimizer may keep its state among them. With `taken`, the
        schedule is another: each scheduler starts anew, and is stepped that many times. `left` is
        how often the branch is yet to step each, or 0 if that is not known. Groups that only the
        old loop added keep their rates' proportion to the first group's.
        """
        loaded = {each: list(map(_copied, each.param_groups)) for each in self._optimizers}
        parts = zip(self._optimizers, began, self._settings, self._groups, strict=True)
        for optimizer, old, new, groups in parts:
            for index, (group, own) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
                _set(group, {n: v for n, v in own.items() if _is_changed(old, new, index, n)})
        if taken is not None:
            shares = {
                each: _share_of_base(loaded[each][0], old)
                for each, old in zip(self._optimizers, began, strict=True)
            }
            self._replay(taken, left, shares)
            for optimizer, groups in zip(self._optimizers, self._groups, strict=True):
                self._scale_added_groups(optimizer, loaded[optimizer], len(groups))
        for optimizer in self._optimizers:
            _require_state(optimizer)

    def _replay(
        self, taken: Sequence[int], left: Sequence[int], shares: Mapping[Optimizer, float]
    ) -> None:
        with self._scripts_groups_alone():
            for scheduler, done, rest in zip(self._schedulers, taken, left, strict=True):
                self._start_anew()
                # One that the script has stepped is where the script wants it.
                if done and getattr(scheduler, "last_epoch", 0) == 0:
                    rates = self._trial(scheduler, done + min(rest, _MOST_STEPS_TRIED) + 1)
                    share = shares.get(scheduler.optimizer, 1.0)
                    Trial(scheduler, rates, done, rest, share, self._has_parents_arguments).check()
            self._start_anew()
            _advance(self._schedulers, taken)

    def _scale_added_groups(
        self, optimizer: Optimizer, loaded: Sequence[Mapping[str, Any]], made: int
    ) -> None:
        first, *_ = groups = optimizer.param_groups
        for group, old in zip(groups[made:], loaded[made:], strict=True):
            if first["lr"] is None:
                continue  # The optimizer chooses its rates.
            ratio = _proportion(old, loaded[0])
            _set(group, {"lr": first["lr"] * ratio})
            for part in with_inner(self._schedulers):
                if part.optimizer is optimizer:
                    _extend(part, group, ratio)

    @contextmanager
    def _scripts_groups_alone(self) -> Iterator[None]:
        with ExitStack() as undo:
            for optimizer, own in zip(self._optimizers, self._groups, strict=True):
                undo.callback(optimizer.param_groups.extend, optimizer.param_groups[len(own) :])
                del optimizer.param_groups[len(own) :]
            for part in with_inner(self._schedulers):
                if functions := getattr(part, "lr_lambdas", None):
                    del functions[len(part.optimizer.param_groups) :]
            yield

    def _start_anew(self) -> None:
        for scheduler, state in zip(self._schedulers, self._states, strict=True):
            scheduler.load_state_dict(copy.deepcopy(state))
        for optimizer, groups in zip(self._optimizers, self._groups, strict=True):
            for group, own in zip(optimizer.param_groups, groups, strict=False):
                if "initial_lr" not in own:
                    group.pop("initial_lr", None)
                _set(group, {name: own[name] for name in _SCHEDULED if name in own})

    def _trial(self, scheduler: Any, steps: int) -> list[list[float]]:
        """The groups' rates after 0, 1, ... steps, as far as the schedule goes."""
        self._start_anew()
        rates: list[list[float]] = []
        # A schedule may know nothing of steps to come, as one in a stream's tokens does not.
        with suppress(ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            while len(rates) <= steps:
                rates.append([float(group["lr"]) for group in scheduler.optimizer.param_groups])
                with _stepping_alone():
                    scheduler.step()
        return rates


def can_be_replayed(scheduler: Any) -> bool:
    """Whether a scheduler that the loop steps needs no argument for it."""
    return hasattr(scheduler, "last_epoch") and not isinstance(scheduler, ReduceLROnPlateau)


def _share_of_base(group: Mapping[str, Any], began: Settings) -> float:
    """What the parent's schedule had left of its rate."""
    base = group.get("initial_lr", began.get("groups[0].lr"))
    return float(group["lr"]) / float(base) if base else 1.0


def _proportion(group: Mapping[str, Any], first: Mapping[str, Any]) -> float:
    for name in ("lr", "initial_lr"):
        if first.get(name) and name in group:
            return float(group[name]) / float(first[name])
    raise CheckpointError(
        "The checkpoint's rate is zero, so it does not tell the proportion of a parameter group "
        "that its run added. Branch from a checkpoint before the schedule's end."
    )


def _extend(scheduler: Any, group: dict[str, Any], ratio: float) -> None:
    if not (bases := getattr(scheduler, "base_lrs", None)):
        return
    if isinstance(scheduler, OneCycleLR | CyclicLR):
        raise CheckpointError(
            f"The {type(scheduler).__name__} has no rates for a parameter group that the "
            "checkpoint's run added. Make all of the optimizer's groups before the scheduler."
        )
    group["initial_lr"] = float(bases[0]) * ratio
    bases.append(group["initial_lr"])
    if functions := getattr(scheduler, "lr_lambdas", None):
        functions.append(functions[0])


def _require_state(optimizer: Optimizer) -> None:
    kind = type(optimizer).__name__
    if not type(optimizer).__module__.startswith(("torch.", "transformers.")):
        return  # Others name their state otherwise.
    for group in optimizer.param_groups:
        states = list(filter(None, map(optimizer.state.get, group["params"])))
        for setting, needed in _NEEDS_STATE.get(kind, {}).items():
            if group.get(setting) and any("step" in s and needed not in s for s in states):
                raise CheckpointError(
                    f"A branch keeps the optimizer's state, but {kind} now has `{setting}`, and "
                    f"the checkpoint has no `{needed}` for it. Turn it off, or load only the "
                    "weights and start a new run."
                )


def _advance(schedulers: Sequence[Any], taken: Sequence[int]) -> None:
    """In turns, since each may build on the rate that another has set."""
    counts = []
    for scheduler, done in zip(schedulers, taken, strict=True):
        made = max(0, getattr(scheduler, "last_epoch", 0)) if done else 0
        if made > done:
            raise CheckpointError(
                f"The {type(scheduler).__name__} has been stepped {made} times, but the checkpoint "
                f"is after {done}. Make a new optimizer and scheduler for the branch."
            )
        counts.append(done - made)
    turns = max(counts, default=0)
    with _stepping_alone():
        for turn in range(turns):
            for scheduler, count in zip(schedulers, counts, strict=True):
                if (turn + 1) * count // turns > turn * count // turns:
                    scheduler.step()


def _stepping_alone() -> AbstractContextManager[Any]:
    """torch warns of a scheduler that steps before its optimizer."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _is_changed(old: Settings, new: Settings, index: int, name: str) -> bool:
    path = f"groups[{index}].{name}"
    return any(
        key not in old or old[key] != value
        for key, value in new.items()
        if key == path or key.startswith((f"{path}[", f"{path}."))
    )


def _copied(group: Mapping[str, Any]) -> dict[str, Any]:
    left_out = (*MACHINE_SETTINGS, "params")
    return copy.deepcopy({name: value for name, value in group.items() if name not in left_out})


@torch.no_grad()
def _set(group: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(group.get(name), Tensor) and isinstance(value, Tensor):
            group[name].copy_(value)  # The loop, or a captured graph, may hold this tensor.
        else:
            group[name] = copy.deepcopy(value)
