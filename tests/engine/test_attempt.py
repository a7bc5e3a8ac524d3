"""Which pass follows which."""

import math
from types import SimpleNamespace

import pytest

from samestep.engine.attempt import Attempt, Outcome, Stage, correction, next_attempt
from samestep.losses.totals import Summed

FIRST = Attempt(Stage.TRAIN, Stage.TRAIN, guess=8)
HALF = FIRST._replace(loss_scale=1024, lowest_scale=512, is_float16=True)
KNOWN = {0: 8, 1: 3}


def outcome(counts, norm=1.0, total=1.0, **more):
    loss = Summed([total] * len(counts), counts, keys=range(len(counts)), **more)
    return Outcome(totals=SimpleNamespace(terms={"loss": loss}), raw_norm=norm)


# The attempt, what came of it, and what the next one changes; None if there is no next.
TABLE = {
    "a right guess": (FIRST, outcome([8]), None),
    "a wrong guess": (FIRST, outcome([9000]), None),
    "equal denominators": (FIRST, outcome([5, 5]), None),
    "no targets": (FIRST, outcome([0]), None),
    "a NaN": (FIRST, outcome([8], math.nan, math.nan), None),
    "several denominators": (FIRST, outcome([8, 3]), {"known": KNOWN}),
    "a mean and a sum": (FIRST, outcome([8, None]), {"known": {0: 8}}),
    "known denominators": (FIRST._replace(known=KNOWN), outcome([8, 3]), None),
    "a count": (
        Attempt(Stage.COUNT, Stage.COUNT),
        Outcome(found=KNOWN),
        {"stage": Stage.TRAIN, "known": KNOWN},
    ),
    "a smaller cut": (
        Attempt(Stage.TRAIN, Stage.ENCODE, known="rows"),
        Outcome(is_void=True),
        {"stage": Stage.ENCODE, "known": None},
    ),
    "0 / 0": (FIRST, outcome([8], math.nan, has_zero_count=True), {"guards_counts": True}),
    "0 / 0 was not the cause": (
        FIRST._replace(guards_counts=True),
        outcome([8], math.nan, has_zero_count=True),
        None,
    ),
    "an overflow": (HALF, outcome([8], math.inf), {"loss_scale": 512}),
    "an overflow at the lowest scale": (
        HALF._replace(loss_scale=512),
        outcome([8], math.inf),
        None,
    ),
    "an infinite loss": (HALF, outcome([8], math.inf, math.inf), None),
    "an overflow from a low guess": (HALF, outcome([1000], math.inf), {"guess": 1024}),
    "a low guess that did no harm": (HALF, outcome([1000]), None),
    "a guess that may have underflowed": (HALF._replace(guess=512), outcome([4]), {"guess": 4}),
}


@pytest.mark.parametrize("case", TABLE)
def test_the_next_attempt(case):
    attempt, came, changes = TABLE[case]
    assert next_attempt(attempt, came) == (changes and attempt._replace(**changes))


@pytest.mark.parametrize(
    ("attempt", "counts", "factor"),
    [
        (FIRST, [32], 1 / 4),
        (FIRST, [0], 1),
        (FIRST._replace(known=KNOWN), [8, 3], 1),
        (HALF, [4], 2 / 1024),
    ],
)
def test_the_correction(attempt, counts, factor):
    assert correction(attempt, outcome(counts)) == factor
