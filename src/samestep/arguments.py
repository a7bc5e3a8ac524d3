"""Reads sizes and arrays as users pass them: Python, NumPy or torch."""

import numbers
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from samestep.errors import InputError

Integers = NDArray[np.int64]
Limit = int | Literal["auto"] | None


def whole_number(name: str, value: Any, *, least: int | None = 1) -> int:
    """`value` as an int. A float is accepted when it is whole, as 5e4 is."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        hint = "Round it first." if isinstance(number, float) else "Pass an int."
        raise InputError(f"`{name}` must be a whole number, but is {value!r:.60}. {hint}")
    if least is not None and int(number) < least:
        raise InputError(f"`{name}` is {number}. Pass a whole number of at least {least}.")
    return int(number)


def optional_whole_number(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value)


def limit(name: str, value: Any) -> Limit:
    if isinstance(value, str) and value != "auto":
        raise InputError(f'`{name}` is {value!r:.60}. Pass a whole number, or "auto".')
    return "auto" if isinstance(value, str) else optional_whole_number(name, value)


def optional_seconds(name: str, value: Any) -> float | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if seconds is None:
        return None
    is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
    if not is_number or not 0 < float(seconds) < 1e9:
        raise InputError(f"`{name}` is {value!r:.60}. Pass a number of seconds above 0.")
    return float(seconds)


def one_of(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise InputError(f"`{name}` is {value!r}. Pass one of {', '.join(map(repr, choices))}.")


def per_sample_numbers(name: str, values: Any, size: int) -> NDArray[Any]:
    """A private copy of `values`, which holds one finite number for each sample."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
        values = values.numpy()
    try:
        array = np.array(values if isinstance(values, np.ndarray) else list(values))
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise InputError(
            f"`{name}` must be a flat list, array or tensor with one number for each sample, "
            f"but is {values!r:.60}."
        )
    if len(array) != size:
        raise InputError(
            f"`{name}` has {len(array):,} entries, but there are {size:,} samples. "
            "Pass one for each sample, in dataset order."
        )
    refuse_first(name, array, ~np.isfinite(array), "Every entry must be finite.")
    return array


def sample_lengths(values: Any, size: int) -> Integers:
    array = per_sample_numbers("lengths", values, size)
    bad = (array < 1) | (array % 1 != 0) if array.dtype.kind == "f" else array < 1
    refuse_first("lengths", array, bad, "Use whole numbers of at least 1, also for empty samples.")
    return array.astype(np.int64, copy=False)


def require_fit(lengths: Integers, name: str, budget: int) -> None:
    """Refuse a token budget that some sample exceeds alone."""
    longest = int(lengths.argmax())
    if lengths[longest] > budget:
        raise InputError(
            f"Sample {longest} has {lengths[longest]:,} tokens, more than `{name}={budget}` "
            f"({(lengths > budget).sum():,} of {len(lengths):,} samples are too long). "
            f"Raise `{name}` to at least {lengths[longest]}, or truncate the samples."
        )


def refuse_first(name: str, array: NDArray[Any], bad: NDArray[np.bool_], fix: str) -> None:
    if bad.any():
        index = int(bad.argmax())
        raise InputError(f"`{name}[{index}]` is {array[index]}. {fix}")


def in_brief(changes: Sequence[str], most: int = 4) -> str:
    """The first few of `differences`' lines, to stand in a sentence."""
    return "; ".join(changes[:most]) + ("; ..." if changes[most:] else "")


def differences(saved: Mapping[str, Any], current: Mapping[str, Any], subject: str) -> list[str]:
    """Names that only one side has are passed over: torch's versions differ in them."""
    return [
        f"{subject}{name} was {saved[name]!r}, now {value!r}"
        for name, value in current.items()
        if name in saved and saved[name] != value
    ]
