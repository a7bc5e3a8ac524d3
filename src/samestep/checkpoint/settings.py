"""The arguments that optimizers and schedulers were made with, as flat JSON.

Loading their state overwrites those arguments, so a resume has to notice when they have changed.
"""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, MultiplicativeLR

from samestep.checkpoint.compat import inner_schedulers, state_without_rates

Settings = dict[str, Any]

MACHINE_SETTINGS = ("foreach", "fused", "capturable", "differentiable", "param_names")
"""They follow the machine or the wrapper, so the resuming script's values stand."""

_PROBES = 33
_SUMMED = 2048


def optimizer_settings(optimizer: Optimizer) -> Settings:
    groups = [
        {name: value for name, value in group.items() if name not in (*MACHINE_SETTINGS, "params")}
        for group in optimizer.param_groups
    ]
    return dict(_flattened(groups, "groups"))


def scheduler_settings(scheduler: Any) -> Settings:
    """A scheduler's state before it has stepped, which is its arguments."""
    state = state_without_rates(scheduler)
    return {"type": type(scheduler).__name__} | dict(_flattened(state, ""))


def is_scheduler(value: Any) -> bool:
    """Also those that do not derive from torch's class, as timm's do not."""
    return isinstance(getattr(value, "optimizer", None), Optimizer) and (
        hasattr(value, "step") and not hasattr(value, "param_groups")
    )


def step_needs_argument(scheduler: Any) -> bool:
    """As timm's are told the time, and `ReduceLROnPlateau` a metric."""
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return True
    return False


def function_values(scheduler: Any, updates: int) -> Settings:
    """What a scheduler's functions give over the updates so far; no state dict holds them."""
    shown = sorted({updates * probe // (_PROBES - 1) for probe in range(_PROBES)})
    # The sum notices what lies between those, such as a short warm-up.
    summed = {*range(min(updates, _SUMMED)), *range(0, updates, 1 + updates // _SUMMED)}
    values: Settings = {}
    for nth, function in enumerate(_functions(scheduler), 1):
        for point, value in _values(function, shown).items():
            values |= _flattened(float(f"{value:.12g}"), f"function {nth} at update {point}")
        total = sum(_values(function, sorted(summed)).values())
        values |= _flattened(float(f"{total:.11g}"), f"function {nth}, summed over the updates,")
    return values


def _values(function: Any, points: Iterable[int]) -> dict[int, float]:
    values = {}
    for point in points:
        # It may be part of a SequentialLR, and asked outside its own stretch.
        with suppress(ArithmeticError, LookupError, TypeError, ValueError):
            values[point] = float(function(point))
    return values


def _functions(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, LambdaLR | MultiplicativeLR):
        for each in scheduler.lr_lambdas:
            # A callable object's attributes are in the state dict, and a call might change them.
            if isinstance(each, FunctionType) or not getattr(each, "__dict__", None):
                yield each
    elif isinstance(scheduler, CyclicLR):
        yield scheduler.scale_fn
    for inner in inner_schedulers(scheduler):
        yield from _functions(inner)


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if len(getattr(value, "shape", ())) > 1:
        return  # Weights or statistics, which are no setting.
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        for name, item in value.items():
            yield from _flattened(item, f"{path}.{name}" if path else name)
    elif isinstance(value, Mapping):
        yield path, repr(dict(value))  # MultiStepLR's milestones are keys.
    elif isinstance(value, list | tuple):
        yield f"{path} (length)", len(value)
        for index, item in enumerate(value):
            yield from _flattened(item, f"{path}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        yield path, repr(value)
    elif value is None or isinstance(value, int | float | str):
        yield path, value
