"""BatchNorm's groups: runs of consecutive samples of a step."""

from itertools import pairwise


def group_sizes(rows: int, norm_group: int) -> list[int]:
    """Those of a step, or of a piece of it. A single sample that is left over joins the last."""
    starts = list(range(0, rows, norm_group))
    if rows % norm_group == 1 and len(starts) > 1:
        starts.pop()
    return [stop - start for start, stop in pairwise([*starts, rows])]
