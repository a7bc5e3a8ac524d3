"""The learning rate at an update depends on the layout, or moves on a skipped update."""

import math
from itertools import pairwise

from ...compare.study import Study
from ...compare.timeline import RecordedStep
from ..case import Case


def find(case: Case) -> None:
    _own_schedule(case)
    if case.study.against is not None and not case.has("scheduler-clock"):
        _schedule(case, case.study.against)


def _report(case: Case, step: RecordedStep, evidence: str, paced: bool = False) -> None:
    """`paced` says that a scheduler is stepped more or less often than in the reference."""
    run = case.study.own
    later = [
        s.first for s in run.all_steps if s.optimizer == step.optimizer and s.number >= step.number
    ]
    update = next((each for each in later[:2] if each.rate_set_at), step.first)
    where, ours = update.rate_set_at, "step.number counts updates on any layout"
    if where is None and len({each.rates[0] for each in later}) == 1:
        where = next((fact.where for fact in run.facts("optimizer")), None)
        fix = (
            "The same global batch needs the same learning rate. Do not derive it from the layout."
        )
    elif where is None or not update.by_scheduler:
        fix = (
            "Compute the rate from the number of updates made, and not of micro-batches or "
            "processes."
        )
    else:
        ours = "Learner(scheduler=...) steps once per update, and plan.steps is the total"
        where, fix = _scheduler_fix(case, step, paced, where)
    if step.first.skipped:
        fix = "Move the rate on only if the GradScaler's get_scale() did not drop."
    case.report("scheduler-clock", step.number, where, evidence, fix, ours)


def _scheduler_fix(case: Case, step: RecordedStep, paced: bool, where: str) -> tuple[str, str]:
    made = next((fact.where for fact in case.study.own.facts("scheduler-made")), None) or where
    if case.framework == "lightning":
        return made, 'Use interval="step", with trainer.estimated_stepping_batches as the length.'
    if not paced and not step.first.skipped:
        return (
            made,
            "Count the schedule's length in updates, and keep the layout out of its base rate.",
        )
    if case.framework == "accelerate" and case.several_ranks:
        return where, (
            "A prepared scheduler ticks once per process. Leave it out of prepare() and step it "
            "`if accelerator.sync_gradients`, with its length in updates."
        )
    return where, "Step the scheduler once per applied update, and count its length in updates."


def _differ(ours: list[float], theirs: list[float]) -> tuple[float, float] | None:
    pairs = zip(ours, theirs, strict=False)
    return next((p for p in pairs if not math.isclose(*p, rel_tol=1e-5, abs_tol=1e-14)), None)


def _own_schedule(case: Case) -> None:
    run = case.study.own
    ends = {epoch.last_step for epoch in case.study.epochs if epoch.complete}
    for step in run.all_steps:
        following = run.step(step.optimizer, step.number + 1)
        apart = _differ(step.first.rates, step.updates[-1].rates)
        moved = following and _differ(step.first.rates, following.first.rates)
        if apart:
            evidence = f"At update {step.number} one rank's learning rate is {apart[0]:.4g} and "
            evidence += f"another's {apart[1]:.4g}."
        elif moved and step.first.skipped and step.number not in ends:
            evidence = (
                f"The GradScaler skipped update {step.number}, yet the learning rate moved from "
                f"{moved[0]:.4g} to {moved[1]:.4g}."
            )
        else:
            continue
        _report(case, step, evidence)
        return


def _schedule(case: Case, reference: Study) -> None:
    run = case.study.own
    for optimizer in dict.fromkeys(step.optimizer for step in run.all_steps):
        ours, theirs = (
            [s for s in r.all_steps if s.optimizer == optimizer and not s.first.skipped]
            for r in (run, reference.own)
        )
        pairs = list(zip(ours, theirs, strict=False))
        ticks = [
            (b.first.ticks - a.first.ticks, d.first.ticks - c.first.ticks)
            for (a, c), (b, d) in pairwise(pairs[:2])
        ]
        other_pace = bool(ticks) and ticks[0][0] != ticks[0][1]
        if case.epochs_differ and not other_pace:
            continue
        for step, twin in pairs:
            if rates := _differ(step.first.rates, twin.first.rates):
                evidence = (
                    f"At update {step.number} the learning rate is {rates[0]:.4g}, where "
                    f"{reference.layout} has {rates[1]:.4g}."
                )
                if other_pace:
                    evidence += f" Scheduler steps per update: {ticks[0][0]} here, "
                    evidence += f"{ticks[0][1]} there."
                _report(case, step, evidence, other_pace)
                return
