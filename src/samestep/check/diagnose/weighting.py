"""Causes in the gradient itself: its weights, its scale, and what couples its samples."""

import math
import statistics
from collections import defaultdict

import numpy as np

from ..compare.epochs import spans_epochs
from ..compare.gradients import Comparison, finite, norm
from ..compare.timeline import RecordedStep
from .case import Case
from .scales import Weighing, from_gradients, from_graphs, layout_factor, regrouped_means

_NONLINEAR = ("batch-statistics", "coupled-loss")
_MECHANICAL = ("lost-gradients", "clip-order", "replica-drift")


def diagnose_weighting(case: Case) -> None:
    study = case.study
    if case.vindicated and all(c.agrees for c in study.comparisons):
        return
    if study.run.split and not case.vindicated:
        _batch_statistics(case)
        _coupled_loss(case)
    if case.starved:
        return
    explained = _weights(case) if study.against or study.run.split else set()
    _remainder(case, explained)


def _first_difference(case: Case) -> str:
    found = [c for c in case.study.comparisons if c.comparable and not c.agrees]
    if not found or case.study.against is None:
        return ""
    return (
        f" In step {found[0].step.number} the gradient differs from {case.study.against.layout}'s "
        f"by {found[0].difference:.0%}."
    )


def _matches_reference(case: Case) -> bool:
    """Whether each sample gave the gradient that it gives in one whole batch."""
    study = case.study
    compared = [c for c in study.comparisons if c.comparable]
    whole = study.against is not None and not study.against.run.split
    return whole and bool(compared) and all(c.understood for c in compared)


def _batch_statistics(case: Case) -> None:
    run = case.study.run
    layers = run.facts("batch-norm")
    mixing = [m for m in run.micro_batches if m.event.mixes and not m.event.communicates]
    if _matches_reference(case) or not (layers or mixing):
        return
    rows = case.study.layout.micro_batch
    what = layers[0].value if layers else "A sample's output depends on its neighbours: the model"
    evidence = f"{what} takes its statistics from the {rows} samples of a micro-batch."
    where = layers[0].where if layers else mixing[0].event.where
    case.report("batch-statistics", 1, where, evidence + _first_difference(case))


def _coupled_loss(case: Case) -> None:
    study = case.study
    compared = [c for c in study.comparisons if c.comparable]
    # A loss that gathers from other ranks cannot be probed, but the reference's is the same loss.
    known = study.against and any(m.event.couples for m in study.against.run.micro_batches)
    for member in study.run.micro_batches[:3]:
        couples = known if member.event.couples is None else member.event.couples
        whole = member.event.communicates and study.layout.accumulation == 1
        if couples and not (whole and (not compared or _matches_reference(case))):
            terms = member.event.terms
            evidence = (
                "The loss is not a sum over samples: one sample's gradient depends on the others "
                f"in its micro-batch of {study.layout.micro_batch}."
            )
            where = terms[-1].where if terms else member.event.where
            case.report("coupled-loss", member.step, where, evidence + _first_difference(case))
            return


def _weights(case: Case) -> set[RecordedStep]:
    """Report loss-scale, tail-window and mean-of-means, and return the steps that they explain."""
    study, limit = case.study, case.study.tolerance.limit
    exact = [c for c in study.comparisons if c.understood and not case.has("coupled-loss")]
    weighings = [w for c in exact for w in from_gradients(c, limit)]
    if study.against is not None and study.against.run.split and not case.vindicated:
        exact = [c for c in exact if c.weights]  # Two cuts that agree may both be wrong.
    settled = {c.step for c in exact}
    rest = [
        step
        for step in study.run.all_steps
        if step not in settled and study.accounts[step].usable and not spans_epochs(step)
    ]
    # Factors in the graph are the weaker evidence, so they only speak where gradients cannot.
    if any(not step.short for step in settled):
        rest = [step for step in rest if step.short]
    if not study.against and case.vindicated:
        rest = []
    weighings += [
        w for w in from_graphs(study, rest) if not (w.kind == "sum" and case.has("coupled-loss"))
    ]
    by_term: dict[tuple[str, str], list[Weighing]] = defaultdict(list)
    for weighing in weighings:
        by_term[weighing.step.optimizer, weighing.term].append(weighing)
    right = [c.step for c in exact if not c.weights and not c.step.short]
    open_steps: set[RecordedStep] = set()
    for (optimizer, _), group in by_term.items():
        agreed = sum(step.optimizer == optimizer for step in right)
        open_steps |= _judge_term(case, group, agreed)
    return {w.step for w in weighings if w.exact} - open_steps


def _judge_term(case: Case, group: list[Weighing], agreed: int) -> set[RecordedStep]:
    """Returns the steps whose weights none of the three causes accounts for."""
    usual = _loss_scale(case, [w for w in group if not w.step.short and w.scale], agreed)
    slack = max(0.02, 2 * case.study.tolerance.limit)
    tails = {w.step for w in group if w.step.short and _tail_scale(case, w, usual, slack)}
    unexplained = set()
    uneven = []
    for weighing in (w for w in group if w.step not in tails):
        on_scale = math.isclose(weighing.scale or usual, usual, rel_tol=slack)
        on_scale |= weighing.step.short and usual != 1
        threshold = 1 + (max(2e-4, case.study.tolerance.limit) if weighing.exact else slack)
        by_count = on_scale or not weighing.exact or len(set(weighing.counts().values())) > 1
        if (weighing.spread > threshold or weighing.empty) and by_count:
            uneven.append(weighing)
        elif not on_scale or usual == 1:
            unexplained.add(weighing.step)
    # A coupled loss may divide by its active pairs, and that is the same fault.
    if uneven and case.has("coupled-loss"):
        uneven = [w for w in uneven if all(len(m.event.terms) > 1 for m in w.step.members)]
    if uneven:
        _mean_of_means(case, max(uneven[:3], key=lambda w: w.spread))
    return unexplained


def _loss_scale(case: Case, full: list[Weighing], agreed: int) -> float:
    """The term's usual scale, if that is an error by a count of the layout; otherwise 1."""
    study = case.study
    if not full or (study.against is None and case.others):
        return 1.0
    scales = [w.scale or 1.0 for w in full] + [1.0] * agreed
    scale, first = statistics.median(scales), full[0]
    summed = not first.exact and first.kind == "sum"
    if summed and (study.against is None or case.has("batch-size")):
        return 1.0
    reference = study.against.layout if study.against else None
    slack = 0.2 if summed else max(0.03, study.tolerance.limit)
    name = layout_factor(scale, study.layout, reference, slack)
    steady = first.exact and len(full) > 1 and max(scales) < 1.01 * min(scales)
    if name is None and not (steady and abs(math.log(scale)) > 0.2):
        return 1.0
    several = len({term.key for m in first.step.members for term in m.event.terms}) > 1
    framework = {fact.value for fact in study.run.facts("framework")}
    # Lightning and Trainer call backward themselves, so the user's own line is the loss's.
    hidden = several or bool(framework & {"lightning", "trainer"})
    where = first.where if hidden else first.step.members[0].event.where
    what = "this loss term's gradient" if several else "the gradient"
    against = f"{reference}'s" if reference else "that of the mean over the update"
    evidence = f"In step {first.step.number}, {what} is {scale:.3g} times {against}"
    evidence += f": a factor of {name}." if name else ", as in every full update."
    case.report("loss-scale", first.step.number, where, evidence)
    return scale


def _tail_scale(case: Case, weighing: Weighing, usual: float, slack: float) -> bool:
    step, run = weighing.step, case.study.run
    if weighing.scale is None or math.isclose(weighing.scale, usual, rel_tol=slack):
        return False
    share = weighing.scale / usual
    full = next((s for s in run.all_steps if not s.short and s.optimizer == step.optimizer), step)
    shares = (len(step.members) / len(full.members), run.size(step) / (run.size(full) or 1))
    # A sum's weight also follows the number of targets, which differs with the samples.
    loose, suspects = (0.15, shares[:1]) if weighing.kind == "sum" else (slack, shares)
    as_full = any(s < 1 - loose and math.isclose(share, s, rel_tol=loose) for s in suspects)
    if usual > 1 and math.isclose(share, shares[0], rel_tol=loose):
        return False  # Nothing divides by the accumulation, so a shorter window weighs less.
    if not as_full and (not weighing.exact or len(set(weighing.counts().values())) > 1):
        return False
    evidence = (
        f"Update {step.number} ends an epoch with {run.size(step)} samples in "
        f"{len(step.members)} of {len(full.members)} micro-batches, and its gradient is "
        f"{share:.3g} times what it should be"
    )
    evidence += ": it is scaled as a full window." if as_full else "."
    case.report("tail-window", step.number, step.members[0].event.where, evidence)
    return True


def _mean_of_means(case: Case, weighing: Weighing) -> None:
    step, weights, counts = weighing.step, weighing.weights, weighing.counts()
    heavy, light = max(weights, key=weights.__getitem__), min(weights, key=weights.__getitem__)
    if weighing.spread < 1.0002:
        evidence = (
            f"In step {step.number}, {weighing.empty} of {len(step.members)} micro-batches had no "
            "targets but still took their share of the update."
        )
    else:
        digits = 3 if weighing.spread > 1.05 else 5
        evidence = (
            f"In step {step.number}, a target of {step.name(heavy)} weighed "
            f"{weighing.spread:.{digits}g} times one of {step.name(light)}"
        )
        if counts.get(heavy, 0) < counts.get(light, 0) and heavy in counts:
            evidence += f": they divide by {counts[heavy]:.4g} and {counts[light]:.4g}"
        evidence += "."
    case.report("mean-of-means", step.number, weighing.where, evidence)


def _remainder(case: Case, explained: set[RecordedStep]) -> None:
    study, limit = case.study, case.study.tolerance.limit
    _not_finite(case)
    if case.has(*_NONLINEAR, "batch-size") or case.inherited:
        return
    differing = [c for c in study.comparisons if c.comparable and not c.agrees]
    left = [c for c in differing if c.step not in explained and not c.intended_agrees]
    if not explained and case.has("mean-of-means", "loss-scale"):
        left = []
    if case.has("mean-of-means"):
        left = [c for c in left if not regrouped_means(c)]
    if case.has("tail-window"):
        left = [c for c in left if not c.step.short]
    if case.has(*_MECHANICAL):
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
            case.report("unexplained", c.step.number, c.step.first.where, evidence)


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
    padded = len({member.event.shape for member in members}) > 1
    outputs = _same_outputs(c, study.tolerance.limit)
    terms = [term for member in step.members for term in member.event.terms]
    where = terms[0].where if terms else step.first.where
    evidence = (
        f"In step {step.number}, with the same weights and samples, the gradient differs by "
        f"{c.difference:.2g} of its size; rounding accounts for {study.tolerance.floor:.1g}."
    )
    unweighted = not (c.weights or c.intended_agrees or padded)
    if pieces := _summed_means(c):
        evidence = (
            f"In step {step.number}, the loss adds up {len(pieces)} means, and a target of one "
            f"weighed {max(pieces) / min(pieces):.3g} times one of another."
        )
        case.report("mean-of-means", step.number, where, evidence)
        return
    if line := regrouped_means(c):
        evidence += (
            " This line adds up means over groups of targets, whose sizes follow the micro-batch, "
            "so the targets get other weights."
        )
        case.report("mean-of-means", step.number, line, evidence)
        return
    statistics_taken = study.run.facts("batch-statistic")
    if unweighted and outputs is False and statistics_taken:
        evidence += " This line takes a statistic across the samples of a micro-batch."
        case.report("batch-statistics", step.number, statistics_taken[0].where, evidence)
    elif unweighted and outputs:
        evidence += (
            " The model gave every sample the same output, and no weighting of the micro-batches "
            "closes the gap, so the loss depends on which samples share a micro-batch."
        )
        case.report("coupled-loss", step.number, where, evidence)
    else:
        if c.intended_agrees:
            evidence += " The micro-batches add up correctly; something changes .grad afterwards."
        elif c.weights:
            evidence += " Only the weights differ, by factors that are no count of the layout."
        elif padded:
            evidence += " The micro-batches are padded to different lengths."
        case.report("unexplained", step.number, where, evidence)
