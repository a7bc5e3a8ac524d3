"""What a pass's draws showed, for all ranks to act on together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from samestep.noise.rules import Rule, Shape, Site, Tie

UNLIKE_COMPILED = Rule(
    Tie.NONE, problem="the compiled code does not make the same draws in every pass"
)
_BRANCH = Rule(Tie.NONE, problem="it follows a draw that only some micro-batches make")


class Surprise(NamedTuple):
    """A draw that had no rule, or did not fit its rule."""

    shape: Shape
    positions: list[int]
    line: str


@dataclass
class Report:
    surprises: dict[Site, Surprise] = field(default_factory=dict)
    entries: dict[int, Surprise] = field(default_factory=dict)
    """Entries to compiled code that drew otherwise than expected."""
    untied: dict[str, Rule] = field(default_factory=dict)
    """By line."""
    ordinals: dict[int, tuple[int, str]] = field(default_factory=dict)
    """Of each stack, with its line."""


def merged(reports: Iterable[Report]) -> Report:
    whole = Report()
    for report in reports:
        whole.surprises = report.surprises | whole.surprises
        whole.entries = report.entries | whole.entries
        whole.untied |= report.untied
        for stack, (ordinal, line) in report.ordinals.items():
            if whole.ordinals.setdefault(stack, (ordinal, line))[0] != ordinal:
                whole.untied[line] = _BRANCH
    return whole
