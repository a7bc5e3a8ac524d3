"""Ranks hold different parameters after an update."""

from ...compare.gradients import Account, finite, norm
from ...compare.timeline import RecordedStep
from ...events import (
    Collective,
    Start,
)
from ..case import Case


def find(case: Case) -> None:
    any(_judge(case, account) for account in case.study.accounts.values())


def _judge(case: Case, account: Account) -> bool:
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
            where = next((fact.where for fact in run.facts("seeded")), first.where)
            fix = "Build the model from the same seed on every rank, or broadcast its weights."
            case.report("replica-drift", 1, where, evidence, fix)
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
    where, fix = _blame(case, step, unreduced)
    ours = "step.update reduces the gradients itself"
    case.report("replica-drift", step.number, where, evidence + ".", fix, ours)
    return True


def _blame(case: Case, step: RecordedStep, unreduced: bool) -> tuple[str | None, str]:
    if not unreduced:
        return (
            step.first.where,
            "Change the weights alike on every rank, outside the optimizer too.",
        )
    called_at = step.members[-1].event.called_at if step.members else None
    calls = {call.name for call in case.study.own.events(Collective)}
    if case.framework in ("accelerate", "fabric"):
        setup = "prepare()" if case.framework == "accelerate" else "fabric.setup"
        fix = (
            f"Pass every trained module through {setup}, call what it returns, and let the last "
            "micro-batch synchronise."
        )
    elif "DDP's gradient reduction" in calls:
        fix = (
            "Put every trained parameter inside the DDP wrapper, and let the last micro-batch "
            "synchronise."
        )
    elif case.uses_ddp:
        fix = (
            "Call the DDP wrapper, not the module inside it, and let the last micro-batch "
            "synchronise."
        )
    else:
        return (
            step.first.where,
            "Before this step, average every parameter's gradient over the ranks.",
        )
    return called_at or step.first.where, fix
