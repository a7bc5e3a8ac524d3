"""What was logged under one name, and how its parts give the whole value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from samestep.errors import InputError, raised_on_all_ranks
from samestep.lightning import log_warnings
from samestep.lightning.logged_terms import Beside, Losses
from samestep.losses.totals import exact_sum


class How(NamedTuple):
    """The arguments of `self.log` that are passed on."""

    prog_bar: bool
    logger: bool | None
    on_step: bool
    on_epoch: bool
    reduce_fx: str
    add_dataloader_idx: bool


NOT_SENT = How(False, False, False, False, "mean", True)


@dataclass
class Entry:
    """What was logged under one name."""

    how: How
    metric: str | None = None
    key: Any = None
    """The value's place in what the metric returns, if that is a dict."""
    is_object: bool = False
    """Whether the metric itself was logged, rather than what it returned."""
    doubt: str | None = None
    """Why the mean may not be what the user meant."""
    is_running: bool = False
    """Whether it is what a metric's `compute` gave."""
    values: list[Any] = field(default_factory=list)
    weights: list[Any] = field(default_factory=list)
    rows: set[int] = field(default_factory=set)
    """The sizes of the micro-batches that were weighted by a `batch_size`."""
    states: list[Any] = field(default_factory=list)
    """One for each rank that fed its copy of the metric; filled in when it is sent."""
    is_term: bool = False
    beside: list[Beside] = field(default_factory=list)
    """For each value, its micro-batch's loss, if that is a term."""
    is_unweighted: bool = False
    """Whether neither a `batch_size` nor a `count` says what it is a mean over."""

    def take(self, name: str, other: "Entry") -> None:
        """Add another rank's."""
        if other.is_term != self.is_term:
            raise raised_on_all_ranks(InputError(log_warnings.about_mixture(name)))
        self.values += other.values
        self.weights += other.weights
        self.rows |= other.rows
        self.states += other.states
        self.beside += other.beside
        self.is_unweighted |= other.is_unweighted
        self.doubt = self.doubt or other.doubt


def reduced(how: str, values: list[float], weights: list[float]) -> tuple[float, float]:
    """The value of all the parts together, and its weight."""
    weight = exact_sum(weights)
    if how == "mean":
        if values and values[0] and all(value == values[0] for value in values):
            return values[0], weight  # Such as a rate or "step", which rounding would spoil.
        total = exact_sum(value * own for value, own in zip(values, weights, strict=True) if own)
        return total / weight if weight else math.nan, weight
    if any(map(math.isnan, values)):
        return math.nan, weight
    return exact_sum(values) if how == "sum" else (max if how == "max" else min)(values), weight


def from_the_loss(name: str, entry: Entry) -> tuple[float, float] | None:
    """The value and weight of a number that was logged beside a loss of terms, if it is of that."""
    is_mean = entry.how.reduce_fx == "mean" and not entry.metric
    if not is_mean or len(set(entry.values)) < 2:
        return None
    losses = Losses(entry.beside) if len(entry.beside) == len(entry.values) else None
    if losses and (value := losses.value_of(entry.values, scales=entry.is_unweighted)) is not None:
        return value, exact_sum(entry.weights)
    if entry.is_unweighted and not (losses and losses.count_samples):
        raise raised_on_all_ranks(InputError(log_warnings.about_no_weight(name)))
    return None


def from_its_mean(entry: Entry, others: Iterable[Entry]) -> tuple[float, float] | None:
    """The value and weight of a perplexity or a root, if its mean is logged or returned."""
    if len(set(entry.values)) < 2 or entry.metric or entry.how.reduce_fx != "mean":
        return None
    values = torch.tensor(entry.values, dtype=torch.float64)
    for other in others:
        if other is entry or other.metric or len(other.values) != len(values):
            continue
        means = torch.tensor(other.values, dtype=torch.float64)
        for function in (torch.exp, torch.sqrt):
            if function(means).allclose(values, rtol=1e-5, atol=0, equal_nan=True):
                mean, weight = reduced("mean", other.values, other.weights)
                return function(means.new_tensor(mean)).item(), weight
    return None
