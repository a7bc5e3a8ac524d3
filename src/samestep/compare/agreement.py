"""Rounding needs a cause. Runs that cut their steps alike, on one kind of CPU, have none."""

from collections.abc import Iterator
from typing import Any

from samestep.compare.jumps import BFLOAT16, FLOAT32, Finding
from samestep.compare.pair import Pair
from samestep.compare.stored import StoredRun

_MANY_STEPS = 8
_ABRUPT = 10
"""Times the rounding of a loss. A kernel that does not repeat begins with the last digits."""


def without_cause(pair: Pair) -> Iterator[Finding]:
    step = pair.updates.first_unequal()
    is_known = pair.is_recorded and all(run.has_record for run in pair.runs)
    if step is None or not is_known or not pair.updates.is_cut_alike(step):
        return
    # What a restart rounds another way may reach the loss only in the next step.
    if (pair.setting.moves - {1}) & {step - 1, step}:
        return
    ours, theirs = (_machine_at(run, step) for run in pair.runs)
    is_alike = all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    is_bitwise = bool(ours.get("bitwise"))
    repeats = is_alike and (is_bitwise or ours.get("device") == "cpu")
    gap = pair.distance_at(step, of_loss=True)
    how = f"at step {step:,} their losses differ by {gap:.0e}"
    if not gap:
        how = f"at step {step:,} their gradients differ by {pair.distance_at(step):.0e}"
    if step > _MANY_STEPS:
        precision = BFLOAT16 if pair.may_be_narrow else pair.setting.precision
        is_abrupt = gap > _ABRUPT * precision.loss and not pair.setting.routes
        text = f"The runs agree in every bit for {step - 1:,} steps, and {how}, with no restart."
        if repeats and is_abrupt:
            yield Finding(step, True, text)
        elif repeats or is_abrupt:
            why = "A change does that, but so does a kernel that does not repeat its rounding."
            yield Finding(step, False, f"{text} {why}")
    elif repeats and not pair.differ_in("code") and (is_bitwise or gap > _ABRUPT * FLOAT32.loss):
        text = f"The runs have the same code, layout and kind of machine, and yet {how}."
        why = "A change does that, but so does an option that picks other kernels."
        yield Finding(step, False, f"{text} {why}")


def _machine_at(run: StoredRun, step: int) -> dict[str, Any]:
    """What decides the rounding of that step, beside its limits."""
    attempt = [each for each in run.attempts if each["after_step"] < step][-1]
    sections = (
        attempt.get(name) or {} for name in ("layout", "precision", "hardware", "libraries")
    )
    facts = {name: value for section in sections for name, value in section.items()}
    idle = {"workers", "micro_batch", "micro_tokens"}
    if facts.get("bitwise"):
        idle.add("processes")
        facts["wrappers"] = [each for each in facts.get("wrappers", ()) if each != "DDP"]
    return {name: value for name, value in facts.items() if name not in idle}
