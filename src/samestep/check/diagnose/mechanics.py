"""Causes between the backward pass and the update, which one run shows by itself."""

import math

import numpy as np

from ..compare.gradients import Account, finite, norm
from ..compare.timeline import MicroBatch, RecordedStep
from ..events import Collective, Start, Term
from .case import Case
from .scales import layout_factor


def diagnose_mechanics(case: Case) -> None:
    for rule in (
        _empty_denominator,
        _replica_drift,
        _lost_gradients,
        _clip_order,
        _rescaled_midway,
    ):
        for account in case.study.accounts.values():
            if rule(case, account):
                break


def diagnose_missing_backward(case: Case) -> None:
    """Backward is called only with the update. That would look like a smaller, weaker batch."""
    study = case.study
    steps = [step for step in study.run.steps if not step.short]
    compared = [c for c in study.comparisons if c.comparable]

    def starved(step: RecordedStep) -> bool:
        if missing := sum(member.event.abandoned for member in step.members):
            return len(step.members) + missing == study.layout.pieces
        return bool(step.passed and compared)

    # A batch with no targets is rightly passed over, but not one in every update.
    if steps and all(map(starved, steps)) and not any(c.understood for c in compared):
        step = steps[0]
        evidence = (
            f"In step {step.number}, backward is called for only {len(step.members)} of "
            f"{study.layout.pieces} micro-batches."
        )
        where = step.members[-1].event.where if step.members else step.first.where
        case.report("lost-gradients", step.number, where, evidence)
        case.starved = True


def _empty_term(member: MicroBatch) -> Term | None:
    terms = member.event.terms
    empty = [t for t in terms if t.count == 0 or not math.isfinite(t.coefficient)]
    if empty or member.event.loss is None or not math.isnan(member.event.loss):
        return empty[0] if empty else None
    # The division came before the reduction: a finite output gave a loss that is not a number.
    healthy = member.event.outputs and all(map(math.isfinite, member.event.outputs))
    return next((t for t in terms if math.isnan(t.value)), None) if healthy else None


def _empty_denominator(case: Case, account: Account) -> bool:
    step = account.step
    if finite(account.actual):
        return False
    for member in step.members:
        loss, term = member.event.loss, _empty_term(member)
        if term and loss is not None and not math.isfinite(loss):
            healthy = [m for m in step.members if finite(m.gradient(step.optimizer))]
            if term.count != 0 and math.isfinite(term.coefficient) and not healthy:
                break  # Every micro-batch failed, as when training diverges.
            evidence = (
                f"In step {step.number}, {step.name(member)} has no targets, so its loss divides "
                f"by zero and the whole update's gradient is NaN."
            )
            case.report("empty-denominator", step.number, term.where, evidence)
            return True
    return False


def _replica_drift(case: Case, account: Account) -> bool:
    step, run, limit = account.step, case.study.own, case.study.tolerance.limit
    first = step.first
    if run.facts("flattened") or not all(finite(update.weights) for update in step.updates):
        return False
    gap = max(norm(update.weights - first.weights) for update in step.updates)
    spread = max(norm(update.gradient - first.gradient) for update in step.updates)
    unreduced = spread > limit * max(norm(first.gradient), account.size)
    averaged = {run.position[e] for e in run.events(Collective, 0) if e.on_weights}
    if step.number in averaged:
        return False  # The script averages the weights themselves after the update.
    if step.number == 1 and not unreduced:
        starts = [s.weights for s in run.events(Start) if s.optimizer == step.optimizer]
        if len(starts) > 1 and not averaged and any((s != starts[0]).any() for s in starts):
            evidence = "The ranks begin from different weights, and nothing broadcasts rank 0's."
            case.report("replica-drift", 1, first.where, evidence)
            return True
    if not gap or not (unreduced or gap > 1e-6 * norm(first.weights)):
        return False
    if len({tuple(update.rates) for update in step.updates}) > 1:
        return True  # The schedule is the cause.
    evidence = f"After update {step.number} the ranks' weights differ by "
    evidence += f"{gap / (norm(first.weights) or 1):.2g} of their size"
    if unreduced:
        share = spread / (norm(first.gradient) or spread)
        evidence += f", because their gradients differ by {share:.0%}: "
        evidence += (
            "they were not fully reduced" if run.events(Collective) else "none is ever reduced"
        )
    where = step.members[-1].event.where if step.members and unreduced else first.where
    case.report("replica-drift", step.number, where, evidence + ".")
    return True


def _agreed(case: Case, step: RecordedStep) -> bool:
    return any(c.step is step and c.agrees for c in case.study.comparisons)


def _lost_gradients(case: Case, account: Account) -> bool:
    step = account.step
    stale = [m for m in step.stale if m.gradient(step.optimizer).any()]
    if not step.members and stale:
        evidence = f"Update {step.number} has no new gradient, and applies the last one again."
        case.report("lost-gradients", step.number, step.first.where, evidence)
        return True
    lost = [m for m in step.lost if finite(m.gradient(step.optimizer))]
    nothing = bool(lost) and not account.actual.any()
    if not nothing and (account.plain or not account.usable):
        return False
    if stale and (not _agreed(case, step) or step.number > 1):
        evidence = (
            f"Update {step.number} still contains the gradient of {len(stale)} micro-batch(es) "
            f"that update {stale[-1].step} had applied: nothing cleared it in between."
        )
        case.report("lost-gradients", step.number, step.first.where, evidence)
        return True
    if not lost and account.factors:
        pairs = zip(step.members, account.factors, strict=True)
        lost = [m for m, factor in pairs if abs(factor) < 1e-3 * abs(account.reach)]
    if not lost or (_agreed(case, step) and not nothing):
        return False
    evidence = (
        f"In step {step.number}, the gradient of {len(lost)} of {len(step.members)} micro-batches "
        f"was cleared before the update, beginning with {step.name(lost[0])}."
    )
    case.report("lost-gradients", step.number, step.cleared or step.first.where, evidence)
    return True


def _clip_order(case: Case, account: Account) -> bool:
    step = account.step
    evidence = _early_clip(step) or _local_clip(case, account) or _scaled_clip(case, account)
    if evidence:
        clip = step.early_clips[0][0] if step.early_clips else step.clips[0]
        case.report("clip-order", step.number, clip.where, evidence)
    return bool(evidence)


def _early_clip(step: RecordedStep) -> str | None:
    if not step.early_clips:
        return None
    clip, seen = step.early_clips[0]
    count = sum(member.rank == clip.rank for member in step.members)
    evidence = f"In step {step.number}, clipping ran after {seen} of {count} micro-batches"
    shrunk = min(norm(c.after) / (norm(c.before) or 1) for c, _ in step.early_clips)
    if shrunk < 0.999:
        return f"{evidence}, and shrank the partial gradient to {shrunk:.0%} of its size."
    return f"{evidence}. It changes the update whenever a partial gradient exceeds {clip.limit:g}."


def _local_clip(case: Case, account: Account) -> str | None:
    step, limit = account.step, case.study.tolerance.limit
    seen = [next((c.before for c in step.clips if c.rank == u.rank), None) for u in step.updates]
    if not account.usable or seen[0] is None or case.has("replica-drift"):
        return None
    gap = max(norm(other - seen[0]) for other in seen if other is not None)
    if not gap > limit * max(norm(seen[0]), account.size):
        return None
    return (
        f"In step {step.number}, each rank clipped its own gradient before the reduction: what "
        f"they saw differed by {gap / (norm(seen[0]) or gap):.0%}."
    )


def _scaled_clip(case: Case, account: Account) -> str | None:
    step, factor = account.step, account.after_clip
    if not step.clips or not step.members or factor <= 0 or abs(factor - 1) < 0.05:
        return None
    by_scaler = step.members[0].event.scale != 1
    twins = [c.theirs.after_clip for c in case.study.comparisons if c.step is step]
    if twins:
        by_layout = not math.isclose(twins[0], factor, rel_tol=0.05) and len(step.members) > 1
    else:
        by_layout = layout_factor(factor, case.study.layout, None, 0.01) is not None
    if not (by_scaler or by_layout):
        return None
    return (
        f"In step {step.number}, clipping saw a gradient {1 / factor:.6g} times the one that was "
        f"applied: {'the loss scale was removed' if by_scaler else 'it was rescaled'} afterwards."
    )


def _rescaled_midway(case: Case, account: Account) -> bool:
    """Earlier micro-batches that arrive shrunken or magnified: `.grad` was changed too soon."""
    step = account.step
    if not account.factors or case.has("lost-gradients", "replica-drift", "clip-order"):
        return False
    # A running mean of the micro-batches would look the same, but give the right gradient.
    if not any(c.step is step and c.comparable and not c.agrees for c in case.study.comparisons):
        return False
    live = [m.gradient(step.optimizer).any() for m in step.members]
    shares = np.array(account.factors)[live] / account.reach
    if shares.min() <= 0 or shares.min() > 0.98 * shares.max():
        return False
    levels = sorted(
        {round(float(share), 3) for share in shares}, key=lambda s: abs(math.log(s or 1e-9))
    )
    name = layout_factor(levels[1], case.study.layout, None, 0.005) if len(levels) > 1 else None
    where = step.members[0].event.where
    if name:
        evidence = (
            f"In step {step.number}, an earlier micro-batch reaches the update {levels[1]:g} times "
            f"as strongly as the last: .grad is rescaled by {name} after every micro-batch."
        )
        case.report("loss-scale", step.number, where, evidence)
    elif shares.max() < 1.01 or len(step.members) == len(step.updates):
        evidence = (
            f"In step {step.number}, part of the gradient was shrunk to "
            f"{shares.min() / shares.max():.0%} of its size before the rest was added to it."
        )
        case.report("clip-order", step.number, where, evidence)
    return case.has("loss-scale", "clip-order")
