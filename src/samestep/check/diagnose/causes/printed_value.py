"""A loss that is only printed is not the mean over the update that it stands for."""

from ...compare.names import is_held_out, is_metric, listed
from ...compare.reported import Point, close, printed_series, recipe_of, series
from ..case import Case
from ..comparable import value_is_comparable


def find(case: Case) -> None:
    study, reference = case.study, case.study.against
    if reference is None and case.others and not study.run.split:
        return
    theirs = printed_series(reference.run) if reference else {}
    logged = [p for each in series(study.run).values() for points in each.values() for p in points]
    unjudged = []
    for (label, line), ours in printed_series(study.run).items():
        points = [point for each in ours.values() for point in each]
        if not is_metric(label) or _also_logged(points, logged):
            continue
        pairs = _pairs(case, label, ours, theirs.get((label, line), {}))
        wrong = [(a, b) for a, b in pairs if not close(study, a.value, b.value, a.resolution)]
        cleared = pairs and not wrong and not _reference_is_cut(case)
        recipe = None if cleared or is_held_out(label) else recipe_of(study, points)
        if wrong and reference and not (is_held_out(label) and case.has("eval-padding")):
            point, twin = wrong[0]
            evidence = (
                f"After update {point.position}, with the same weights and samples, {label!r} is "
                f"printed as {point.value:g}, where {reference.layout} prints {twin.value:g}."
            )
            _report(case, point, line, evidence + (f" It is {recipe}." if recipe else ""))
        elif recipe:
            _report(
                case,
                points[0],
                line,
                f"{label!r} is printed as {points[0].value:g}, which is {recipe}.",
            )
        elif not pairs:
            unjudged.append(label)
    unjudged = [label for label in unjudged if label not in (f.value for f in case.findings)]
    if unjudged and (reference or not case.others):
        case.skip(
            f"The printed values of {listed(list(dict.fromkeys(unjudged)))} on {study.layout}: the "
            "reference printed none for the same weights, samples and outputs."
        )


def _reference_is_cut(case: Case) -> bool:
    return case.study.against is not None and case.study.against.run.split


def _also_logged(points: list[Point], logged: list[Point]) -> bool:
    def repeats(point: Point) -> bool:
        near = (p for p in logged if abs(p.position - point.position) <= 1)
        return any(abs(p.value - point.value) <= point.resolution for p in near)

    return all(map(repeats, points[:20]))


def _pairs(
    case: Case, label: str, ours: dict[int, list[Point]], theirs: dict[int, list[Point]]
) -> list[tuple[Point, Point]]:
    """Prints at the same updates. At other intervals, a running mean covers other samples."""
    horizon = min(max(ours), max(theirs, default=0))
    counts = [{p: len(side[p]) for p in side if 0 < p < horizon} for side in (ours, theirs)]
    if counts[0] != counts[1] and not is_held_out(label):
        return []
    shared = [p for p in ours if len(ours[p]) == len(theirs.get(p, ()))]
    pairs = [(ours[p][-1], theirs[p][-1]) for p in shared]
    return [(a, b) for a, b in pairs if value_is_comparable(case, label, a, 0 in ours)]


def _report(case: Case, point: Point, where: str | None, evidence: str) -> None:
    fix = "Add up the losses and their counts over the micro-batches"
    fix += f"{' and the ranks' * case.several_ranks}, and print the quotient."
    case.report("printed-value", point.position, where, evidence, fix)
    case.plot(*point.log.values)
