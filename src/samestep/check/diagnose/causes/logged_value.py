"""A logged loss or metric is not the mean over what it stands for."""

import math

from ...compare.evaluations import same_evaluation
from ...compare.names import is_held_out, is_housekeeping, is_metric, listed
from ...compare.reported import Point, candidates, close, recipe_of, series
from ..case import Case
from ..comparable import value_is_comparable


def find(case: Case) -> None:
    study = case.study
    theirs = series(study.against.run) if study.against else {}
    ours = series(study.run)
    metrics = {key for key in ours if is_metric(key) or _is_the_loss(theirs.get(key, {}))}
    unjudged = []
    for key, points in ours.items():
        if key not in metrics:
            continue
        if any(len({p.log.x for p in each}) > 1 for each in points.values() if len(each) > 2):
            # One point per micro-batch, each under its own number: the axis is at fault.
            unjudged.append(key)
            continue
        evaluated = all(same_evaluation(study, position) is not None for position in points)
        if case.has("eval-padding") and evaluated and not _is_the_loss(theirs.get(key, {})):
            continue
        if not _judge(case, key, points, theirs.get(key, {})):
            unjudged.append(key)
    if unjudged and (study.against or not case.others):
        case.skip(
            f"The logged values of {listed(unjudged)} on {study.layout}: the reference logged none "
            "for the same weights, samples and outputs."
        )
    unknown = [key for key in ours if key not in metrics and not is_housekeeping(key)]
    if unknown and (study.against or not case.others):
        names = listed(unknown)
        case.skip(f"Logged values whose names do not say that they are a loss or metric: {names}.")


def _is_the_loss(points: dict[int, list[Point]]) -> bool:
    """Whether the reference logged its own loss under this name, whatever the name is."""
    rows = [(p.value, p.step) for each in points.values() for p in each]
    return len({value for value, _ in rows}) > 1 and all(
        step is not None
        and bool(step.members)
        and any(math.isclose(value, loss, rel_tol=1e-5) for loss in candidates(step).values())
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
        if value_is_comparable(case, key, point, 0 in ours)
    ]
    if is_held_out(key):  # A second evaluation at one position may be of another dataset.
        pairs = [(a, b) for a, b in pairs if len(ours[a.position]) == len(theirs[b.position])]
    recipe = recipe_of(study, [points[-1] for points in ours.values()])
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
        _report(case, key, point, evidence)
    elif recipe and (not pairs or (study.against and study.against.run.split)):
        point = next(iter(ours.values()))[-1]
        if not (point.log.sink == "Trainer" and _misweighted(case)):
            evidence = f"{key!r} is logged as {point.value:.6g}, which is {recipe}."
            _report(case, key, point, evidence)
    return bool(pairs or recipe)


def _misweighted(case: Case) -> bool:
    return case.has("loss-scale", "mean-of-means", "tail-window")


def _report(case: Case, key: str, point: Point, evidence: str) -> None:
    where = point.log.where[key]
    span = "evaluation" if is_held_out(key) else "update or epoch that it stands for"
    reduce = "accelerator.reduce" if case.framework in ("accelerate", "trainer") else "all_reduce"
    ranks = case.several_ranks or any(other.layout.processes > 1 for other in case.others)
    fix = (
        f"Keep its sum and its count over the whole {span}, {f'{reduce} both, ' * ranks}and log "
        "the quotient."
    )
    if case.framework == "lightning":
        fix += (
            " self.log does so over an epoch with on_step=False, "
            f"on_epoch=True{', sync_dist=True' * ranks} and batch_size set to the count."
        )
    elif case.framework == "trainer" and key.endswith("eval_loss"):
        where = case.configured_at or where
        fix = (
            "Trainer's eval_loss is a mean of batch means. Compute the figure from per-sample "
            "values in compute_metrics, and return it as 'loss'."
        )
    ours = "step.log records the mean over the whole step"
    ours = "run.evaluate gives the mean over all samples" if is_held_out(key) else ours
    if not case.has("logged-value"):
        case.report("logged-value", point.position, where, evidence, fix, ours)
        case.plot(key)
        return
    first = case.findings[-1]
    start = "," if " Also wrong: " in first.evidence else ". Also wrong:"
    line = f" at {where}" if where not in (first.where, case.study.own.steps[0].first.where) else ""
    first.evidence = f"{first.evidence[:-1]}{start} {key!r}{line}."
