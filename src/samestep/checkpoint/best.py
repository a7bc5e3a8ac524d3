"""Which checkpoints of a name are the best by a value. Their manifests are the only record."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_RANKED = re.compile(r"(.+)-\d{8,}")


class Score(NamedTuple):
    """What `step.save(name, by=, keep=, mode=)` was given."""

    value: float
    keep: int
    mode: str
    """`"min"` or `"max"`."""


class Ranked(NamedTuple):
    """A checkpoint that was saved with a score."""

    name: str
    step: int
    score: Score

    @classmethod
    def of(cls, folder: str, manifest: Mapping[str, Any]) -> "Ranked | None":
        """None also for a copy under another name, which is the user's own."""
        if (record := manifest.get("best")) is None:
            return None
        score = Score(float(record["value"]), record["keep"], record["mode"])
        found = cls(record["name"], manifest["step"], score)
        return found if found.folder == folder else None

    @property
    def folder(self) -> str:
        return f"{self.name}-{self.step:08d}"

    def facts(self) -> dict[str, Any]:
        """For the manifest."""
        value = self.score.value if math.isfinite(self.score.value) else repr(self.score.value)
        return {"best": {"name": self.name, **self.score._asdict(), "value": value}}

    def place_among(self, rivals: Iterable["Ranked"]) -> float:
        """From 0 for the best."""
        if math.isnan(self.score.value):
            return math.inf
        return sum(_order(rival) < _order(self) for rival in rivals if rival.step != self.step)


def name_in(folder: str) -> str | None:
    """The name that a folder would be ranked under."""
    return match[1] if (match := _RANKED.fullmatch(folder)) else None


def best_first(ranked: Iterable[Ranked]) -> list[Ranked]:
    return sorted(ranked, key=_order)


def _order(ranked: Ranked) -> tuple[float, int]:
    return ranked.score.value * (-1 if ranked.score.mode == "max" else 1), ranked.step
