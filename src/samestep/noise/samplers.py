"""Distributions with no quantile function in torch, from a fixed number of draws an element."""

import torch
from torch import Tensor

from samestep.noise.counters import Draw

# Each accepts over 95%, so one element in 10^10 is left with the mode.
_GAMMA_ROUNDS = 8
_GAMMA_STREAMS = 2 * _GAMMA_ROUNDS + 1
_POISSON_BELOW, _POISSON_HALVINGS = 24, 5


def _wide(tensor: Tensor) -> Tensor:
    try:
        return tensor.double()
    except TypeError:  # Apple's MPS has no float64.
        return tensor.float()


def log_gamma(draw: Draw, shape: Tensor, nth: int = 0) -> Tensor:
    """The logarithm of Gamma(shape, 1), by Marsaglia and Tsang (2000)."""
    shape, first = _wide(shape), nth * _GAMMA_STREAMS
    is_small = shape < 1
    mode = shape + is_small - 1 / 3
    found = torch.zeros_like(shape)
    for stream in range(first + 1, first + _GAMMA_STREAMS, 2):
        normal = draw.normal(shape.dtype, stream)
        log_cube = 3 * torch.log1p(normal / (9 * mode).sqrt())  # NaN, and so refused, below -1.
        bound = normal**2 / 2 + mode * (log_cube - log_cube.expm1())
        found = torch.where(draw.inside(shape.dtype, stream + 1).log() < bound, log_cube, found)
    boost = torch.where(is_small, draw.inside(shape.dtype, first).log() / shape, 0)
    return mode.log() + found + boost


def poisson(draw: Draw, rate: Tensor) -> Tensor:
    """Bisects the distribution function, near the Cornish-Fisher estimate of the quantile."""
    rate = _wide(rate)
    quantile, normal = draw.inside(rate.dtype), draw.normal(rate.dtype)
    estimate = rate + rate.sqrt() * normal + (normal**2 - 1) / 6
    too_low = (estimate.floor() - _POISSON_BELOW).clamp(min=-1)
    for halving in reversed(range(_POISSON_HALVINGS)):
        middle = too_low + 2**halving
        too_low = torch.where(torch.special.gammaincc(middle + 1, rate) < quantile, middle, too_low)
    return too_low + 1


def binomial(draw: Draw, count: Tensor, probability: Tensor) -> Tensor:
    """Halves the trials at their median, which is a Beta (Devroye, 1986, X.4)."""
    count, chance = _wide(count).expand(draw.shape), _wide(probability)
    found = torch.zeros_like(count)
    for halving in range(int(count.max()).bit_length()):
        middle = ((count + 1) / 2).floor()
        below, above = middle.clamp(min=1), count + 1 - middle
        odds = log_gamma(draw, below, 2 * halving) - log_gamma(draw, above, 2 * halving + 1)
        median = odds.sigmoid()
        is_hit = (median < chance) & (count > 0)
        found = found + is_hit * middle
        count = torch.where(is_hit, count - middle, middle - 1).clamp(min=0)
        chance = torch.where(is_hit, (chance - median) / (1 - median), chance / median)
    return found
