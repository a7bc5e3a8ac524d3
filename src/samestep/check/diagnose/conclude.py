"""Run every rule on every layout, roots before their consequences, and merge what they find."""

from collections.abc import Collection

import numpy as np

from ..compare.gradients import norm
from ..compare.reported import printed_series, series
from ..compare.study import Study, Trial, study_all
from ..findings import CAUSES, CheckResult, Curves, Finding
from . import scope
from .case import Case
from .causes import (
    batch_size,
    batch_statistics,
    clip_order,
    coupled_loss,
    data_coverage,
    device_notes,
    empty_denominator,
    eval_padding,
    logged_value,
    lost_gradients,
    noise_notes,
    printed_value,
    rank_desync,
    repeated_samples,
    replica_drift,
    rescaled_midway,
    rounding,
    scheduler_clock,
    shared_rng,
    stale_shuffle,
    state_clock,
    step_axis,
    tail_window,
)
from .weighting import diagnose_weighting

_NEED_UPDATES = (
    lost_gradients.find_missing_backward,
    stale_shuffle.find,
    batch_size.find,
    tail_window.find_leak,
    repeated_samples.find,
    data_coverage.find,
    empty_denominator.find,
    replica_drift.find,
    lost_gradients.find,
    clip_order.find,
    rescaled_midway.find,
    state_clock.find,
    batch_statistics.find,
    coupled_loss.find,
    diagnose_weighting,
    scheduler_clock.find,
    step_axis.find,
    eval_padding.find,
    logged_value.find,
    printed_value.find,
)
_ALWAYS = (rank_desync.find, shared_rng.find, noise_notes.find, device_notes.find, rounding.find)
_SPOILS_COMPARISON = {
    "mean-of-means",
    "batch-statistics",
    "coupled-loss",
    "tail-window",
    "state-clock",
}
_ONCE_PER_LINE = {"mean-of-means", "loss-scale", "state-clock"}


def conclude(trials: list[Trial], command: str, accept: Collection[str]) -> CheckResult:
    studies = study_all(trials)
    cases: list[Case] = []
    for study in studies:
        case = Case(study, [other for other in studies if other is not study])
        if cases:
            case.inherited = _SPOILS_COMPARISON.intersection(f.cause for f in cases[0].findings)
        for rule in (*(_NEED_UPDATES if study.own.steps else ()), *_ALWAYS):
            rule(case)
        cases.append(case)
    findings = _merge([finding for case in cases for finding in case.findings])
    for finding in findings:
        finding.accepted = finding.cause in accept
    unchecked = [*scope.unchecked(studies), *_merge_skipped(cases)]
    return CheckResult(
        command=command,
        layouts=[str(study.layout) for study in studies],
        steps=len(studies[0].own.steps),
        findings=findings,
        controls=scope.controls(studies),
        unchecked=list(dict.fromkeys(unchecked)),
        compared={str(s.layout): len(scope.compared(s)) for s in studies[1:]},
        curves=[_curves(study) for study in studies],
        floor=studies[0].tolerance.floor,
        tolerance=studies[0].tolerance.limit,
    )


def _merge(findings: list[Finding]) -> list[Finding]:
    """One finding per cause, or per cause and line where each line can have its own."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        key: object = finding.cause
        if finding.cause in _ONCE_PER_LINE:
            key = (finding.cause, finding.where)
        first = merged.setdefault(key, finding)
        if finding.layout not in (first.layout, *first.also_on):
            first.also_on.append(finding.layout)
    return sorted(merged.values(), key=lambda finding: CAUSES.index(finding.cause))


def _merge_skipped(cases: list[Case]) -> list[str]:
    layouts: dict[str, list[str]] = {}
    for case in cases:
        layout = str(case.study.layout)
        for text in case.unchecked:
            layouts.setdefault(text.replace(layout, "\0", 1), []).append(layout)
    return [text.replace("\0", " and ".join(names), 1) for text, names in layouts.items()]


def _curves(study: Study) -> Curves:
    run = study.run
    compared = [c for c in study.comparisons if c.comparable]
    differences: dict[int, float] = {}
    for c in compared:
        differences[c.step.number] = max(c.difference, differences.get(c.step.number, 0))
    layers: list[tuple[str, float]] = []
    agrees = all(c.agrees for c in compared)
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
    layers = [layer for layer in layers[:8] if layer[1] > study.tolerance.limit]
    return Curves(str(study.layout), rates, differences, [] if agrees else layers, _values(study))


def _values(study: Study) -> dict[str, dict[int, float]]:
    printed = {label: points for (label, _), points in printed_series(study.run).items()}
    named = (printed | series(study.run)).items()
    return {name: {at: each[-1].value for at, each in points.items()} for name, points in named}
