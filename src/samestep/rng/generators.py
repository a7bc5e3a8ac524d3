"""Seeds, saves and watches the global generators of torch, NumPy and `random` together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

_CANARY_KEY = 0x5A3E_57E9_0BAD_5EED
with torch.inference_mode(False):
    _DRAW = torch.zeros((), dtype=torch.int64, device="cpu")


def _cuda_generators() -> tuple[torch.Generator, ...]:
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def seed_all(key: int) -> None:
    # All three are Mersenne Twisters, so one seed for all would make their draws agree.
    random.seed(key)
    np.random.seed(key >> 32)
    # torch.manual_seed also visits every absent backend, which takes 200 times as long.
    torch.default_generator.manual_seed(key)
    for generator in _cuda_generators():
        generator.manual_seed(key)


class RandomState:
    """The generators as they are now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        generators = (torch.default_generator, *_cuda_generators())
        self._torch = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._torch:
            generator.set_state(state)


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the generators as they were found."""
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


class DrawDetector:
    """Tells whether code drew random numbers. It reseeds the generators, and is cheap."""

    def __init__(self) -> None:
        self._untouched = _canary_draws()
        seed_all(_CANARY_KEY)
        self._offsets = [generator.get_offset() for generator in _cuda_generators()]

    def saw_draws(self) -> bool:
        """Whether anything was drawn since construction. Ask once."""
        offsets = [generator.get_offset() for generator in _cuda_generators()]
        return next_draws() != self._untouched or offsets != self._offsets


def next_draws() -> tuple[float, float, float]:
    """One number from each of `random`, NumPy and torch, which shows where each stands."""
    return random.random(), np.random.random(), _DRAW.random_().item()


@cache
def _canary_draws() -> tuple[float, float, float]:
    seed_all(_CANARY_KEY)
    return next_draws()
