"""Gradients differ by more than rounding, and no probe has named the cause."""

import math
import statistics

import numpy as np

from ...compare.gradients import Comparison, finite, norm
from ...compare.scales import regrouped_means
from ...compare.timeline import RecordedStep
from ..case import Case
from . import coupled_loss, mean_of_means

_FIX = (
    "Look for what depends on a micro-batch as a whole, or on how many came before. --report shows "
    "which layers differ most."
)


def find(case: Case, explained: set[RecordedStep]) -> None:
    study, limit = case.study, case.study.tolerance.limit
    _not_finite(case)
    if case.has("batch-statistics", "coupled-loss", "state-clock", "batch-size") or case.inherited:
        return
    differing = [c for c in study.comparisons if c.comparable and not c.agrees]
    left = [c for c in differing if c.step not in explained and not c.intended_agrees]
    if not explained and case.has("mean-of-means", "loss-scale"):
        left = []
    if case.has("mean-of-means"):
        left = [c for c in left if not regrouped_means(c)]
    if case.has("tail-window"):
        left = [c for c in left if not c.step.short]
    if case.has("lost-gradients", "clip-order", "replica-drift"):
        left = [c for c in left if not c.weights]
    elif not case.has("loss-scale"):
        left += [c for c in differing if c.intended_agrees]
    quiet = [c for c in left if not c.noisy]
    compared = sum(c.comparable for c in study.comparisons)
    # Rounding can put one activation on the other side of a ReLU, which spoils a single step.
    common = len(quiet) > max(1, compared / 4) or len(quiet) == compared
    if quiet and (common or any(c.difference > max(0.05, 10 * limit) for c in quiet)):
        _name_remainder(case, quiet[0])
    elif len(left) > len(quiet):
        case.skip(
            f"On {study.layout} gradients differ by up to {max(c.difference for c in left):.1%}, "
            "but the script draws random numbers that could not be made the same on every "
            "layout. A fault could hide in that noise."
        )


def _not_finite(case: Case) -> None:
    for c in case.study.comparisons:
        broken = not finite(c.ours.actual) and not c.step.first.skipped and c.theirs.usable
        if broken and c.step.first.aligned and not case.findings:
            evidence = f"The gradient of step {c.step.number} is not finite; the reference's is."
            case.report("unexplained", c.step.number, None, evidence, _FIX)


def _same_outputs(c: Comparison, limit: float) -> bool | None:
    """Whether the model's last layer gave each sample the same output on both layouts."""
    ours, theirs = (
        np.sort([value for member in step.members for value in member.event.outputs])
        for step in (c.step, c.theirs.step)
    )
    if len(ours) != len(theirs) or len(set(ours)) < 2:
        return None
    return norm(ours - theirs) <= limit * norm(theirs)


def _summed_means(c: Comparison) -> list[float]:
    """The factors of micro-batches whose losses were added up before a single backward pass."""
    weights = c.weights or {}
    lines = {term.where for member in c.step.members for term in member.event.terms}
    factors = [factor for each in weights.values() for _, factor in each if factor]
    one_line = len(weights) > 1 and len(lines) == 1 and min(factors) > 0
    return factors if one_line and math.isclose(statistics.mean(factors), 1, rel_tol=0.01) else []


def _name_remainder(case: Case, c: Comparison) -> None:
    study, step = case.study, c.step
    members = [*step.members, *c.theirs.step.members]
    ragged = len({member.event.shape for member in members}) > 1
    padded = ragged and all(
        len(m.event.rows) >= sum(len(d.fed) for d in m.deliveries[:1]) for m in members
    )
    outputs = _same_outputs(c, study.tolerance.limit)
    terms = [term for member in step.members for term in member.event.terms]
    where = terms[0].where if terms else step.first.where
    evidence = (
        f"In step {step.number}, with the same weights and samples, the gradient differs by "
        f"{c.difference:.2g} of its size; rounding accounts for {study.tolerance.floor:.1g}."
    )
    unweighted = not (c.weights or c.intended_agrees or ragged)
    if pieces := _summed_means(c):
        evidence = (
            f"In step {step.number}, the loss adds up {len(pieces)} means, and a target of one "
            f"weighed {max(pieces) / min(pieces):.3g} times one of another."
        )
        mean_of_means.report(case, step, where, evidence)
        return
    if line := regrouped_means(c):
        evidence += (
            " This line adds up means over groups of targets, whose sizes follow the micro-batch, "
            "so the targets get other weights."
        )
        mean_of_means.report(case, step, line, evidence)
        return
    if unweighted and outputs:
        evidence += (
            " The model gave every sample the same output, and no weighting of the micro-batches "
            "closes the gap, so the loss depends on which samples share a micro-batch."
        )
        coupled_loss.report(case, step.number, where, evidence)
    else:
        fix = _FIX
        if c.intended_agrees:
            evidence += " The micro-batches add up correctly; something changes .grad afterwards."
        elif c.weights:
            evidence += " Only the weights differ, by factors that are no count of the layout."
        elif padded:
            evidence += " The micro-batches are padded to different lengths."
            fix = f"See whether the padding reaches a real position. {_FIX}"
        case.report("unexplained", step.number, where, evidence, fix)
