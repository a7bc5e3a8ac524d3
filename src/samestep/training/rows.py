"""Turns the arguments of `log` into a flat row of numbers and text."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from samestep.errors import InputError, warn
from samestep.loggers.metrics_file import Row
from samestep.losses.totals import Result

_VALIDATION = ("val", "eval", "dev")


def as_number(value: Any) -> float | None:
    value = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def row_of(groups: Mapping[str, Any]) -> Row:
    row: Row = {}
    for name, value in groups.items():
        if name == "step":
            raise InputError('"step" is the row\'s own number. Log under another name.')
        if not (isinstance(value, Mapping | str) or _are_texts(value)) and as_number(value) is None:
            raise InputError(
                f"`{name}` is {value!r:.60}, which cannot be logged. "
                "Pass a number, text, or a mapping such as `update` and `evaluate` return."
            )
        row.update(_flattened(name, value))
    return row


def validation_in(groups: Mapping[str, Any], row: Row) -> tuple[str, float] | None:
    """The value to show of an evaluation, or of a group that is named like one."""
    found = [
        (key, value)
        for name, group in groups.items()
        if name.startswith(_VALIDATION) or (isinstance(group, Result) and "grad_norm" not in group)
        for key, value in row.items()
        if key.partition("/")[0] == name and not isinstance(value, str)
    ]
    return min(found, key=lambda pair: not pair[0].endswith("loss"), default=None)


def _are_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and {type(item) for item in value} == {str}


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float | str]]:
    if isinstance(value, Mapping) or _are_texts(value):
        for inner, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            # Not `Collect`'s rows.
            if isinstance(item, int | float | str) or not isinstance(value, Result):
                yield from _flattened(f"{name}/{inner}", item)
    elif isinstance(value, str):
        yield name, value
    elif (number := as_number(value)) is not None:
        yield name, number
    elif isinstance(value, list) or hasattr(value, "shape"):
        warn(f'"{name}" holds several values, so it is not logged. Log numbers and text only.')
    else:
        raise InputError(
            f'"{name}" is {value!r:.60}, which cannot be logged. Log numbers and text only.'
        )
