"""Random keys computed from counters, so that nothing random has state to save.

The mixer is SplitMix64's (Steele, Lea and Flood, 2014). Checkpoints resume into the sample order
that these functions give, so their values must never change.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


class Purpose(IntEnum):
    """Keeps the keys of different uses apart."""

    SHUFFLE = 1
    DROP = 2
    DRAW = 3
    SAMPLE = 4
    COLLATE = 5
    MODEL = 6
    BODY = 7
    EVALUATION = 8
    COMBINE = 9
    NOISE = 10
    ARRANGE = 11
    MIX = 12
    STREAM = 13


def _mix(value: Any) -> Any:
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def key(*parts: int, after: int = 0) -> int:
    """One 64-bit key from several integers, which may go on `after` the key of earlier ones."""
    state = after
    for part in parts:
        state = _mix((state + (part + 1) * _GOLDEN) & _MASK)
    return state


def keys(base: int | Keys, counters: NDArray[Any]) -> Keys:
    """A 64-bit key for each counter; different counters never share one."""
    mixed: Keys = _mix(counters.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(base))
    return mixed
