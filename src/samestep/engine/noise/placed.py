"""Reads a draw's axes from how its shape follows the rows that `pack` makes."""

from collections.abc import Sequence

from samestep.noise.placement import Placement
from samestep.noise.rules import Rule, Shape, Tie

_BY_ROW = Rule(
    Tie.NONE,
    problem="it has no value for each token of the rows that `pack` made, as in stochastic depth, "
    "so samples that share a row would share it",
)
_UNCLEAR = Rule(
    Tie.NONE, problem="`collate` does not give `pack` all of a micro-batch's samples, in one call"
)


def placed_rule(
    shapes: Sequence[list[Shape]],
    placements: Sequence[Placement | None],
    sizes: Shape,
    kinds: set[str],
) -> Rule:
    """From two samples in one row, in a row that is one slot wider, and perhaps in two rows.

    `shapes` has a site's draws in each of those passes. `sizes` is -1 where other samples differ.
    """
    if placements[0] is None:
        return _UNCLEAR
    plain, wider, *apart = (each[0] for each in shapes)
    every = range(-len(plain), 0)
    axes = tuple(n for n in every if wider[n] != plain[n])
    trimmed = placements[0].width - plain[axes[0]] if axes else -1
    across = [n for n in every if n not in axes and apart and apart[0][n] != plain[n]]
    if trimmed not in (0, 1) or "randperm" in kinds:
        return _BY_ROW
    is_fused = kinds == {"attention"} and axes == (-2, -1) and len(plain) == 4 and not trimmed
    rule = Rule(
        Tie.PLACED,
        axes,
        factor=plain[across[0]] if across else 1,
        sizes=tuple(-1 if n in (*axes, *across) else sizes[n] for n in every),
        is_fused=is_fused and (across == [-4] or plain[0] == 1),
        row_axis=across[0] if across else None,
        trimmed=trimmed,
    )
    fits = (
        rule.divides(shape, 2, placement)
        for own, placement in zip(shapes, placements, strict=True)
        for shape in own
    )
    return rule if len(across) < 2 and all(fits) else _BY_ROW
