"""Reads a JSON Lines log into a curve for each name."""

import codecs
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.errors import InputError

_LINES_AT_ONCE = 20_000
_MOST_STEPS = 2**53
_NUMBERS = {int, float, bool, type(None)}

Floats = NDArray[np.float64]


class Curve(NamedTuple):
    steps: NDArray[np.int64]
    values: Floats
    """NaN where the value was not finite."""


class Log(NamedTuple):
    curves: dict[str, Curve]
    texts: set[str]
    """The names under which something other than a number was logged."""
    last_step: int
    is_cut_short: bool
    """Whether it ends in half a line."""


def read_log(path: Path) -> Log:
    """An empty one if there is no such file."""
    parts: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
    texts, last_step, is_cut_short = set[str](), -1, False
    for first, lines in _blocks(path):
        if not lines[-1].endswith(b"\n") and _row(lines[-1]) is None:
            is_cut_short = bool(lines.pop().strip())
        rows = _rows(path, first, lines, last_step)
        last_step = rows[-1]["step"] if rows else last_step
        by_names = defaultdict(list)
        for row in rows:
            by_names[tuple(row)].append(row)
        for names, alike in by_names.items():
            steps = np.array(list(map(itemgetter("step"), alike)), np.int64)
            for name in names:
                if name != "step":
                    values = list(map(itemgetter(name), alike))
                    if not _NUMBERS.issuperset(map(type, values)):
                        texts.add(name)
                    else:
                        parts[name].append((steps, _floats(values)))
    curves = {name: _curve(pieces) for name, pieces in parts.items() if name not in texts}
    return Log(curves, texts, max(last_step, 0), is_cut_short)


def _blocks(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    """Some lines, with the number of the first."""
    if not path.exists():
        return
    with path.open("rb") as file:
        start = file.read(3)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path} has been turned into UTF-16. Save it as UTF-8.")
        file.seek(3 * (start == codecs.BOM_UTF8))
        first = 1
        while lines := list(islice(file, _LINES_AT_ONCE)):
            yield first, lines
            first += _LINES_AT_ONCE


def _rows(path: Path, first: int, lines: list[bytes], last_step: int) -> list[dict[str, Any]]:
    try:
        rows: list[dict[str, Any]] = json.loads(b"[%b]" % b",".join(lines))
        steps = list(map(itemgetter("step"), rows))
        is_plain = len(rows) == len(lines) and set(map(type, steps)) == {int}
        if is_plain and steps[-1] < _MOST_STEPS and (np.diff([last_step, *steps]) > 0).all():
            return rows
    except (ValueError, TypeError, KeyError, RecursionError):
        pass  # One line at a time finds the one at fault.
    rows = []
    for number, line in enumerate(lines, first):
        if not line.strip():
            continue
        row = _row(line)
        if row is None or row["step"] <= last_step:
            problem = f"has step {row['step']} after step {last_step}" if row else "is not a row"
            raise InputError(
                f"Line {number:,} of {path} {problem}, so the log was damaged or edited, and its "
                "numbers cannot be trusted. Restore the file, or remove that line."
            )
        rows.append(row)
        last_step = row["step"]
    return rows


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = row.get("step") if isinstance(row, dict) else None
    return row if type(step) is int and 0 <= step < _MOST_STEPS else None


def _floats(values: list[Any]) -> Floats:
    try:
        found = np.array(values, np.float64)
    except OverflowError:
        found = np.array(
            [float(str(each)) if type(each) is int else each for each in values], float
        )
    return np.where(np.isfinite(found), found, np.nan)


def _curve(pieces: list[tuple[Any, Any]]) -> Curve:
    steps, values = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(steps, kind="stable")
    return Curve(steps[order], values[order])


def paired(first: Curve, second: Curve) -> tuple[NDArray[np.int64], Floats, Floats]:
    """The steps that both have, and each one's values there."""
    if np.array_equal(first.steps, second.steps):
        return first.steps, first.values, second.values
    steps, ours, theirs = np.intersect1d(first.steps, second.steps, True, True)
    return steps, first.values[ours], second.values[theirs]
