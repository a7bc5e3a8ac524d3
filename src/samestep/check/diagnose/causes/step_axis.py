"""Logs, validation or checkpoints land on different updates on different layouts."""

from collections import defaultdict

from ...compare.names import is_metric
from ...compare.study import Study
from ...compare.timeline import RecordedRun
from ...events import (
    Log,
    Saved,
)
from ..case import Case

Marks = dict[int, set[float | None]]


def _marks(study: Study) -> dict[str, tuple[Marks, str | None]]:
    """For each thing that a run does now and then: after which updates, and under what number."""
    run = study.own
    found: dict[str, tuple[Marks, str | None]] = {}

    def mark(name: str, position: int, x: float | None, where: str | None) -> None:
        found.setdefault(name, (defaultdict(set), where))[0][position].add(x)

    for evaluation in study.evaluations:
        mark("Validation runs", evaluation.position, None, evaluation.guard or evaluation.where)
    for saved in run.events(Saved):
        mark("Checkpoints are written", run.position[saved], None, saved.guard or saved.where)
    for log in run.events(Log, 0):
        for key in filter(is_metric, log.values):
            mark(f"{key!r} is logged", run.position[log], log.x, log.guard or log.where[key])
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


def _may_lack_saves(*runs: RecordedRun) -> bool:
    """A run that was stopped may have left its latest to a thread that had not begun it."""
    is_apart = any(saved.after_updates is not None for run in runs for saved in run.events(Saved))
    return is_apart and not all(run.finished for run in runs)


def find(case: Case) -> None:
    run, reference = case.study.own, case.study.against
    if reference is None:
        return
    lengths = len(run.steps), len(reference.own.steps)
    whole = run.finished and reference.own.finished and lengths[0] == lengths[1]
    horizon = min(lengths) - (not whole)
    if reshaped := case.epochs_differ:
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
        last = horizon
        if "Checkpoints" in name and _may_lack_saves(run, reference.own):
            last = min(horizon, max(mine, default=0), max(other, default=0))
        a, b = ([p for p in sorted(marks) if 0 < p <= last] for marks in (mine, other))
        moved = [p for p in a if p < min(lengths) and mine[p] != other.get(p)]
        if a != b and "Checkpoints" in name and _saves_the_best(case, reference, a, b):
            continue
        if a != b:
            evidence = f"{name} {_listed(a)}; on {reference.layout}, {_listed(b)}."
            fix = "Count this interval in optimizer updates, and not in micro-batches."
            _report(case, min(set(a) ^ set(b)), where or line, evidence, fix)
            return
        if moved and all(None not in marks[moved[0]] for marks in (mine, other)):
            x, y = (sorted(v or 0 for v in marks[moved[0]]) for marks in (mine, other))
            evidence = (
                f"After update {moved[0]}, {name} at step {', '.join(f'{v:g}' for v in x[:4])}; "
                f"on {reference.layout}, at step {', '.join(f'{v:g}' for v in y[:4])}."
            )
            logs = (log for log in run.events(Log, 0) if run.position[log] == moved[0])
            lines = (
                log.where[key] for log in logs for key in log.values if name.startswith(repr(key))
            )
            fix = "Give the logger the number of optimizer updates as its step."
            _report(case, moved[0], next(lines, where), evidence, fix)
            return
    shorter = run if lengths[0] < lengths[1] else reference.own
    if lengths[0] != lengths[1] and shorter.finished and not reshaped:
        evidence = (
            f"Training ends after update {min(lengths)} on {shorter.layout}, but goes on to at "
            f"least update {max(lengths)} on the other layout."
        )
        fix = "Count the length of training in optimizer updates, and not in micro-batches."
        _report(case, min(lengths), case.configured_at, evidence, fix)


def _report(case: Case, step: int, where: str | None, evidence: str, fix: str) -> None:
    if case.framework == "lightning" and evidence.startswith("Validation"):
        where = case.configured_at or where
        fix = "val_check_interval counts micro-batches, so multiply it by accumulate_grad_batches."
    elif case.framework == "lightning":
        fix += " trainer.global_step counts them once for each optimizer."
    case.report(
        "step-axis", step, where, evidence, fix, "step.number and step.every(n) are the one clock"
    )
