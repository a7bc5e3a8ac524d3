"""What one pass over a step's micro-batches does, and which pass comes next.

One denominator needs no extra pass: every micro-batch is divided by a guess, and the sum is
corrected afterwards. Several must be known first, from `counts` or from a pass that counts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from samestep.losses.totals import Denominators, Summed, Totals


class Stage(Enum):
    DECLARE = auto()
    """Calls the user's `counts`."""
    COUNT = auto()
    """Calls the loss for its denominators alone."""
    ENCODE = auto()
    """Gathers a `Joint`'s rows."""
    TRAIN = auto()


class Attempt(NamedTuple):
    stage: Stage
    first_stage: Stage
    guess: float = 1.0
    """What every part is divided by while nothing is `known`."""
    known: Any = None
    """What an earlier stage found: the denominators, or a `Joint`'s rows."""
    loss_scale: float | None = None
    lowest_scale: float = math.inf
    is_float16: bool = False
    """Whether gradients have too little range for a guess that is far out."""
    guards_counts: bool = False
    """Whether the backward pass is guarded against a count of 0 that is on a device."""


class Outcome(NamedTuple):
    """What a pass came to. It is equal on all ranks."""

    is_void: bool = False
    """Whether the step has changed: it is cut smaller, trains more, or needs another audit."""
    found: Any = None
    totals: Totals | None = None
    raw_norm: float = 0.0
    riders: Sequence[Any] = ()

    @property
    def loss(self) -> Summed:
        assert self.totals is not None
        return self.totals.terms["loss"]


def next_attempt(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """The pass to make next, from the state in which the step began; None if it is done."""
    if outcome.is_void:
        return attempt._replace(stage=attempt.first_stage, known=None)
    if attempt.stage is not Stage.TRAIN:
        return attempt._replace(stage=Stage.TRAIN, known=outcome.found)
    loss, is_finite = outcome.loss, math.isfinite(outcome.raw_norm)
    if not is_finite and loss.has_zero_count and not attempt.guards_counts:
        return attempt._replace(guards_counts=True)
    if loss.denominators.means and not isinstance(attempt.known, Denominators):
        return attempt._replace(known=loss.denominators)  # `counts` cannot declare a product's.
    if attempt.known is None:
        count = loss.common_denominator
        if count is None:
            return attempt._replace(known=loss.denominators)
        if 0 < count < math.inf:
            is_low, is_high = count > 2 * attempt.guess, count < attempt.guess / 16
            if attempt.is_float16 and (is_high or (is_low and not is_finite)):
                return attempt._replace(guess=_power_of_two(count))
    has_overflowed = math.isfinite(loss.value) and not is_finite
    if has_overflowed and attempt.loss_scale and attempt.loss_scale > attempt.lowest_scale:
        return attempt._replace(loss_scale=attempt.loss_scale / 2)
    return None


def correction(attempt: Attempt, outcome: Outcome) -> float:
    """What turns the last pass's sum into the step's gradient."""
    count = outcome.loss.common_denominator if attempt.known is None else None
    factor = attempt.guess / count if count and count < math.inf else 1.0
    return factor / (attempt.loss_scale or 1)


@dataclass
class Expectations:
    """What earlier updates showed of a loss. They save work; a wrong one is corrected."""

    count_per_unit: float = 1.0
    several_denominators: bool = False
    has_products: bool = False
    encode_repeats: bool = False
    divides_by_zero: bool = False
    """Whether a mean over nothing has spoiled a gradient, so that passes must be guarded."""

    def guess(self, size: int) -> float:
        return _power_of_two(self.count_per_unit * size)

    def learn(self, attempt: Attempt, outcome: Outcome, size: int) -> None:
        self.divides_by_zero = attempt.guards_counts
        self.has_products = bool(outcome.loss.denominators.means)
        if attempt.first_stage is Stage.ENCODE:
            self.encode_repeats = True
        elif attempt.first_stage is not Stage.DECLARE:
            self.several_denominators = attempt.known is not None
            if 0 < (count := outcome.loss.common_denominator or 0) < math.inf:
                self.count_per_unit = count / size


def _power_of_two(count: float) -> float:
    # So the bits ignore the guess, and with it what earlier steps showed.
    return 2.0 ** round(math.log2(count))
