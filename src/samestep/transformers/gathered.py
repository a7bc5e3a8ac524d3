"""Makes of the values that micro-batches gathered what one whole batch would have gathered.

Rows are joined. A value of fixed shape may be a sum, a mean or an extreme, and nothing in it says
which, so a few samples are computed whole and in two parts to find out.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.arguments import Integers
from samestep.errors import InputError
from samestep.losses.totals import in_order

ROWS, SUM = "rows", "sum"
# In the order of preference, where trials cannot tell them apart.
_RULES = (SUM, "mean by count", "mean by sample", "max", "min")
# How near a rule must come. A sum and a mean are a factor of two apart.
_FIT, _FIT_IN_LOW_PRECISION = 1e-3, 0.05
# A value that is near 0 may be nothing but the rounding of larger ones.
_LEAST_SIZE = 0.01
_MARGIN, _PADDING = 4, 1.1
# One misfit may be rounding that has changed which score is the highest.
_FIRST_TRIALS, _MOST_MISFITS, _MOST_TRIALS = 3, 2, 32


class Record(NamedTuple):
    """What one micro-batch gathered."""

    positions: Integers
    lines: list[str]
    values: list[Any]
    """One for each line: a tensor, or a list of other things."""
    count: Any
    padding: float | None
    """What `pad_across_processes` was to pad with."""


class Rules:
    """How each gathered value of one sequence of calls combines."""

    def __init__(self, may_be_sums: list[bool], *, is_precise: bool) -> None:
        """For each value, whether one trial is enough, and it is a sum if it fits no rule."""
        self._may_be_sums, size = may_be_sums, len(may_be_sums)
        self._open = [list(_RULES) for _ in range(size)]
        self._misfits = [0] * size
        self._trials = self._uses = 0
        self._fit = _FIT if is_precise else _FIT_IN_LOW_PRECISION

    def combined(
        self,
        records: list[Record],
        measure: Callable[[Integers], Record],
        processes: int,
        lengths: Integers | None,
    ) -> list[Any]:
        """Each value as `processes` would have gathered it from even shares of one batch."""
        self._uses += 1
        for n, rules in enumerate(self._open):
            if len({getattr(each.values[n], "shape", id(each)) for each in records}) > 1:
                rules[:] = [ROWS]
        # A rule may fit a few samples by chance, so the trials go on, ever more seldom.
        due = _FIRST_TRIALS if self._uses == 1 else int(self._uses & (self._uses - 1) == 0)
        least = self._trials + due
        for n in range(len(self._open)):
            by_size = sorted(records, key=lambda record, n=n: -_size(record.values[n]))  # type: ignore[misc]
            for turn in range(_MOST_TRIALS):
                is_due = self._trials < (1 if self._may_be_sums[n] else least)
                if self._open[n] != [ROWS] and (is_due or self._is_in_doubt(n, records)):
                    parts = self._two_parts(by_size, turn)
                    self._try(self._fitting(parts, records, lengths), measure)
        for n, misfits in enumerate(self._misfits):
            is_unknown = misfits >= _MOST_MISFITS or self._doubt(n, records) > self._fit
            if is_unknown and not self._may_be_sums[n]:
                raise InputError(
                    f"The value gathered at {records[0].lines[n]} is seen to be no sum, mean or "
                    "extreme of the batch, so what is logged of it would depend on the layout. "
                    "Gather one value for each sample, or a sum and its count."
                )
        return [_spread(rules[0], records, n, processes) for n, rules in enumerate(self._open)]

    def _is_in_doubt(self, n: int, records: list[Record]) -> bool:
        if self._trials >= _MOST_TRIALS or self._misfits[n] >= _MOST_MISFITS:
            return False
        has_misfit = self._misfits[n] and self._trials < 2 * _FIRST_TRIALS
        return bool(has_misfit) or self._doubt(n, records) > self._fit / 100

    def _doubt(self, n: int, records: list[Record]) -> float:
        """How far apart the rules that are still open come out."""
        if len(self._open[n]) == 1:
            return 0.0
        first, *others = (_combined(rule, records, n) for rule in self._open[n])
        return max(_gap(first, each) for each in others)

    def _two_parts(self, records: list[Record], turn: int) -> list[Integers]:
        """Of two micro-batches, and together about as large as one."""
        first, second = records[0], records[(1, -1, 1, 2)[turn % 4] % len(records)]
        rows = max(3, len(first.positions))
        sizes = (1 + self._trials % (rows - 1), rows - 1 - self._trials % (rows - 1))
        chosen = (np.roll(first.positions, self._trials), np.roll(second.positions, -self._trials))
        return [np.resize(each, size) for each, size in zip(chosen, sizes, strict=True)]

    def _fitting(
        self, parts: list[Integers], records: list[Record], lengths: Integers | None
    ) -> list[Integers]:
        """Shorter samples stand in for those with which a trial would outgrow any micro-batch."""
        if lengths is None:
            return parts
        tokens = max(lengths[record.positions].sum() for record in records)
        longest = max(_PADDING * tokens / sum(map(len, parts)), np.sort(lengths)[:3][-1])
        shorter = cycle(np.roll(np.flatnonzero(lengths <= longest), self._trials))
        return [np.array([n if lengths[n] <= longest else next(shorter) for n in p]) for p in parts]

    def _try(self, cut: list[Integers], measure: Callable[[Integers], Record]) -> None:
        self._trials += 1
        whole, *parts = map(measure, (np.concatenate(cut), *cut))
        if any(len(each.values) != len(self._open) for each in (whole, *parts)):
            raise uneven_calls()
        for n, rules in enumerate(self._open):
            value = whole.values[n]
            if not isinstance(value, Tensor) or any(
                p.values[n].shape != value.shape for p in parts
            ):
                rules[:] = [ROWS]
            if rules == [ROWS]:
                continue
            gaps = [_gap(value, _combined(rule, parts, n)) for rule in rules]
            if min(gaps) > self._fit:
                self._misfits[n] += 1
                continue
            limit = _MARGIN * min(gaps) + self._fit / 100
            rules[:] = [rule for rule, gap in zip(rules, gaps, strict=True) if gap <= limit]


def uneven_calls() -> InputError:
    return InputError(
        "The loss gathers other things in some micro-batches than in others, so they cannot be "
        "matched up. Make the same calls for every batch, whatever it holds."
    )


def _size(value: Any) -> float:
    """A value of 0 would fit every rule."""
    return float(value.double().abs().nan_to_num().sum()) if isinstance(value, Tensor) else 0.0


def _gap(first: Tensor, second: Tensor) -> float:
    first, second = first.double().nan_to_num(), second.double().nan_to_num()
    return float(
        (first - second).norm() / max(float(first.norm()), float(second.norm()), _LEAST_SIZE)
    )


def _combined(rule: str, records: Sequence[Record], n: int) -> Tensor:
    values = torch.stack([record.values[n] for record in records]).double()
    if rule in (SUM, "max", "min"):
        found: Tensor = getattr(values, rule if rule == SUM else f"a{rule}")(0)
        return found
    by_count = rule == "mean by count"
    sizes = [r.count if by_count and r.count is not None else len(r.positions) for r in records]
    weights = torch.tensor(list(map(float, sizes)), dtype=torch.float64, device="cpu")
    # A mean over nothing is NaN.
    total: Tensor = torch.tensordot(weights[weights > 0], values[weights > 0], 1)
    return total / weights.sum()


def _spread(rule: str, records: Sequence[Record], n: int, processes: int) -> Any:
    if rule == ROWS:
        return _joined(records, n)
    first = records[0].values[n]
    kind = torch.long if first.dtype == torch.bool else first.dtype
    value = _combined(rule, records, n).to(kind)
    if processes == 1:
        return value
    others = torch.zeros_like(value) if rule == SUM else value
    return torch.cat(torch.atleast_1d([value] + [others] * (processes - 1)))


def _joined(records: Sequence[Record], n: int) -> Any:
    blocks = [record.values[n] for record in records]
    if isinstance(blocks[0], Tensor) and len({block.shape[1:] for block in blocks}) > 1:
        if records[0].padding is None:
            raise InputError(
                f"The tensors gathered at {records[0].lines[n]} differ in width from batch to "
                "batch. Call `accelerator.pad_across_processes` first, as several processes must."
            )
        nested = torch.nested.nested_tensor(blocks).to_padded_tensor(records[0].padding)
        blocks = [padded[: len(block)] for padded, block in zip(nested, blocks, strict=True)]
    pieces = list(zip((record.positions for record in records), blocks, strict=True))
    if not isinstance(blocks[0], Tensor):
        return [item for block in blocks for item in block]
    return in_order(pieces) if all(len(p) == len(b) for p, b in pieces) else torch.cat(blocks)
