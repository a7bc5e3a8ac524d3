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
from torch.optim.lr_scheduler import CyclicLR, LinearLR, OneCycleLR, ReduceLROnPlateau

from samestep.arguments import differences
from samestep.checkpoint.compat import with_inner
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
_LENGTHS = ("T_max", "total_iters", "total_steps")
_MOST_STEPS_TRIED = 100_000


class ScriptRates:
    """Make it before the checkpoint's groups are added or loaded, and call `apply` afterwards."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers, self._schedulers = list(optimizers), list(schedulers)
        self._settings = list(map(optimizer_settings, optimizers))
        self._schedule = list(map(scheduler_settings, schedulers))
        self._groups = [[_copied(group) for group in each.param_groups] for each in optimizers]
        self._states = [copy.deepcopy(each.state_dict()) for each in schedulers]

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
        pairs = zip_longest(schedulers, self._schedule)
        return has_new_rate or any(not (a and b) or differences(a, b, "") for a, b in pairs)

    def apply(
        self, began: Sequence[Settings], taken: Sequence[int] | None, left: Sequence[int]
    ) -> None:
        """Put back the settings in which the script differs from `began`.

        Others stay as saved, since an optimizer may keep its state among them. With `taken`, the
        schedule is another: each scheduler starts anew, and is stepped that many times. `left` is
        how often the branch is yet to step each, or 0 if that is not known. Groups that only the
        old loop added keep their rates, and follow the new schedule from there.
        """
        parts = zip(self._optimizers, began, self._settings, self._groups, strict=True)
        for optimizer, old, new, groups in parts:
            for index, (group, own) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
                _set(group, {n: v for n, v in own.items() if _is_changed(old, new, index, n)})
        if taken is None:
            return
        with self._scripts_groups_alone():
            for scheduler, done, rest in zip(self._schedulers, taken, left, strict=True):
                self._start_anew()
                if done and rest and self._ends_after(scheduler, rest, done):
                    raise CheckpointError(
                        f"The {type(scheduler).__name__} ends after {rest} of its steps, as many "
                        "as the branch has left. But a schedule counts from the start of the whole "
                        f"run, and {done} are taken. Make it over all of them, as in `LambdaLR("
                        f"optimizer, lambda n: min(1, ({done + rest} - n) / {rest}))`."
                    )
            self._start_anew()
            _advance(self._schedulers, taken)
        for part in with_inner(self._schedulers):
            _extend_to_all_groups(part)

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

    def _ends_after(self, scheduler: Any, left: int, done: int) -> bool:
        """Whether it was sized for the branch alone, and would be used up too soon."""
        warms_up = isinstance(scheduler, LinearLR) and scheduler.start_factor < scheduler.end_factor
        is_decay = not warms_up and not hasattr(scheduler, "factor")
        if is_decay and any(getattr(scheduler, name, None) == left for name in _LENGTHS):
            return getattr(scheduler, "last_epoch", 0) == 0
        if not 1 < left <= _MOST_STEPS_TRIED:
            return False
        rates = []
        # A schedule may know nothing of steps to come, as one in a stream's tokens does not.
        with suppress(ArithmeticError, LookupError, RuntimeError, ValueError), _stepping_alone():
            for _ in range(left + 1):
                scheduler.step()
                rates.append(max(float(g["lr"]) for g in scheduler.optimizer.param_groups))
            # A new warm-up may begin at zero, at the branch's own step.
            return min(rates[:-2]) > 0 >= rates[-2] and (left != done or rates[-1] <= 0)
        return False


def can_be_replayed(scheduler: Any) -> bool:
    """Whether a scheduler that the loop steps needs no argument for it."""
    return hasattr(scheduler, "last_epoch") and not isinstance(scheduler, ReduceLROnPlateau)


def _extend_to_all_groups(scheduler: Any) -> None:
    """Each further group is to stay in proportion to the first."""
    if not (bases := getattr(scheduler, "base_lrs", None)):
        return
    groups = scheduler.optimizer.param_groups
    if len(groups) > len(bases) and isinstance(scheduler, OneCycleLR | CyclicLR):
        raise CheckpointError(
            f"The {type(scheduler).__name__} has no rates for a parameter group that the "
            "checkpoint's run added. Make all of the optimizer's groups before the scheduler."
        )
    factor = float(groups[0]["lr"]) / float(bases[0]) if bases[0] else 0.0
    for group in groups[len(bases) :]:
        group["initial_lr"] = float(group["lr"]) / (factor or 1)
        bases.append(group["initial_lr"])
        if functions := getattr(scheduler, "lr_lambdas", None):
            functions.append(functions[0])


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
