"""Numbers that a script logs or prints, and how it must have computed them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ..events import Backward, Event, Log, Printed
from .names import printed_numbers
from .study import Study
from .timeline import MicroBatch, RecordedRun, RecordedStep


@dataclass
class Point:
    log: Log
    value: float
    position: int
    step: RecordedStep | None
    """The update that was in progress, or else the one just made."""
    latest: Backward | None = None
    """The micro-batch that had just run."""
    resolution: float = 0.0


Series = dict[int, list[Point]]


def _placed(run: RecordedRun) -> Iterator[tuple[Event, int, RecordedStep | None, Backward | None]]:
    begun, latest = -1, None
    for event in run.recording.ranks[0]:
        position = run.position[event]
        if isinstance(event, Backward) and run.primary in event.gradients:
            begun, latest = position, event
        elif isinstance(event, Log | Printed):
            step = run.step(run.primary, position + (begun == position))
            yield event, position, step or run.step(run.primary, position), latest


def series(run: RecordedRun) -> dict[str, Series]:
    """Rank 0's logged values by name and position."""
    found: dict[str, Series] = defaultdict(dict)
    for event, position, step, latest in _placed(run):
        if isinstance(event, Log):
            for key, value in event.values.items():
                point = Point(event, value, position, step, latest)
                found[key].setdefault(position, []).append(point)
    return found


def printed_series(run: RecordedRun) -> dict[tuple[str, str | None], Series]:
    """Rank 0's printed decimals by label and line, and by position."""
    found: dict[tuple[str, str | None], Series] = defaultdict(dict)
    for event, position, step, latest in _placed(run):
        if isinstance(event, Printed):
            for label, value, resolution in printed_numbers(event.text):
                log = Log({label: value}, None, "print", {label: event.where})
                point = Point(log, value, position, step, latest, resolution)
                found[label, event.where].setdefault(position, []).append(point)
    return found


def close(study: Study, ours: float, theirs: float, resolution: float = 0.0) -> bool:
    if math.isnan(ours) and math.isnan(theirs):
        return True
    relative, absolute = max(1e-4, study.tolerance.limit), max(1e-7, 1.01 * resolution)
    return math.isclose(ours, theirs, rel_tol=relative, abs_tol=absolute)


def _values(member: MicroBatch) -> dict[str, tuple[float, float | None]]:
    event = member.event
    found = {term.key: (term.value, term.count) for term in event.terms if term.kind == "mean"}
    return found | ({} if event.loss is None else {"": (event.loss / event.scale, None)})


def candidates(step: RecordedStep, latest: Backward | None = None) -> dict[tuple[str, str], float]:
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
    if len(own) > 1 and (one := [member for member in own if member.event is latest]):
        ways["the loss of one micro-batch alone"] = one
    found = {}
    for source in _values(members[0]):
        if all(source in _values(member) for member in members):
            for way, chosen in ways.items():
                found[way, source] = statistics.fmean(_values(m)[source][0] for m in chosen)
            if len({_values(member)[source][1] for member in members}) > 1:
                way = "a mean of the micro-batches' means, whose counts differ"
                found[way, source] = found["right", source]
    return found


def recipe_of(study: Study, points: list[Point]) -> str | None:
    """How the script must have computed a series, if one wrong way gives every point of it."""
    rows = [
        (point.value, candidates(point.step, point.latest))
        for point in points
        if point.step and len(point.step.members) > 1 and not point.step.short
    ]
    rows = [row for row in rows if math.isfinite(row[0]) and row[0]]
    coarsest = max((p.resolution / abs(p.value) for p in points if p.value), default=0)

    def error(name: tuple[str, str]) -> float:
        ratios = [found[name] / value for value, found in rows if name in found]
        if not ratios or len(ratios) < len(rows) / 2:
            return math.inf
        # The loss that was backpropagated may have been divided by the accumulation since.
        expected = ratios[0] if not name[1] and len(ratios) > 1 else 1.0
        return max(abs(ratio / expected - 1) for ratio in ratios) if expected else math.inf

    errors = {name: error(name) for _, found in rows for name in found}
    # In 16 bits several ways may come within the floor, and only the closest count.
    closest = 3 * min(errors.values(), default=0) if len(rows) > 2 else 0
    allowed = max(1e-5, coarsest, min(study.tolerance.floor, closest))
    fitting = [name for name, found in errors.items() if found <= allowed]
    for way, source in fitting:
        if way != "right" and (way.startswith("a mean") or ("right", source) not in fitting):
            return way
    return None
