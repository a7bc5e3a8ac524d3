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


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    generators = getattr(getattr(torch, device.type, None), "default_generators", ())
    return generators[device.index or 0] if generators else None


def seed_host(key: int) -> None:
    # All three are Mersenne Twisters, so one seed for all would make their draws agree.
    random.seed(key)
    np.random.seed(key >> 32)


def next_on_host() -> tuple[float, float]:
    """One number from each of `random` and NumPy, which shows where each stands."""
    return random.random(), np.random.random()


def host_state() -> tuple[int, ...]:
    """Equal while neither has moved. It moves neither, and is slow."""
    _, words, position, *_ = np.random.get_state()
    return hash(random.getstate()[1]), hash(np.asarray(words).tobytes()), int(position)


def host_has_drawn(key: int) -> bool:
    """Whether either has, since `seed_host(key)`. It leaves them somewhere else."""
    found = next_on_host()
    seed_host(key)
    return found != next_on_host()


def device_has_drawn() -> bool:
    """Whether a GPU's generator has, since it was seeded."""
    return any(generator.get_offset() for generator in _cuda_generators())


def seed_all(key: int) -> None:
    seed_host(key)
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
    return *next_on_host(), _DRAW.random_().item()


@cache
def _canary_draws() -> tuple[float, float, float]:
    seed_all(_CANARY_KEY)
    return next_draws()
