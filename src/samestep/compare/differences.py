"""What two runs say of themselves that is not the same."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from samestep.compare.stored import SECTIONS, Attempt, StoredRun
from samestep.record.arguments import ALL, ONE

_BOOKKEEPING = ("(length)", "last_epoch", "_step_count", "_is_initial", "_within_step", "verbose")
_WEIGHTS_TOLERANCE, _RECAST_WEIGHTS_TOLERANCE = 1e-4, 5e-2
_NAMES_SHOWN = 3


class Stages(dict[int, Any]):
    """A value that a resume changed, by the first step of each."""


class Difference(NamedTuple):
    section: str
    name: str
    a: Any
    b: Any


def differences(a: StoredRun, b: StoredRun) -> list[Difference]:
    found = [each for section in SECTIONS for each in _of_section(section, a, b)]
    if any(each.section == "options" and each.name.startswith(ONE) for each in found):
        found = [each for each in found if each[:2] != ("options", ALL)]
    return sorted([*_of_weights(a, b), *found], key=lambda each: each.section != "plan")


def facts_of(run: StoredRun, section: str, starts: set[int] | None = None) -> dict[str, Any]:
    """`starts` are the attempts to look at, by the step before their first."""
    stages: dict[str, Stages] = {}
    for attempt in run.attempts:
        if starts is None or attempt["after_step"] in starts:
            for name, value in _section(attempt, section).items():
                own = stages.setdefault(name, Stages())
                if not own or value != own[max(own)]:
                    own[attempt["after_step"] + 1] = value
    # A plan that was made longer is the same as one that began so.
    return {
        name: own[max(own)] if len(own) == 1 or (section, name) == ("plan", "steps") else own
        for name, own in stages.items()
    }


def _section(attempt: Attempt, section: str) -> dict[str, Any]:
    facts: dict[str, Any] = attempt.get(section) or {}
    if section == "scheduler":
        return {name: value for name, value in facts.items() if not name.endswith(_BOOKKEEPING)}
    return facts


def _of_section(section: str, a: StoredRun, b: StoredRun) -> Iterator[Difference]:
    starts = None
    if section in ("model", "optimizer", "scheduler"):
        # The loop changes these, so they can be compared only where both runs noted them.
        starts = {each["after_step"] for each in a.attempts}
        starts &= {each["after_step"] for each in b.attempts}
    ours, theirs = facts_of(a, section, starts), facts_of(b, section, starts)
    are_known = all(any(section in each for each in run.attempts) for run in (a, b))
    for name in ours | theirs:
        # Versions differ in the names that they know, but a user's names are all meant.
        is_meant = section in ("plan", "config") or name.endswith("type")
        is_meant |= section == "options" and ALL in ours and ALL in theirs
        is_compared = (name in ours and name in theirs) or (is_meant and are_known)
        if is_compared and ours.get(name) != theirs.get(name):
            x: Any = ours.get(name)
            y: Any = theirs.get(name)
            if section == "model" and name.endswith("modules") and type(x) is type(y) is list:
                x, y = [each for each in x if each not in y], [each for each in y if each not in x]
            yield Difference(section, name, x, y)


def has_same_order(a: StoredRun, b: StoredRun) -> bool:
    """Whether both runs' models list the same parameters in turn, whatever their names."""
    ours, theirs = _weights(a), _weights(b)
    trainable = (run.values("model", "trainable parameters")[:1] for run in (a, b))
    if not ours or len(ours) != len(theirs) or next(trainable) != next(trainable):
        return False
    pairs = zip(map(np.array, ours.values()), theirs.values(), strict=True)
    return list(ours) == list(theirs) or all(
        _is_among(row, np.array([other]), _WEIGHTS_TOLERANCE) for row, other in pairs
    )


def _weights(run: StoredRun) -> dict[str, list[float]]:
    return (run.attempts[0].get("weights") if run.attempts else None) or {}


def _of_weights(a: StoredRun, b: StoredRun) -> Iterator[Difference]:
    ours, theirs = _weights(a), _weights(b)
    if not ours or not theirs:
        return
    is_recast = a.values("precision", "parameters")[:1] != b.values("precision", "parameters")[:1]
    tolerance = _RECAST_WEIGHTS_TOLERANCE if is_recast else _WEIGHTS_TOLERANCE
    # By value, since a wrapper or a refactoring may rename and reorder them.
    first, second = (np.array(list(each.values()), float) for each in (ours, theirs))
    lone = [
        [name for name, row in zip(names, own, strict=True) if not _is_among(row, other, tolerance)]
        for names, own, other in ((ours, first, second), (theirs, second, first))
    ]
    if names := lone[0] or lone[1]:
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        digests = (f"{zlib.crc32(each.tobytes()):08x}" for each in (first, second))
        yield Difference("weights", f"initial {', '.join(names[:_NAMES_SHOWN])}{more}", *digests)


def _is_among(row: Any, rows: Any, tolerance: float) -> bool:
    return bool(np.linalg.norm(rows - row, axis=1).min() <= tolerance * np.linalg.norm(row))
