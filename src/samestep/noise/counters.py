"""A counter-based generator in tensor operations, for any device. Its values are stored data.

An element's 64 bits are SplitMix64's mix of its counter plus the draw's key, as in `rng.keys`.
"""

import math
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.devices.transfers import upload
from samestep.rng.keys import Keys, key, keys


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_FIRST, _SECOND = _signed(0xBF58476D1CE4E5B9), _signed(0x94D049BB133111EB)
_MASK_MULTIPLIER = 0x7FEB352D
# Not numbers, which a back end written in Python cannot pass on to a bitwise operator.
with torch.inference_mode(False):
    _LOW_BITS = torch.tensor([(1 << n) - 1 for n in range(64)], device="cpu").unbind()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """torch shifts signed integers only."""
    return (bits >> places).bitwise_and_(_LOW_BITS[64 - places])


def mix(bits: Tensor) -> Tensor:
    """In place."""
    bits.bitwise_xor_(_shifted(bits, 30)).mul_(_FIRST)
    bits.bitwise_xor_(_shifted(bits, 27)).mul_(_SECOND)
    return bits.bitwise_xor_(_shifted(bits, 31))


class Grid:
    """The counters of a shape's elements. Many draws of a pass share one."""

    def __init__(self, vectors: list[Keys], step_key: int, device: torch.device) -> None:
        """A vector for each axis; or arrays of the shape's rank, where packed rows differ."""
        *leading, self._last = vectors
        self._step_key, self._device = step_key, device
        spread = (
            self._sent(v).view(v.shape if v.ndim > 1 else (-1, *[1] * n))
            for n, v in enumerate(reversed(leading), 1)
        )
        self.lines = reduce(torch.add, spread, torch.zeros(1, dtype=torch.int64, device=device))
        """The part that all axes but the last add."""

    @cached_property
    def last(self) -> Tensor:
        return self._sent(self._last)

    @cached_property
    def columns(self) -> Tensor:
        """32 random bits for each place on the last axis."""
        return self._sent(keys(self._step_key, self._last)).int()

    def _sent(self, vector: Keys) -> Tensor:
        return upload(torch.from_numpy(vector.view(np.int64)), self._device)


class Draw(NamedTuple):
    """The random numbers of one call. Each `stream` is independent of the others."""

    shape: tuple[int, ...]
    grid: Grid
    key: int
    is_off: bool = False
    """Whether it keeps every element, for a pass that looks at other draws."""

    def bits(self, stream: int = 0) -> Tensor:
        lines = self.grid.lines + _signed(key(stream, after=self.key))
        return mix(lines + self.grid.last).view(self.shape)

    def whole_numbers(self, digits: int, stream: int = 0) -> Tensor:
        return _shifted(self.bits(stream), 64 - digits)

    def uniform(self, dtype: torch.dtype, stream: int = 0) -> Tensor:
        """In [0, 1), with all the digits of the type."""
        digits = 1 - int(math.log2(torch.finfo(dtype).eps))
        whole = self.whole_numbers(digits, stream)
        return whole.to(working_type(dtype)).mul_(2.0**-digits).to(dtype)

    def inside(self, dtype: torch.dtype, stream: int = 0) -> Tensor:
        """In (0, 1), and at least float32, for a quantile function."""
        dtype = working_type(dtype)
        digits = -int(math.log2(torch.finfo(dtype).eps))
        return self.whole_numbers(digits, stream).to(dtype).add_(0.5).mul_(2.0**-digits)

    def normal(self, dtype: torch.dtype, stream: int = 0) -> Tensor:
        return self.inside(dtype, stream).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def ones(self, probability: float) -> Tensor:
        """A mask of int32, at a third of the cost of `bits`.

        Each line has its own multiply-add hash of the columns' bits, which is then mixed once.
        """
        if self.is_off or probability == 1:
            return torch.ones(self.shape, dtype=torch.int32, device=self.grid.lines.device)
        halves = mix(self.grid.lines[..., None] + _signed(self.key)).view(torch.int32)
        hashed = ((halves[..., 0] | _LOW_BITS[1]) * self.grid.columns).add_(halves[..., 1])
        hashed.bitwise_xor_(hashed >> 16).mul_(_MASK_MULTIPLIER)
        return hashed.lt_(int(probability * 2**32) - 2**31).view(self.shape)


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
