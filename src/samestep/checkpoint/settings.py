"""The arguments that optimizers and schedulers were made with, as flat JSON.

Loading their state overwrites those arguments, so a resume has to notice when they have changed.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

Settings = dict[str, Any]

MACHINE_SETTINGS = ("foreach", "fused", "capturable", "differentiable", "param_names")
"""They follow the machine or the wrapper, so the resuming script's values stand."""

_PROBES = 33


def optimizer_settings(optimizer: Optimizer) -> Settings:
    groups = [
        {name: value for name, value in group.items() if name not in (*MACHINE_SETTINGS, "params")}
        for group in optimizer.param_groups
    ]
    return dict(_flattened(groups, "groups"))


def scheduler_settings(scheduler: Any) -> Settings:
    """A scheduler's state before it has stepped, which is its arguments."""
    state = {name: value for name, value in scheduler.state_dict().items() if name != "_last_lr"}
    return {"type": type(scheduler).__name__} | dict(_flattened(state, ""))


def function_values(scheduler: Any, updates: int) -> Settings:
    """What a scheduler's functions give over the updates so far; no state dict holds them."""
    points = sorted({updates * probe // (_PROBES - 1) for probe in range(_PROBES)})
    values: Settings = {}
    for nth, function in enumerate(_functions(scheduler)):
        for point in points:
            try:
                value = float(f"{float(function(point)):.12g}")
            except (ArithmeticError, LookupError, ValueError):
                continue  # Part of a SequentialLR, asked outside its own stretch.
            values |= _flattened(value, f"function {nth + 1} at update {point}")
    return values


def _functions(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, LambdaLR | MultiplicativeLR):
        # A callable object's attributes are in the state dict, and calling it might change them.
        yield from (each for each in scheduler.lr_lambdas if not getattr(each, "__dict__", None))
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _functions(inner)


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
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
