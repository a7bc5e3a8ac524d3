"""Adds up the terms of micro-batches, first on each rank and then over all of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.arguments import Integers
from samestep.data.batches import leaves_in, map_leaves
from samestep.devices.transfers import Reader
from samestep.errors import InputError
from samestep.losses.matching import Key, Shape, is_mean, matched, shape_of
from samestep.losses.terms import BARE_TENSOR_FIX, Collect, Kept, Term, parts_of, rows_of


class Result(dict[str, Any]):
    """The values of a step or an evaluation, equal on all ranks."""

    def __init__(self, values: Any, counts: dict[str, Any] | None = None) -> None:
        super().__init__(values)
        self.counts = counts or {}
        """Each mean's denominator; a tuple of them for a term with several."""


def named_terms(returned: Any) -> dict[str, Term | Collect]:
    """What a loss function returned, by name."""
    if isinstance(returned, Term | Collect):
        return {"loss": returned}
    if not isinstance(returned, Mapping):
        raise _not_a_term("The loss function returned", returned)
    for name, term in returned.items():
        if not isinstance(name, str):
            raise InputError(f"The loss function returned the key {name!r}. Use strings as keys.")
        if not isinstance(term, Term | Collect):
            raise _not_a_term(f'"{name}" in the loss function\'s result is', term)
    return dict(returned)


def trained_term(terms: Mapping[str, Term | Collect]) -> Term:
    term = terms.get("loss")
    if not isinstance(term, Term):
        raise InputError(
            f"The loss function returned {list(terms)}, with nothing to train. "
            'Return a `Mean` or `Sum`, alone or in a dict under the key "loss".'
        )
    for name in ("grad_norm", "lr"):
        if name in terms:
            raise InputError(f'"{name}" is a name that the update reports. Rename that term.')
    return term


def _not_a_term(subject: str, value: Any) -> InputError:
    kind = "a bare tensor" if isinstance(value, Tensor) else f"{value!r:.60}"
    return InputError(
        f"{subject} {kind}, which does not say what it is a mean of, so its weight would depend "
        f"on the layout. {BARE_TENSOR_FIX}"
    )


class RankTotals(NamedTuple):
    """One rank's records. Every micro-batch stays apart, so that the sum can ignore the order."""

    numbers: dict[tuple[str, Shape], list[list[Any]]]
    """For each micro-batch: total and count of the first part, then of the next, and so on.

    A product's total is a list of its two sums.
    """
    rows: dict[str, list[tuple[Integers | None, Tensor | list[Any]]]]
    kept: dict[str, list[tuple[Integers | None, Any]]]


class TermRecorder:
    """Records one rank's terms without waiting for the device."""

    def __init__(self) -> None:
        self.own = RankTotals({}, {}, {})
        """Whole once `reader` has read."""
        self.reader = Reader()

    def add(self, terms: Mapping[str, Term | Collect], positions: Integers | None) -> None:
        for name, term in terms.items():
            if isinstance(term, Collect):
                is_kept = isinstance(term, Kept)
                if not is_kept and positions is not None and len(rows_of(term)) != len(positions):
                    raise InputError(
                        f'`Collect` for "{name}" got {len(rows_of(term))} rows from '
                        f"{len(positions)} samples. Pass one row per sample; use a list when their "
                        "sizes differ."
                    )
                rows = map_leaves(rows_of(term), _copied)
                store = self.own.kept if is_kept else self.own.rows
                pieces = store.setdefault(name, [])
                self.reader.add(_dense_in(rows), partial(_keep_rows, pieces, positions, rows))
                continue
            numbers, waiting = list[Any](), []
            for part in parts_of(term):
                for check in part.checks:
                    self.reader.add(*check)
                for number in part[:2]:
                    if not isinstance(number, Tensor):
                        numbers.append(number or 0)
                    elif number.is_cpu:
                        numbers.append(number.tolist())
                    else:
                        numbers.append(None)
                        waiting.append(number.detach().clone())
            if waiting:
                self.reader.add(waiting, partial(_fill, numbers))
            self.own.numbers.setdefault((name, shape_of(term)), []).append(numbers)

    def read(self) -> RankTotals:
        self.reader.read()
        return self.own


def _keep_rows(pieces: list[Any], positions: Integers | None, rows: Any, *dense: Tensor) -> None:
    arrived = iter(dense)
    rows = map_leaves(rows, lambda leaf: next(arrived) if _is_dense(leaf) else leaf)
    pieces.append((positions, rows))


def _fill(numbers: list[Any], *arrived: Tensor) -> None:
    values = iter(arrived)
    numbers[:] = [next(values).tolist() if number is None else number for number in numbers]


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _dense_in(rows: Any) -> list[Tensor]:
    return list(filter(_is_dense, leaves_in(rows)))


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if _is_dense(leaf) else on_host(leaf)


def on_host(leaf: Any) -> Any:
    # A copy, because pickling a view would send all that it is a view of.
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


class Denominators(dict[Key, float]):
    """Each mean's, by its key."""

    def __init__(self, means: Mapping[Key, list[list[float]]]) -> None:
        self.means = means
        """The two means of each product."""


class Summed:
    """A term over the whole step."""

    def __init__(
        self,
        totals: list[float],
        counts: list[float | None],
        offset: float = 0.0,
        keys: Sequence[Key] = (0,),
        *,
        has_zero_count: bool = False,
        is_regular: bool = True,
        means: Mapping[Key, list[list[float]]] | None = None,
    ) -> None:
        """A `Sum` has None for a count."""
        self.keys = keys
        self.has_zero_count = has_zero_count
        """Whether some micro-batch held a mean over nothing."""
        self.is_regular = is_regular
        """Whether every micro-batch added its means in one order, with at most the last missing."""
        self.denominators = Denominators(means or {})
        self.is_empty, added, distinct = True, 0.0, set()
        for key, total, count in zip(keys, totals, counts, strict=True):
            if count is not None:
                self.denominators[key] = count
            if count != 0:
                self.is_empty, added = False, added + total / (count or 1)
            distinct.add(1.0 if count is None else count)
        self.value = math.nan if self.is_empty else offset + added
        """A mean over nothing adds 0, but is NaN when it stands alone."""
        self.common_denominator: float | None = math.nan
        """What all parts are divided by, if that is one number and all that the gradient needs."""
        if means:
            self.common_denominator = None
        elif all(map(math.isfinite, distinct)):
            self.common_denominator = distinct.pop() if len(distinct) == 1 else None


class Totals:
    """All ranks' records, added up."""

    def __init__(self, ranks: Sequence[RankTotals]) -> None:
        records: dict[str, dict[Shape, list[list[float]]]] = {}
        self._rows: dict[str, list[tuple[Integers | None, Tensor | list[Any]]]] = {}
        self.kept: dict[str, list[tuple[Integers | None, Any]]] = {}
        """Each micro-batch's positions, and what it kept."""
        for own in ranks:
            for name, pieces in own.kept.items():
                self.kept.setdefault(name, []).extend((at, value) for at, [value] in pieces)
            for (name, shape), numbers in own.numbers.items():
                records.setdefault(name, {}).setdefault(shape, []).extend(numbers)
            for name, rows in own.rows.items():
                self._rows.setdefault(name, []).extend(rows)
        self.terms = {name: _summed(name, by_shape) for name, by_shape in records.items()}

    def result(self, **extra: float) -> Result:
        values: dict[str, Any] = {name: term.value for name, term in self.terms.items()}
        values |= {name: in_order(rows) for name, rows in self._rows.items()}
        counts = {}
        for name, term in self.terms.items():
            found = [
                int(count) if count.is_integer() else count for count in term.denominators.values()
            ]
            if found:
                counts[name] = found[0] if len(found) == 1 else tuple(found)
        return Result(values | self.kept | extra, counts)


def exact_sum(numbers: Iterable[float]) -> float:
    """The correctly rounded sum, which no order of the numbers changes."""
    try:
        return math.fsum(numbers)
    except (OverflowError, ValueError):
        return math.nan


def _summed(name: str, by_shape: dict[Shape, list[list[float]]]) -> Summed:
    if len(by_shape) == 1 and (alone := _lone_mean(*next(iter(by_shape.items())))):
        return alone
    keys = matched(name, by_shape)
    columns: dict[Key, tuple[list[Any], list[float]]] = {key: ([], []) for key in keys}
    for shape, records in by_shape.items():
        for place, key in enumerate(shape.keys):
            columns[key][0].extend([numbers[2 * place] for numbers in records])
            columns[key][1].extend([numbers[2 * place + 1] for numbers in records])
    counts = [exact_sum(columns[key][1]) if is_mean(key) else None for key in keys]
    if any(count is not None and count < 0 for count in counts):
        raise InputError(f'"{name}" has a negative count. Use weights and counts of 0 or more.')
    products = {}
    for (key, (totals, _)), count in zip(columns.items(), counts, strict=True):
        if list in map(type, totals):
            products[key] = first, second = _means_of(name, totals, count or 1)
            totals[:] = [a * b * (count or 0) for a, b in zip(first, second, strict=True)]
    means = list(filter(is_mean, keys))
    orders = (list(filter(is_mean, shape.keys)) for shape in by_shape)
    return Summed(
        [exact_sum(totals) for totals, _ in columns.values()],
        counts,
        next(iter(by_shape)).offset,
        keys,
        has_zero_count=any(0 in columns[key][1] for key in means),
        is_regular=len(by_shape) == 1 or all(order == means[: len(order)] for order in orders),
        means={key: list(pair) for key, pair in products.items()},
    )


def _lone_mean(shape: Shape, records: list[list[float]]) -> Summed | None:
    """The commonest term needs no matching. None for any other, and for one that is refused."""
    if len(shape.keys) != 1 or not is_mean(shape.keys[0]):
        return None
    totals, counts = zip(*records, strict=True)
    if list in map(type, totals) or (count := exact_sum(counts)) < 0:
        return None
    has_zero = 0 in counts
    return Summed([exact_sum(totals)], [count], shape.offset, shape.keys, has_zero_count=has_zero)


def _means_of(name: str, sums: list[Any], count: float) -> tuple[list[float], list[float]]:
    if len(set(map(np.shape, sums))) > 1:
        raise InputError(
            f'"{name}" has a `Product` that is another kind of term, or has other columns, in '
            "another micro-batch. Keep its last dimension the same size in all."
        )
    first, second = ([exact_sum(c) / count for c in each] for each in np.stack(sums, -1).tolist())
    return first, second


def in_order(pieces: Sequence[tuple[Integers | None, Tensor | list[Any]]]) -> Tensor | list[Any]:
    """The rows of all micro-batches, by position where that is known; a list when ragged."""
    blocks = [block for _, block in pieces]
    rows: Tensor | list[Any]
    if all(isinstance(block, Tensor) for block in blocks):
        tensors = [torch.as_tensor(block) for block in blocks]
        same = len({tensor.shape[1:] for tensor in tensors}) == 1
        rows = torch.cat(tensors) if same else [row for tensor in tensors for row in tensor]
    else:
        rows = _stacked_if_even([row for block in blocks for row in block])
    known = [positions for positions, _ in pieces if positions is not None]
    if not known:
        return rows
    order = np.argsort(np.concatenate(known))
    return rows[torch.from_numpy(order)] if isinstance(rows, Tensor) else [rows[i] for i in order]


def _stacked_if_even(rows: list[Any]) -> Tensor | list[Any]:
    if all(isinstance(row, int | float | np.number) for row in rows):
        return torch.from_numpy(np.array(rows))
    if all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows):
        return torch.stack(rows)
    return rows
