"""The machine's side of a step: its limits, and what a micro-batch costs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from samestep.data.groups import group_sizes
from samestep.data.packing import Packing

# What one more forward and backward call costs, in tokens. A GPU idles on small pieces.
CPU_CALL_COST = 48
GPU_CALL_COST = 1024

_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Layout:
    processes: int = 1
    micro_batch: int | None = None
    micro_tokens: int | None = None
    call_cost: int = CPU_CALL_COST
    least_rows: int = 1
    """2 for models with BatchNorm. The limits above come first."""
    bitwise: bool = False
    """Whether the pieces must not depend on `processes`."""
    norm_group: int | None = None
    """The plan's. Pieces and ranks then hold whole groups, in the step's order."""
    groups_apart: bool = False
    """Whether a piece holds only one group."""
    packing: Packing | None = None
    """None where samples are padded."""

    def most_rows(self, longest: int) -> int:
        by_tokens = self.micro_tokens // longest if self.micro_tokens else _UNLIMITED
        return max(1, min(by_tokens, self.micro_batch or _UNLIMITED))

    def tokens(self, lengths: Sequence[int]) -> int:
        """What `micro_tokens` counts of a piece."""
        return sum(lengths) if self.packing else len(lengths) * max(lengths)

    def cost(self, lengths: Sequence[int]) -> int:
        """Of a piece: its tokens, with their attention if they are packed, and the call."""
        own = self.packing.cost(lengths) if self.packing else self.tokens(lengths)
        return self.call_cost + own

    def row_costs(self, widths: list[int]) -> list[int]:
        if self.packing is None:
            return widths
        return [self.packing.row_cost(width, is_shared=False) for width in widths]

    def limited(self, name: str, limit: int) -> "Layout":
        """With another `micro_batch` or `micro_tokens`."""
        if name == "micro_batch":
            return replace(self, micro_batch=limit)
        packing = self.packing and replace(self.packing, limit=limit)
        return replace(self, micro_tokens=limit, packing=packing)

    def halved(self, rows: int, lengths: Sequence[int] | None) -> tuple[str, int]:
        """The limit to try after a piece of these samples ran out of memory."""
        half = (rows + 1) // 2
        if self.norm_group:
            half = (len(group_sizes(rows, self.norm_group)) + 1) // 2 * self.norm_group
        if lengths is None:
            return "micro_batch", half
        return "micro_tokens", (sum(lengths) + 1) // 2 if self.packing else half * max(lengths)
