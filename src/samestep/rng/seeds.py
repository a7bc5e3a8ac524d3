"""The key of each kind of noise. Checkpoints resume into these, so their values never change."""

from functools import lru_cache

from samestep.arguments import Integers
from samestep.rng.keys import Keys, Purpose, key, keys

_start = lru_cache(maxsize=16)(key)  # Every step needs the same few.


def samples(seed: int, epoch: int, places: Integers) -> Keys:
    """What the dataset draws for the samples at these places of an epoch."""
    return keys(key(seed, Purpose.SAMPLE, epoch), places)


def collate(seed: int, step: int, position: int) -> int:
    """`position` is that of the micro-batch's first sample in the step."""
    return key(step, position, after=_start(seed, Purpose.COLLATE))


def model(seed: int, step: int, position: int, update: int) -> int:
    return key(step, position, update, after=_start(seed, Purpose.MODEL))


def noise(seed: int, purpose: int, step: int, update: int) -> int:
    """With a sample's position, it keys that sample's noise. A framework's update is the first."""
    return key(step, max(update, 1), after=_start(seed, Purpose.NOISE, purpose))


def combine(seed: int, *counters: int) -> int:
    return key(seed, Purpose.COMBINE, *counters)


def body(seed: int, step: int, updates: int) -> int:
    """What optimizers, hooks and the loop draw after a step's first `updates` gradients."""
    return key(step, updates, after=_start(seed, Purpose.BODY))


def evaluation_samples(seed: int, indices: Integers) -> Keys:
    return keys(key(seed, Purpose.EVALUATION, Purpose.SAMPLE), indices)


def evaluation_collate(seed: int, index: int) -> int:
    return key(seed, Purpose.EVALUATION, Purpose.COLLATE, index)


def evaluation_model(seed: int, index: int) -> int:
    return key(seed, Purpose.EVALUATION, Purpose.MODEL, index)


def evaluation_combine(seed: int, index: int) -> int:
    return key(seed, Purpose.EVALUATION, Purpose.COMBINE, index)


# The first number of `random` and of NumPy is under 0.002 for one, and over 0.998 for the other.
# So the audit sees both sides of a coin that they toss.
_EXTREME_ON_HOST = {1: 0x2E6_0000033E, 2: 0x13F_000000BD}


def audit(trial: int) -> int:
    """Nothing that the audit draws is kept, so the run's seed does not enter."""
    return _EXTREME_ON_HOST.get(trial) or key(trial, Purpose.MODEL)
