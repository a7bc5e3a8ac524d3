"""Small linear images of gradients, since whole copies would set the run's peak memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samestep.distributed.tensors import local

_WIDTH = 509  # A prime lines up with no layer.

Sketch = NDArray[np.float64]


class Vector(NamedTuple):
    sketch: Sketch
    scale: float
    """The summed norms of what was added up, which is what rounding is relative to."""


def sketch_of(parameters: Sequence[Tensor]) -> Sketch:
    """Each gradient's entries, added up around a ring."""
    rings = []
    for parameter in parameters:
        width = min(_WIDTH, parameter.numel() * (1 + parameter.is_complex()))
        if parameter.grad is None or not width:
            rings.append(np.zeros(width))
            continue
        gradient = parameter.grad.detach()
        own = local(gradient.to_dense() if gradient.is_sparse else gradient).resolve_conj()
        flat = (torch.view_as_real(own) if own.is_complex() else own).flatten()
        turns = len(flat) // width
        wide = torch.promote_types(flat.dtype, torch.float32)
        ring = flat[: turns * width].view(turns, width).sum(0, dtype=wide)
        ring[: len(flat) % width] += flat[turns * width :]
        rings.append(ring.cpu().double().numpy())
    return np.concatenate(rings or [np.zeros(0)])


def mean_of(sketches: Sequence[Sketch], count: float) -> Vector:
    with np.errstate(all="ignore"):
        scale = sum(float(np.linalg.norm(each)) for each in sketches)
        return Vector(np.sum(sketches, 0) / (count or 1), scale / (count or 1))


def distance(first: Vector, second: Vector) -> float:
    """How far two gradients are apart, relative to their size; infinite if one is NaN."""
    if not math.isfinite(first.scale + second.scale):
        return math.inf
    gap = float(np.linalg.norm(first.sketch - second.sketch))
    return gap / (max(first.scale, second.scale) or 1)


def distance_to_span(target: Vector, basis: Sequence[Sketch]) -> float:
    """How near to `target` other weights for the `basis` gradients could come."""
    columns = np.array(basis).T
    if not np.isfinite(columns).all():
        return math.inf
    closest = columns @ np.linalg.lstsq(columns, target.sketch, rcond=None)[0]
    return distance(target, Vector(closest, 0))
