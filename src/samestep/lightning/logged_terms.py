"""Terms among the logged values, and plain numbers that are logged beside a loss of terms.

With no `count`, nothing says what such a number is a mean of. Mostly it is the loss or one of its
means, which its values in the micro-batches show.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samestep.devices.transfers import Reader
from samestep.losses.matching import keys_of
from samestep.losses.terms import Term, alone, parts_of
from samestep.losses.totals import RankTotals, Summed, TermRecorder, Totals

_WHOLE = "loss"
_TOLERANCE = 1e-5
"""A float32 mean and a float32 sum over its count differ by less."""


def value_and_weight(term: Summed, rows: float) -> tuple[float, float]:
    """An epoch weighs a step's mean by its count, and any other term by the step's samples."""
    if term.is_empty:
        return math.nan, 0
    counts = list(term.denominators.values())
    return term.value, counts[0] if len(counts) == len(term.keys) == 1 else rows


class Beside(NamedTuple):
    """The loss of the micro-batch in which a number was logged."""

    rows: int
    totals: RankTotals
    """Of the whole loss, and of each part alone."""

    @classmethod
    def of(cls, loss: Term, rows: int, reader: Reader) -> "Beside":
        """It is whole once `reader` has read."""
        parts = zip(keys_of(parts_of(loss)), parts_of(loss), strict=True)
        terms = {_WHOLE: loss} | {f"part {key!r}": alone(part) for key, part in parts}
        recorder = TermRecorder()
        recorder.reader = reader
        recorder.add(terms, None)
        return cls(rows, recorder.own)


class Losses:
    """Those of the micro-batches of a step or an evaluation, over all ranks."""

    def __init__(self, batches: Sequence[Beside]) -> None:
        self._rows = np.array([each.rows for each in batches], float)
        self._each = [Totals([each.totals]).terms for each in batches]
        self._all = Totals([each.totals for each in batches]).terms

    @property
    def count_samples(self) -> bool:
        """Whether every mean weighs the micro-batches as their samples do."""
        means = (n for n, term in self._all.items() if n != _WHOLE and term.denominators)
        return all(_factor(self._counts(name), self._rows) is not None for name in means)

    def value_of(self, values: Sequence[float], *, scales: bool) -> float | None:
        """The whole value of numbers that are the loss or a part of it, in each micro-batch.

        They may also be its perplexity or its root, and with `scales` a multiple of a mean.
        """
        logged = np.array(values, float)
        for name, term in reversed(self._all.items()):
            own = np.array([each[name].value if name in each else math.nan for each in self._each])
            if np.nan_to_num(logged[np.isnan(own)]).any():
                continue
            known = ~np.isnan(own + logged)
            with np.errstate(all="ignore"):
                for function in (np.positive, np.exp, np.sqrt):
                    if _is_close(logged[known], function(own[known])):
                        return float(function(term.value))
            may_scale = scales and len(term.denominators) == len(term.keys)
            if may_scale and (factor := _factor(logged[known], own[known])) is not None:
                return factor * term.value
        return None

    def _counts(self, name: str) -> Any:
        terms = (each.get(name) for each in self._each)
        return np.array([sum(term.denominators.values()) if term else 0.0 for term in terms])


def _is_close(values: Any, others: Any) -> bool:
    return len(values) > 0 and np.abs(values - others).max() <= _TOLERANCE * np.abs(values).max()


def _factor(values: Any, base: Any) -> float | None:
    """What `base` must be multiplied by to give `values`, if one number does that."""
    if not base.any():
        return None
    factor = float(values @ base / (base @ base))
    return factor if _is_close(values, factor * base) else None
