"""Compares what two runs' losses and evaluations read. Drift hides neither."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from samestep.compare.differences import Difference
from samestep.compare.stored import StoredRun
from samestep.record.files import is_loss_read

_TOLERANCE = 1e-5
"""Another machine may compute a weight another way."""


class OtherEvaluation(NamedTuple):
    step: int
    only: str | None
    """The run that has read all that the other has, and more."""


def other_reads(a: StoredRun, b: StoredRun) -> Iterator[Difference]:
    """For each value that both losses read, the first step at which it is seen to differ."""
    notes = [dict(run.noted("reads")) for run in (a, b)]
    ours: dict[str, Any] = {}
    theirs: dict[str, Any] = {}
    changed, told = set[str](), set[str]()
    for step in sorted(notes[0].keys() | notes[1].keys()):
        for values, own in zip((ours, theirs), notes, strict=True):
            values |= own.get(step, {})
            changed.update(own.get(step, ()))
        has_both = is_loss_read(step) or all(step in own for own in notes)
        if has_both and step <= min(a.last_step, b.last_step):
            for name in sorted(changed - told):
                if name in ours and name in theirs and not _is_close(ours[name], theirs[name]):
                    told.add(name)
                    yield Difference(
                        "options", f"{name} at step {step:,}", ours[name], theirs[name]
                    )
            changed.clear()


def _is_close(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_close, a, b))
    are_floats = isinstance(a, float) and isinstance(b, float)
    return math.isclose(a, b, rel_tol=_TOLERANCE) if are_floats else bool(a == b)


def other_evaluation(a: StoredRun, b: StoredRun) -> OtherEvaluation | None:
    """The first step by which one run has evaluated a sample that the other never does."""
    ours, theirs = (
        {sample: step for step, samples in reversed(run.noted("evaluated")) for sample in samples}
        for run in (a, b)
    )
    lone = [
        [step for sample, step in own.items() if sample not in other]
        for own, other in ((ours, theirs), (theirs, ours))
    ]
    if not (ours and theirs and any(lone)):
        return None
    only = None if all(lone) else "A" if lone[0] else "B"
    return OtherEvaluation(min(lone[0] + lone[1]), only)
