"""What is left is floating-point rounding: how large, and how fast training amplifies it."""

import math

from ...compare.gradients import finite, norm
from ...compare.timeline import RecordedRun
from ..case import Case


def find(case: Case) -> None:
    study = case.study
    compared = [c for c in study.comparisons if c.comparable]
    if not compared or any(finding.severity == "fault" for finding in case.findings):
        return
    differences = [c.difference for c in compared if c.agrees]
    if 2 * len(differences) <= len(compared):
        return
    how = "measured" if study.tolerance.measured else "estimated from the dtype"
    numbers = {c.step.number for c in compared}
    agreeing = numbers - {c.step.number for c in compared if not c.agrees}
    evidence = (
        f"In {len(agreeing)} of the {len(numbers)} updates that were compared, the gradients "
        "agree to within "
        f"{max(differences):.1e} of their size. Rounding alone moves one by "
        f"{study.tolerance.floor:.1e} ({how})."
    )
    if odd := [c for c in compared if not c.agrees and not c.noisy]:
        evidence += (
            f" Update {odd[0].step.number} differs by {odd[0].difference:.1e}, as can happen when "
            "rounding puts an activation on the other side of a ReLU."
        )
    case.report(
        "rounding",
        None,
        None,
        evidence + _growth(case),
        "Nothing needs fixing.",
        "Run(bitwise=True) gives the same bits on any number of processes",
    )


def _growth(case: Case) -> str:
    study = case.study
    if study.trial.free is None or study.against is None:
        return ""
    held = [int(fact.value) for fact in study.against.run.facts("weights-held")]
    pairs = zip(RecordedRun(study.trial.free).steps, study.against.run.steps, strict=False)
    agreed = {c.step.number for c in study.comparisons if c.agrees}
    gaps: list[tuple[int, float]] = []
    for step, twin in pairs:
        if step.number not in agreed or step.number > min(held, default=step.number):
            break
        gap = step.first.weights - twin.first.weights
        if finite(gap) and gap.any():
            gaps.append((step.number, norm(gap) / norm(twin.first.weights)))
    if len(gaps) < 2:
        return ""
    (first, start), (last, end) = gaps[0], gaps[-1]
    rate = math.exp(math.log(end / start) / (last - first))
    return (
        f" Left to train, the weights are {start:.1e} apart after update {first} and {end:.1e} "
        f"after update {last}: {rate:.2f} times as far per update."
    )
