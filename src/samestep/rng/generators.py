"""Seeds, saves and watches the global generators of torch, NumPy and `random` together."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from samestep.devices.accelerator import in_use, module_of

_CANARY_KEY = 0x5A3E_57E9_0BAD_5EED


def seed_torch(key: int) -> None:
    # torch.manual_seed also visits every absent backend, which takes 200 times as long.
    torch.default_generator.manual_seed(key)
    if module := in_use():
        getattr(module, "manual_seed_all", module.manual_seed)(key)


def _device_states() -> list[torch.Tensor]:
    """They are kept on the host, so this makes no wait."""
    module = in_use()
    return [module.get_rng_state(index) for index in range(module.device_count())] if module else []


def _set_device_states(states: list[torch.Tensor]) -> None:
    for index, state in enumerate(states):
        in_use().set_rng_state(state, index)


def _are_equal(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def initial_seed(device: torch.device) -> int:
    """That of the device's own generator, if its module tells."""
    generators = getattr(module_of(device), "default_generators", ())
    own = generators[device.index or 0] if generators else torch.default_generator
    return own.initial_seed()


@contextmanager
def seeded(device: torch.device, key: int) -> Iterator[None]:
    """Let one device draw from `key` for a while."""
    place = () if device.type == "cpu" else (device,)
    owner: Any = module_of(device) if place else torch
    state = owner.get_rng_state(*place)
    if generators := getattr(owner, "default_generators", ()):
        generators[device.index].manual_seed(key)
    else:
        (owner if place else torch.default_generator).manual_seed(key)
    try:
        yield
    finally:
        owner.set_rng_state(state, *place)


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


def device_has_drawn(key: int) -> bool:
    """Whether an accelerator's generator has, since `seed_all(key)`. It reseeds them."""
    if torch.default_generator.initial_seed() != key or not (found := _device_states()):
        return False
    seed_torch(key)
    return not _are_equal(found, _device_states())


def seed_all(key: int) -> None:
    seed_host(key)
    seed_torch(key)


class RandomState:
    """The generators as they are now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = torch.default_generator.get_state()
        self._devices = _device_states()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch)
        _set_device_states(self._devices)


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
        self._untouched = _canary_marks()
        seed_all(_CANARY_KEY)
        self._devices = _device_states()

    def saw_draws(self) -> bool:
        """Whether anything was drawn since construction. Ask once."""
        return _marks() != self._untouched or not _are_equal(self._devices, _device_states())


def _marks() -> tuple[float, float, bytes]:
    # A draw from torch would pass through the keyed kernels, and take several times as long.
    state = torch.default_generator.get_state()
    return *next_on_host(), ctypes.string_at(state.data_ptr(), state.nbytes)


@cache
def _canary_marks() -> tuple[float, float, bytes]:
    seed_all(_CANARY_KEY)
    return _marks()
