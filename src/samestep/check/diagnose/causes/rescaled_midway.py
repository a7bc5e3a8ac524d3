"""`.grad` is changed between micro-batches: `loss-scale` if by a count, and else `clip-order`."""

import math

import numpy as np

from ...compare.gradients import Account
from ...compare.scales import layout_factor
from ...events import (
    Collective,
)
from ..case import Case
from . import clip_order


def find(case: Case) -> None:
    any(_judge(case, account) for account in case.study.accounts.values())


def _judge(case: Case, account: Account) -> bool:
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
        fix = "Reduce or rescale .grad once per update, after the last micro-batch."
        calls = case.study.run.events(Collective, 0)
        where = next((c.where for c in calls if c.name == "all_reduce"), where)
        case.report("loss-scale", step.number, where, evidence, fix)
    elif shares.max() < 1.01 or len(step.members) == len(step.updates):
        evidence = (
            f"In step {step.number}, part of the gradient was shrunk to "
            f"{shares.min() / shares.max():.0%} of its size before the rest was added to it."
        )
        clip_order.report(case, step, where, evidence)
    return case.has("loss-scale", "clip-order")
