"""Plan a second run in which every update holds the reference's samples."""

from collections import Counter
from pathlib import Path

from ..events import Delivery
from .study import Study
from .timeline import RecordedRun, RecordedStep

Feed = dict[tuple[int, str, int, int], list[str]]


def _pairs(reference: RecordedRun, run: RecordedRun) -> list[tuple[RecordedStep, RecordedStep]]:
    pairs = zip(reference.steps, run.steps, strict=False)
    return [(ours, theirs) for ours, theirs in pairs if reference.size(ours) == run.size(theirs)]


def needs_feeding(reference: RecordedRun, run: RecordedRun) -> bool:
    """Whether some update holds as many samples as the reference's, but not the same."""
    return any(reference.samples(a) != run.samples(b) for a, b in _pairs(reference, run))


def _by_stream(step: RecordedStep) -> list[list[Delivery]]:
    streams: dict[int, list[str]] = {}
    groups: dict[int, list[Delivery]] = {}
    for delivery in sorted(step.deliveries, key=lambda d: d.serial):
        names = streams.setdefault(delivery.rank, [])
        if delivery.stream not in names:
            names.append(delivery.stream)
    for delivery in step.deliveries:
        groups.setdefault(streams[delivery.rank].index(delivery.stream), []).append(delivery)
    return [groups[number] for number in sorted(groups)]


def plan_feed(reference: RecordedRun, run: RecordedRun, store: Path) -> Feed:
    """Which of the reference's stored samples each of the run's batches is to hold."""
    feed: Feed = {}
    for wanted, step in _pairs(reference, run):
        if reference.samples(wanted) == run.samples(step):
            continue
        for source, target in zip(_by_stream(wanted), _by_stream(step), strict=False):
            keys = [key for delivery in source for key in delivery.fed]
            stored = all((store / f"{key}.sample").exists() for key in Counter(keys))
            if not stored or len(keys) != sum(len(delivery.fed) for delivery in target):
                continue
            for delivery in target:
                place = (delivery.rank, delivery.stream, delivery.sweep, delivery.number)
                feed.setdefault(place, keys[: len(delivery.fed)])
                keys = keys[len(delivery.fed) :]
    return feed


def same_updates(study: Study) -> bool:
    """Whether, left to itself, the layout put the reference's samples into every update."""
    if study.against is None:
        return True
    ours, theirs = study.own, study.against.own
    pairs = zip(ours.steps, theirs.steps, strict=False)
    ends_early = ours.finished and len(ours.steps) < len(theirs.steps)
    ends_late = theirs.finished and len(ours.steps) > len(theirs.steps)
    return not (ends_early or ends_late) and all(
        ours.samples(a) == theirs.samples(b) for a, b in pairs
    )
