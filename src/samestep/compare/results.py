"""Whether evaluations differ by more than the runs' training explains."""

from samestep.compare import logged
from samestep.compare.blind_spots import listed, suspects
from samestep.compare.jumps import BFLOAT16, Finding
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
        found = (
            []
            if _has_idle_bias(pair) and wanders
            else _beyond(pair, name, fine if is_equal else plain)
        )
    return [Finding(each.step, False, f"{each.text} {why}") for each in found]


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
