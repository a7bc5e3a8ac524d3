"""A micro-batch's gradient never reaches the update, or an old one reaches it again."""

from ...compare.gradients import Account, finite
from ...compare.timeline import RecordedStep
from ..case import Case

_OURS = "step.update owns the gradients from the first micro-batch to the update"


def find(case: Case) -> None:
    any(_judge(case, account) for account in case.study.accounts.values())


def find_missing_backward(case: Case) -> None:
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
        fix = "Call backward for every micro-batch, and not only for the one that ends an update."
        case.report("lost-gradients", step.number, where, evidence, fix, _OURS)
        case.starved = True


def _judge(case: Case, account: Account) -> bool:
    step = account.step
    stale = [m for m in step.stale if m.gradient(step.optimizer).any()]
    if not step.members and stale:
        evidence = f"Update {step.number} has no new gradient, and applies the last one again."
        fix = "Step only after new gradients have been computed."
        case.report("lost-gradients", step.number, step.first.where, evidence, fix, _OURS)
        return True
    lost = [m for m in step.lost if finite(m.gradient(step.optimizer))]
    nothing = bool(lost) and not account.actual.any()
    if not nothing and (account.plain or not account.usable):
        return False
    if stale and (not case.agreed(step) or step.number > 1):
        evidence = (
            f"Update {step.number} still contains the gradient of {len(stale)} micro-batch(es) "
            f"that update {stale[-1].step} had applied: nothing cleared it in between."
        )
        fix = "Call this optimizer's zero_grad straight after its step."
        case.report("lost-gradients", step.number, step.first.where, evidence, fix, _OURS)
        return True
    if not lost and account.factors:
        pairs = zip(step.members, account.factors, strict=True)
        lost = [m for m, factor in pairs if abs(factor) < 1e-3 * abs(account.reach)]
    if not lost or (case.agreed(step) and not nothing):
        return False
    evidence = (
        f"In step {step.number}, the gradient of {len(lost)} of {len(step.members)} micro-batches "
        f"was cleared before the update, beginning with {step.name(lost[0])}."
    )
    fix = "Clear the gradients once per update, straight after optimizer.step."
    if case.framework == "accelerate":
        fix = (
            "Inside accumulate(), call zero_grad after optimizer.step and never before backward, "
            "on the optimizer that prepare() returned."
        )
    case.report(
        "lost-gradients", step.number, step.cleared or step.first.where, evidence, fix, _OURS
    )
    return True
