"""Reads numbers as programs write them, and refuses those that can be read two ways."""

import math
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

import click

from samestep.errors import InputError

_LARGEST = 10**15


def number(text: str) -> Decimal | None:
    """The value of `text`, or None when it is not a finite number."""
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.0+)?", text.strip()):
        text = text.replace(",", "")
    try:
        value = Decimal(text)
    except InvalidOperation:
        return None
    return value if value.is_finite() else None


def count(text: str, *, least: int | None = 1) -> int:
    """A whole number, such as 50_000, 50,000 or 5e4."""
    text = text.strip()
    if text.isascii() and text.isdigit() and len(text) < 15 and text[0] != "0":
        return int(text)  # Files hold millions of these.
    if re.fullmatch(r"\+?[1-9]\d{0,2}\.\d{3}|[\d.]+ ?[kKmM]", text):
        raise InputError(f"{text!r:.60} can be read in two ways. Write digits only.")
    if (value := number(text)) is None:
        raise InputError(f"{text!r:.60} is not a number. Write it like 50000, 50,000 or 5e4.")
    if not -_LARGEST <= value <= _LARGEST:
        raise InputError(f"{text!r:.60} is too large. The most is {_LARGEST:.0e}.")
    if value != value.to_integral_value():
        raise InputError(f"{text!r:.60} is not a whole number. Round it first.")
    if least is not None and value < least:
        raise InputError(f"{text!r:.60} is too small. The least is {least}.")
    return int(value)


def positive(text: str) -> float:
    value = None if "," in text else number(text)
    if value is None or not 0 < float(value) < math.inf:
        raise InputError(f"{text!r:.60} is not a positive number. Write it like 0.001 or 1e-3.")
    return float(value)


def decay(text: str) -> float:
    value = number(text)
    if value is None or not 0 <= float(value) < 1:
        raise InputError(f"{text!r:.60} is not a number from 0 to below 1, such as 0.999.")
    return float(value)


def weights(text: str) -> list[float]:
    """A list such as 0.7,0.3."""
    values = [number(part) for part in text.split(",")]
    if any(value is None or not 0 <= float(value) < math.inf for value in values):
        raise InputError(f"{text!r:.60} is not a list of weights of 0 or more, such as 0.7,0.3.")
    return [float(value or 0) for value in values]


def stage(read: Callable[[str], Any], text: str) -> tuple[int, Any]:
    """A value after its first step, as in 501:128. With none given, that is step 1."""
    first, colon, value = text.rpartition(":")
    return count(first) if colon else 1, read(value)


class Typed(click.ParamType):  # type: ignore[type-arg]  # Older clicks take no argument.
    """An option's type, from one of the readers above."""

    name = "number"

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(str(value))
        except InputError as error:
            self.fail(str(error), param, ctx)
