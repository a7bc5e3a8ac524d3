"""Causes in what is counted: the schedule's clock, and when logs, validation and saves happen."""

import math
from collections import defaultdict
from itertools import pairwise

from ..compare.study import Study
from ..compare.timeline import RecordedRun, RecordedStep
from ..events import Log, Saved
from .case import Case
from .metrics import is_metric

_RESHAPES_EPOCHS = ("batch-size", "data-coverage", "tail-window")


def diagnose_clocks(case: Case) -> None:
    _own_schedule(case)
    reference = case.study.against
    if reference is not None:
        if not case.has("scheduler-clock"):
            _schedule(case, reference)
        _step_axis(case, reference)


def _scheduler_line(run: RecordedRun, step: RecordedStep) -> str | None:
    lines = [fact.where for fact in run.facts("scheduler") if fact.value == step.optimizer]
    return lines[0] if lines else step.first.where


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
        case.report("scheduler-clock", step.number, _scheduler_line(run, step), evidence)
        return


def _epochs_differ(case: Case, reference: Study) -> bool:
    """Whether a known fault changes the updates in an epoch, and with them every clock."""
    ends = [
        [epoch.last_step for epoch in study.epochs if epoch.complete]
        for study in (case.study, reference)
    ]
    if not case.has(*_RESHAPES_EPOCHS):
        return False
    return (case.has("batch-size", "data-coverage") and not all(ends)) or ends[0] != ends[1]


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
        if _epochs_differ(case, reference) and not other_pace:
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
                case.report("scheduler-clock", step.number, _scheduler_line(run, step), evidence)
                return


Marks = dict[int, set[float | None]]


def _marks(study: Study) -> dict[str, tuple[Marks, str | None]]:
    """For each thing that a run does now and then: after which updates, and under what number."""
    run = study.own
    found: dict[str, tuple[Marks, str | None]] = {}

    def mark(name: str, position: int, x: float | None, where: str | None) -> None:
        found.setdefault(name, (defaultdict(set), where))[0][position].add(x)

    for evaluation in study.evaluations:
        mark("Validation runs", evaluation.position, None, evaluation.where)
    for saved in run.events(Saved):
        mark("Checkpoints are written", run.position[saved], None, saved.where)
    for log in run.events(Log, 0):
        for key in filter(is_metric, log.values):
            mark(f"{key!r} is logged", run.position[log], log.x, log.where[key])
    return found


def _listed(numbers: list[int]) -> str:
    shown = ", ".join(map(str, numbers[:5])) + (", ..." if len(numbers) > 5 else "")
    return f"after updates {shown}" if numbers else "never"


def _saves_the_best(case: Case, reference: Study, ours: list[int], theirs: list[int]) -> bool:
    """Saving only what improved follows the metric, whose differences have their own causes."""
    chances = [
        {e.position for e in study.evaluations} | {e.last_step for e in study.epochs if e.complete}
        for study in (case.study, reference)
    ]
    return ours[:1] == theirs[:1] and chances[0] & chances[1] >= {*ours, *theirs}


def _step_axis(case: Case, reference: Study) -> None:
    run = case.study.own
    lengths = len(run.steps), len(reference.own.steps)
    whole = run.finished and reference.own.finished and lengths[0] == lengths[1]
    horizon = min(lengths) - (not whole)
    if reshaped := _epochs_differ(case, reference):
        ends = [e.last_step for s in (case.study, reference) for e in s.epochs if e.complete]
        horizon = 0 if case.has("batch-size") else min([horizon + 1, *ends]) - 1
    pairs = zip(run.steps, reference.own.steps, strict=False)
    if uneven := [a.number for a, b in pairs if a.first.skipped != b.first.skipped]:
        # The script may count only applied updates, and overflow is no fault of its clock.
        horizon, reshaped = min(horizon, uneven[0] - 1), True
    ours, theirs = _marks(case.study), _marks(reference)
    for name in {**theirs, **ours}:
        (mine, where), (other, line) = ours.get(name, ({}, None)), theirs.get(name, ({}, None))
        if "logged" in name and not (mine and other) and (not whole or "rank" in name):
            continue
        a, b = ([p for p in sorted(marks) if 0 < p <= horizon] for marks in (mine, other))
        moved = [p for p in a if p < min(lengths) and mine[p] != other.get(p)]
        if a != b and "Checkpoints" in name and _saves_the_best(case, reference, a, b):
            continue
        if a != b:
            evidence = f"{name} {_listed(a)}; on {reference.layout}, {_listed(b)}."
            case.report("step-axis", min(set(a) ^ set(b)), where or line, evidence)
            return
        if moved and all(None not in marks[moved[0]] for marks in (mine, other)):
            x, y = (sorted(v or 0 for v in marks[moved[0]]) for marks in (mine, other))
            evidence = (
                f"After update {moved[0]}, {name} at step {', '.join(f'{v:g}' for v in x[:4])}; "
                f"on {reference.layout}, at step {', '.join(f'{v:g}' for v in y[:4])}."
            )
            case.report("step-axis", moved[0], where, evidence)
            return
    shorter = run if lengths[0] < lengths[1] else reference.own
    if lengths[0] != lengths[1] and shorter.finished and not reshaped:
        evidence = (
            f"Training ends after update {min(lengths)} on {shorter.layout}, but goes on to at "
            f"least update {max(lengths)} on the other layout."
        )
        case.report("step-axis", min(lengths), run.steps[0].first.where, evidence)
