"""One run as it was recorded, and what can be told from it before any comparison."""

import re
from dataclasses import dataclass, field

from .events import Collective, End, Event
from .layouts import TrialLayout


@dataclass
class Recording:
    layout: TrialLayout
    ranks: list[list[Event]]
    ending: str
    """`finished`, `stopped` at the step limit, `failed` or `hung`."""
    status: int | None
    output: str
    facts: dict[str, str] = field(default_factory=dict)
    """Those of all its processes, ranks or not."""
    refused: list[str] = field(default_factory=list)
    """The addresses that it tried to reach."""
    crash: str | None = None
    """The script's error, where that came too late to matter."""

    @property
    def crashed_in_loop(self) -> bool:
        return self.crash is not None and self.ending == "stopped"

    def count(self, kind: type[Event]) -> list[int]:
        return [sum(isinstance(event, kind) for event in events) for events in self.ranks]

    @property
    def ends(self) -> list[End]:
        return [event for events in self.ranks for event in events if isinstance(event, End)]

    @property
    def own_errors(self) -> list[End]:
        """Errors that are not merely a rank's news of another rank's end."""
        news = r"gloo|NCCL|Connection (closed|reset)|Timed out waiting|Dist(Backend|Network)Error"
        errors = [end for end in self.ends if end.how == "error"]
        first = re.search(
            r"Root Cause(?:.*\n)+?\s*rank\s*: (\d+).*\n\s*exitcode\s*: [1-9]", self.output
        )
        if first and all(end.rank != int(first[1]) for end in errors):
            errors.append(End("error", rank=int(first[1])))  # SystemExit passes every hook.
        return [e for e in errors if not re.search(news, e.detail.rpartition("\n  File")[2])]

    @property
    def left_out_reduction(self) -> int | None:
        """A rank that DDP stopped for an unused parameter which other ranks did use."""
        ranks = {e.rank for e in self.ends if "Expected to have finished reduction" in e.detail}
        return min(ranks) if 0 < len(ranks) < len(self.ranks) else None

    @property
    def sizes_clashed(self) -> bool:
        """gloo's own word that ranks made different calls, which may be ones inside DDP."""
        return self.ending == "failed" and "op.preamble.length <= op.nbytes" in self.output


def first_mismatch(ranks: list[list[Event]]) -> int | None:
    """The index of the first collective that the ranks do not share.

    A rank that is only behind may be slow, or may have been killed, unless it was seen to end.
    """
    sequences = [[(e.name, e.size) for e in rank if isinstance(e, Collective)] for rank in ranks]
    shortest = min(map(len, sequences), default=0)
    for index in range(shortest):
        if len({sequence[index] for sequence in sequences}) > 1:
            return index
    for events, sequence in zip(ranks, sequences, strict=True):
        behind = len(sequence) == shortest < max(map(len, sequences))
        if behind and isinstance(events[-1], End) and events[-1].how != "stopped":
            return shortest
    return None
