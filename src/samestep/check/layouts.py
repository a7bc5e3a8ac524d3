"""Layouts, as people type them."""

import re
from dataclasses import dataclass

from .errors import CheckError

_LAYOUT = re.compile(r"\s*([0-9]+)\s*[xX\u00d7]\s*([0-9]+)\s*[xX\u00d7]\s*([0-9]+)\s*")


@dataclass(frozen=True)
class TrialLayout:
    processes: int
    micro_batch: int
    accumulation: int

    @property
    def batch_size(self) -> int:
        return self.processes * self.micro_batch * self.accumulation

    @property
    def pieces(self) -> int:
        """How many micro-batches a full update is cut into."""
        return self.processes * self.accumulation

    def __str__(self) -> str:
        return f"{self.processes}x{self.micro_batch}x{self.accumulation}"


def parse_layouts(text: str) -> list[TrialLayout]:
    layouts: list[TrialLayout] = []
    for part in text.split(","):
        match = _LAYOUT.fullmatch(part)
        if not match or not all(int(number) for number in match.groups()):
            raise CheckError(
                f"{part.strip()!r} is not a layout. Write processes x micro-batch x accumulation "
                "as three whole numbers above zero, as in --layouts 1x12x1,1x3x4,2x3x2."
            )
        layout = TrialLayout(*map(int, match.groups()))
        if layout in layouts:
            raise CheckError(f"The layout {layout} is listed twice. List each layout once.")
        layouts.append(layout)
    return layouts


def telling_layouts(batch_size: int) -> list[TrialLayout]:
    """The whole batch, one accumulated cut, and one on several processes where that divides."""
    if batch_size < 2:
        raise CheckError(f"A batch of {batch_size} cannot be split. Give a batch size above 1.")
    counts = [n for n in range(2, min(batch_size, 64) + 1) if batch_size % n == 0] or [batch_size]
    # Micro-batches of one row come last: BatchNorm refuses them, and they hide coupled losses.
    pieces = min(counts, key=lambda n: (n == batch_size, n < 4, abs(n - 4)))
    rows = batch_size // pieces
    layouts = [TrialLayout(1, batch_size, 1), TrialLayout(1, rows, pieces)]
    for processes in (2, 3, 5):
        if pieces % processes == 0:
            return [*layouts, TrialLayout(processes, rows, pieces // processes)]
    return layouts
