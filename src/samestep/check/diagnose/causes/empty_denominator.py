"""A micro-batch with no targets makes the update NaN."""

import math

from ...compare.gradients import Account, finite
from ...compare.timeline import MicroBatch
from ...events import (
    Term,
)
from ..case import Case

_FIX = (
    "Never divide by a micro-batch's own count: 0/0 stays NaN when multiplied by zero. Sum the "
    "losses, and divide once by the update's count, clamped to at least 1."
)
_OURS = "Mean(values, where=mask) lets a micro-batch be empty"


def find(case: Case) -> None:
    any(_judge(case, account) for account in case.study.accounts.values())


def _empty_term(member: MicroBatch) -> Term | None:
    terms = member.event.terms
    empty = [t for t in terms if t.count == 0 or not math.isfinite(t.coefficient)]
    if empty or member.event.loss is None or not math.isnan(member.event.loss):
        return empty[0] if empty else None
    # The division came before the reduction: a finite output gave a loss that is not a number.
    healthy = member.event.outputs and all(map(math.isfinite, member.event.outputs))
    return next((t for t in terms if math.isnan(t.value)), None) if healthy else None


def _judge(case: Case, account: Account) -> bool:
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
            case.report("empty-denominator", step.number, term.where, evidence, _FIX, _OURS)
            return True
    return False
