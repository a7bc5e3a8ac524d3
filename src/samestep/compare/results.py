"""Whether evaluations differ by more than the runs' training explains."""

from collections.abc import Iterator

import numpy as np

from samestep.compare import logged
from samestep.compare.blind_spots import listed, suspects
from samestep.compare.jumps import BFLOAT16, FLOAT32, Finding, signed_gaps
from samestep.compare.logged import Kind
from samestep.compare.pair import Pair

_WITH_BATCH_NORM = 3e-2
"""Under Adam a bias before it follows the rounding, as only evaluation shows."""


def beyond_the_drift(pair: Pair, name: str) -> list[Finding]:
    if not pair.gaps:
        return []
    precision = BFLOAT16 if pair.may_be_narrow else pair.setting.precision
    plain = max(precision.worst_loss / 10, 1e-4)
    fine = min(30 * precision.loss, plain)
    step = pair.updates.first_unequal()
    is_equal = pair.is_recorded and step is None
    wanders = any(pair.facts("model", "BatchNorm")) and not (pair.setting.is_linear or is_equal)
    if found := _beyond(pair, name, _WITH_BATCH_NORM if wanders else plain):
        return found
    if (keys := suspects(pair, "config")) and (found := _beyond(pair, name, fine, is_wary=True)):
        why = f"Their configs differ too ({listed(keys, 3)})."
    else:
        why = "A change in what is evaluated does that, and rounding seldom."
        # With no record, nothing shows that the same samples were evaluated.
        is_explained = _has_idle_bias(pair) and wanders and pair.is_recorded
        found = [] if is_explained else _beyond(pair, name, fine if is_equal else plain)
    return [Finding(each.step, False, f"{each.text} {why}") for each in found]


def on_other_samples(pair: Pair) -> Iterator[Finding]:
    """No proof, since a sample may hold what no evaluation uses, or what rounding has moved."""
    if (other := pair.other_evaluation) is None:
        return
    a, b, gaps = pair.a.log.curves, pair.b.log.curves, {}
    for name in pair.named(Kind.SMOOTH, Kind.SCORE, Kind.OF_EVALUATION):
        (steps, ours), theirs = logged.finite_pairs(a[name], b[name])
        if (later := steps >= other.step).any():
            gaps[name] = np.abs(signed_gaps(ours, theirs))[later].max()
    agree = all(gap <= FLOAT32.worst_loss for gap in gaps.values())
    if other.only:
        # A further evaluation is logged under further names, or not at all.
        own, others = (a, b) if other.only == "A" else (b, a)
        is_harmless = agree or bool(own.keys() - others.keys())
    else:
        is_harmless = agree and any(pair.kinds[name] is Kind.SMOOTH for name in gaps)
    if not is_harmless:
        text = f"From step {other.step:,} on the runs evaluate other samples, so their results"
        yield Finding(other.step, False, f"{text} cannot be compared. Evaluate the same data.")


def put_down_to_a_bias(pair: Pair, name: str) -> list[str]:
    """For a result that `beyond_the_drift` has let pass."""
    found = _beyond(pair, name, 1e-4) if pair.gaps and _has_idle_bias(pair) else []
    why = "Under Adam, rounding does that to a bias before BatchNorm, so it decides nothing."
    return [f"{each.text} {why}" for each in found if not pair.setting.is_linear]


def _has_idle_bias(pair: Pair) -> bool:
    """A manifest tells only of the BatchNorm."""
    return any(pair.facts("model", "bias before BatchNorm") or pair.facts("model", "BatchNorm"))


def _beyond(pair: Pair, name: str, floor: float, *, is_wary: bool = False) -> list[Finding]:
    curves, kind = (pair.a.log.curves[name], pair.b.log.curves[name]), pair.kinds[name]
    return list(
        logged.other_result(name, *curves, pair.gaps, kind=kind, floor=floor, is_wary=is_wary)
    )
