"""Statistics over rows whose reach follows the layout."""

import math
import statistics
from collections import defaultdict

from ..events import Statistic
from .study import Study


def _by_line(study: Study) -> dict[str | None, list[Statistic]]:
    found = defaultdict(list)
    for event in study.run.events(Statistic, 0):
        found[event.where].append(event)
    return found


def narrowed_statistics(study: Study) -> list[Statistic]:
    """One from each line that sees only a micro-batch's share of the rows, or a rank's."""
    layout, reference = study.layout, study.against
    if reference is None:
        return [e[0] for e in _by_line(study).values() if e[0].rows == layout.micro_batch]
    shares = (
        layout.micro_batch / reference.layout.micro_batch,
        reference.layout.processes / layout.processes,
    )
    found, theirs = [], _by_line(reference)
    for line, events in _by_line(study).items():
        ours, wanted = (
            statistics.median([e.rows for e in each] or [math.inf])
            for each in (events, theirs[line])
        )
        if any(share != 1 and math.isclose(ours / wanted, share, rel_tol=0.25) for share in shares):
            found.append(events[0])
    return found
