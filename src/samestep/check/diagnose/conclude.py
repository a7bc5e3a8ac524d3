"""Run every rule on every layout, roots before their consequences, and merge what they find."""

from collections.abc import Collection

import numpy as np

from ..compare.gradients import norm
from ..compare.study import Study, Trial, study_all
from ..findings import CAUSES, CheckResult, Curves, Finding
from . import scope
from .case import Case
from .clocks import diagnose_clocks
from .data import diagnose_data
from .evaluation import diagnose_evaluation
from .fixes import fix
from .logs import diagnose_logs
from .mechanics import diagnose_mechanics, diagnose_missing_backward
from .notes import add_notes
from .processes import diagnose_processes
from .weighting import diagnose_weighting

_RULES = (
    diagnose_missing_backward,
    diagnose_data,
    diagnose_mechanics,
    diagnose_weighting,
    diagnose_clocks,
    diagnose_evaluation,
    diagnose_logs,
)
_SPOILS_COMPARISON = {"mean-of-means", "batch-statistics", "coupled-loss", "tail-window"}
_ONCE_PER_LINE = {"mean-of-means", "loss-scale"}


def conclude(trials: list[Trial], command: str, accept: Collection[str]) -> CheckResult:
    studies = study_all(trials)
    cases: list[Case] = []
    for study in studies:
        case = Case(study, [other for other in studies if other is not study])
        if cases:
            case.inherited = _SPOILS_COMPARISON.intersection(f.cause for f in cases[0].findings)
        for rule in _RULES if study.own.steps else ():
            rule(case)
        diagnose_processes(case)
        add_notes(case)
        cases.append(case)
    findings = _merge([finding for case in cases for finding in case.findings])
    frameworks = [fact.value for fact in studies[0].own.facts("framework")] or ["torch"]
    for finding in findings:
        finding.fix = fix(finding.cause, frameworks[0])
        finding.accepted = finding.cause in accept
    unchecked = [*scope.unchecked(studies), *(text for case in cases for text in case.unchecked)]
    return CheckResult(
        command=command,
        layouts=[str(study.layout) for study in studies],
        steps=len(studies[0].own.steps),
        findings=findings,
        controls=scope.controls(studies),
        unchecked=list(dict.fromkeys(unchecked)),
        compared={str(s.layout): sum(c.comparable for c in s.comparisons) for s in studies[1:]},
        curves=[_curves(study) for study in studies],
        floor=studies[0].tolerance.floor,
        tolerance=studies[0].tolerance.limit,
    )


def _merge(findings: list[Finding]) -> list[Finding]:
    """One finding per cause, or per cause and line where each loss term can have its own."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        key: object = finding.cause
        if finding.cause in _ONCE_PER_LINE:
            key = (finding.cause, finding.where)
        first = merged.setdefault(key, finding)
        if finding.layout not in (first.layout, *first.also_on):
            first.also_on.append(finding.layout)
    return sorted(merged.values(), key=lambda finding: CAUSES.index(finding.cause))


def _curves(study: Study) -> Curves:
    run = study.run
    compared = [c for c in study.comparisons if c.comparable]
    differences: dict[int, float] = {}
    for c in compared:
        differences[c.step.number] = max(c.difference, differences.get(c.step.number, 0))
    layers: list[tuple[str, float]] = []
    if compared:
        worst = max(compared, key=lambda c: c.difference)
        first = run.step(worst.step.optimizer, 1)
        names = first.first.layers if first else []
        cuts = np.cumsum([width for _, width in names])[:-1]
        ours, theirs = np.split(worst.ours.actual, cuts), np.split(worst.theirs.actual, cuts)
        # A gradient that should be zero, like a bias before BatchNorm, is all rounding.
        least = study.tolerance.limit * norm(worst.theirs.actual) or 1.0
        for (name, _), a, b in zip(names, ours, theirs, strict=False):
            layers.append((name, norm(a - b) / max(norm(b), least)))
    layers.sort(key=lambda layer: -layer[1])
    rates = [step.first.rates[0] for step in study.own.steps]
    return Curves(str(study.layout), rates, differences, layers[:8])
