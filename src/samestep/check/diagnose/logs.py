"""Logged values: against the reference's, and against the micro-batches that they stand for."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from ..compare.study import Study
from ..compare.timeline import MicroBatch, RecordedRun, RecordedStep
from ..events import Backward, Log
from .case import Case
from .metrics import is_held_out, is_housekeeping, is_metric


@dataclass
class Point:
    log: Log
    value: float
    position: int
    step: RecordedStep | None
    """The update that was in progress, or else the one just made."""


def series(run: RecordedRun) -> dict[str, dict[int, list[Point]]]:
    """Rank 0's logged values by name and position."""
    found: dict[str, dict[int, list[Point]]] = defaultdict(dict)
    begun = -1
    for event in run.recording.ranks[0]:
        position = run.position[event]
        if isinstance(event, Backward) and run.primary in event.gradients:
            begun = position
        elif isinstance(event, Log):
            step = run.step(run.primary, position + (begun == position)) or run.step(
                run.primary, position
            )
            for key, value in event.values.items():
                found[key].setdefault(position, []).append(Point(event, value, position, step))
    return found


def close(study: Study, ours: float, theirs: float) -> bool:
    if math.isnan(ours) and math.isnan(theirs):
        return True
    return math.isclose(ours, theirs, rel_tol=max(1e-4, study.tolerance.limit), abs_tol=1e-7)


def evaluation_is_comparable(case: Case, position: int) -> bool:
    """Whether the model was the reference's there, and computes each sample on its own."""
    study = case.study
    if study.against is None:
        return False
    if study.run.facts("batch-norm"):
        if study.run.facts("own-statistics") or study.against.run.facts("own-statistics"):
            return False
    elif case.has("batch-statistics"):
        return False
    step = study.run.step(study.run.primary, position)
    restored = step is not None and step.first.aligned and position <= len(study.against.run.steps)
    return restored and not case.has("coupled-loss", "unexplained")


def same_evaluation(study: Study, position: int) -> bool | None:
    """Whether both layouts evaluated the same samples there; None if neither evaluated."""
    ours, theirs = (
        [e for e in s.evaluations if e.position == position] for s in (study, study.against) if s
    )
    if not ours and not theirs:
        return None
    seen = [{key for e in side for key in e.contents} for side in (ours, theirs)]
    return seen[0] == seen[1] and not any(e.noisy for e in (*ours, *theirs))


def _is_comparable(case: Case, key: str, point: Point, ahead: bool) -> bool:
    study, position = case.study, point.position
    evaluated = same_evaluation(study, position)
    if is_held_out(key):
        before = max((e.position for e in study.evaluations if e.position <= position), default=0)
        same = same_evaluation(study, before)
        return bool(same) and evaluation_is_comparable(case, before)
    if evaluated is False:
        return False  # Even "train/loss" may be an estimate from this evaluation's batches.
    if case.has("batch-statistics", "coupled-loss", "unexplained", "empty-denominator"):
        return False
    steps = [c for c in study.comparisons if c.step.optimizer == study.run.primary]
    sound = {c.step.number for c in steps if c.understood}
    if sound:  # An overflow spoils a gradient, but not the loss.
        overflowed = [c for c in steps if c.step.first.skipped or c.theirs.step.first.skipped]
        sound |= {c.step.number for c in overflowed if c.same_inputs}
    # A running mean reaches back to the start, and a value logged before backward looks ahead.
    return sound.issuperset(range(1, min(position + ahead, len(study.run.steps)) + 1))


def diagnose_logs(case: Case) -> None:
    study = case.study
    theirs = series(study.against.run) if study.against else {}
    ours = series(study.run)
    metrics = {key for key in ours if is_metric(key) or _is_the_loss(theirs.get(key, {}))}
    unjudged = []
    for key, points in ours.items():
        if key not in metrics or case.has("logged-value"):
            continue
        if any(len({p.log.x for p in each}) > 1 for each in points.values() if len(each) > 2):
            continue  # One point per micro-batch, each under its own number: the axis is at fault.
        if case.has("eval-padding") and all(same_evaluation(study, p) is not None for p in points):
            continue
        if not _judge(case, key, points, theirs.get(key, {})):
            unjudged.append(key)
    if unjudged and study.against is not None:
        case.skip(
            f"The values of {', '.join(map(repr, unjudged[:8]))} on {study.layout}: no update "
            "logged them for the same weights, samples and outputs as the reference's."
        )
    unknown = [key for key in ours if key not in metrics and not is_housekeeping(key)]
    if unknown and (study.against or not case.others):
        names = ", ".join(map(repr, unknown[:8]))
        case.skip(f"Logged values whose names do not say that they are a loss or metric: {names}.")


def _is_the_loss(points: dict[int, list[Point]]) -> bool:
    """Whether the reference logged its own loss under this name, whatever the name is."""
    rows = [(p.value, p.step) for each in points.values() for p in each]
    return len({value for value, _ in rows}) > 1 and all(
        step is not None
        and bool(step.members)
        and any(math.isclose(value, loss, rel_tol=1e-5) for loss in _candidates(step).values())
        for value, step in rows
    )


def _judge(
    case: Case, key: str, ours: dict[int, list[Point]], theirs: dict[int, list[Point]]
) -> bool:
    """Returns whether there was anything to judge the series by."""
    study = case.study
    horizon = min(max(ours), max(theirs, default=0))
    aligned = {p for p in ours if 0 < p <= horizon} == {p for p in theirs if 0 < p <= horizon}
    pairs = [
        (point, theirs[position][-1])
        for position, points in ours.items()
        if position in theirs and (aligned or is_held_out(key))
        for point in (points if len(theirs[position]) < len(points) else points[-1:])
        if _is_comparable(case, key, point, 0 in ours)
    ]
    if is_held_out(key):  # A second evaluation at one position may be of another dataset.
        pairs = [(a, b) for a, b in pairs if len(ours[a.position]) == len(theirs[b.position])]
    recipe = _recipe(study, [points[-1] for points in ours.values()])
    wrong = [(a, b) for a, b in pairs if not close(study, a.value, b.value)]
    if wrong and study.against is not None:
        point, twin = wrong[0]
        summed = close(study, point.value, twin.value * study.layout.processes)
        if point.log.sink == "Trainer" and (summed or not is_held_out(key)) and _misweighted(case):
            return True  # Trainer logs the loss that it trains on, so one fix mends both.
        evidence = (
            f"After update {point.position}, with the same weights and samples, {key!r} is logged "
            f"as {point.value:.6g}, where {study.against.layout} logs {twin.value:.6g}."
        )
        evidence += f" It is {recipe}." if recipe else ""
        case.report("logged-value", point.position, point.log.where[key], evidence)
    elif recipe and (not pairs or (study.against and study.against.run.split)):
        point = next(iter(ours.values()))[-1]
        if not (point.log.sink == "Trainer" and _misweighted(case)):
            evidence = f"{key!r} is logged as {point.value:.6g}, which is {recipe}."
            case.report("logged-value", point.position, point.log.where[key], evidence)
    return bool(pairs or recipe)


def _misweighted(case: Case) -> bool:
    return case.has("loss-scale", "mean-of-means", "tail-window")


def _values(member: MicroBatch) -> dict[str, tuple[float, float | None]]:
    event = member.event
    found = {term.key: (term.value, term.count) for term in event.terms if term.kind == "mean"}
    return found | ({} if event.loss is None else {"": (event.loss / event.scale, None)})


def _candidates(step: RecordedStep) -> dict[tuple[str, str], float]:
    """The wrong ways to summarise a step's losses, and under the name `right`, their plain mean."""
    members = step.members
    own = [member for member in members if member.rank == 0]
    last = list({member.rank: member for member in members}.values())
    ways = {"right": members}
    if len(own) > 1:
        rank = " of rank 0" if len(last) > 1 else ""
        ways[f"the loss of the last micro-batch{rank} alone"] = own[-1:]
    if len(own) > 1 and len(last) > 1:
        ways["the loss of each rank's last micro-batch alone"] = last
    if own and len(last) > 1:
        ways["rank 0's loss alone"] = own
    found = {}
    for source in _values(members[0]):
        if all(source in _values(member) for member in members):
            for way, chosen in ways.items():
                found[way, source] = statistics.fmean(_values(m)[source][0] for m in chosen)
            if len({_values(member)[source][1] for member in members}) > 1:
                way = "a mean of the micro-batches' means, whose counts differ"
                found[way, source] = found["right", source]
    return found


def _recipe(study: Study, points: list[Point]) -> str | None:
    """How the script must have computed a series, if one wrong way gives every point of it."""
    rows = [
        (point.value, _candidates(point.step))
        for point in points
        if point.step and len(point.step.members) > 1 and not point.step.short
    ]
    rows = [row for row in rows if math.isfinite(row[0]) and row[0]]

    def explains(name: tuple[str, str]) -> bool:
        ratios = [found[name] / value for value, found in rows if name in found]
        if not ratios or len(ratios) < len(rows) / 2:
            return False
        # The loss that was backpropagated may have been divided by the accumulation since.
        expected = ratios[0] if not name[1] and len(ratios) > 1 else 1.0
        tolerance = max(1e-5, study.tolerance.floor)
        return bool(expected) and all(math.isclose(r, expected, rel_tol=tolerance) for r in ratios)

    for way, source in dict.fromkeys(name for _, found in rows for name in found):
        plain = way.startswith("a mean") or not explains(("right", source))
        if way != "right" and plain and explains((way, source)):
            return way
    return None
