"""Clipping sees a partial or a still scaled gradient."""

import math

from ...compare.gradients import Account, norm
from ...compare.scales import layout_factor
from ...compare.timeline import RecordedStep
from ..case import Case


def find(case: Case) -> None:
    any(_judge(case, account) for account in case.study.accounts.values())


def report(case: Case, step: RecordedStep, where: str | None, evidence: str) -> None:
    before = ["the last backward"] + ["the reduction"] * case.several_ranks
    before += ["scaler.unscale_"] * case.uses_scaler
    fix = f"Clip once per update: after {' and '.join(before)}, and straight before optimizer.step."
    if case.framework == "accelerate":
        fix = "Call accelerator.clip_grad_norm_, and only `if accelerator.sync_gradients`."
    elif case.framework in ("lightning", "trainer"):
        setting = "gradient_clip_val" if case.framework == "lightning" else "max_grad_norm"
        fix = f"Leave the clipping to the Trainer, with {setting}."
    ours = "Learner(clip_norm=...) clips the whole gradient"
    case.report("clip-order", step.number, where, evidence, fix, ours)


def _judge(case: Case, account: Account) -> bool:
    step = account.step
    evidence = _early_clip(step) or _local_clip(case, account) or _scaled_clip(case, account)
    if evidence:
        clip = step.early_clips[0][0] if step.early_clips else step.clips[0]
        report(case, step, clip.where, evidence)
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
