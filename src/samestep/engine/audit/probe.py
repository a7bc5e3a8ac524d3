"""Computes and compares gradients for the audit, without touching `.grad`."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samestep.data.batches import to_device
from samestep.engine.means import trained_term
from samestep.engine.passes import Job
from samestep.losses.terms import Part
from samestep.losses.totals import named_terms
from samestep.rng.generators import DrawDetector

# Relative differences that rounding can cause, by the coarsest type in the graph. They leave room
# for a ReLU whose input rounds to the other side of zero.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 3e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
# Whole copies of the gradient would set the run's peak memory. A prime lines up with no layer.
_SKETCH_WIDTH = 4093


class DrewNoise(Exception):
    """The loss is random, so two computations of it cannot be compared."""


class Vector(NamedTuple):
    sketch: NDArray[np.float64]
    scale: float
    """The summed norms of what was added up, which is what rounding is relative to."""


class Probe:
    def __init__(
        self,
        job: Job,
        loss: Callable[[Any], Any],
        autocast: Callable[[], AbstractContextManager[Any]],
        restore_buffers: Callable[[], None],
    ) -> None:
        self._job = job
        self._loss = loss
        self._autocast = autocast
        self._restore_buffers = restore_buffers
        self.tolerance = _TOLERANCES[torch.float64]
        self.saw_declared_count = False

    def gradient(self, batches: Sequence[Any]) -> Vector:
        """The gradient of a step made of these micro-batches."""
        counts: dict[int, float] = {}
        for batch in batches if len(batches) > 1 else ():
            _add_counts(counts, self._parts(batch))
        own = []
        for batch in batches:
            parts = self._parts(batch)
            if len(batches) == 1:
                _add_counts(counts, parts)
            live = [(part.total, counts.get(place, 1)) for place, part in _live(parts)]
            own.append(self._differentiate([total / count for total, count in live if count]))
        return Vector(np.sum([each.sketch for each in own], 0), sum(each.scale for each in own))

    def pieces(self, batches: Sequence[Any]) -> list[Vector]:
        """The gradient of each part of each micro-batch, unweighted."""
        return [
            self._differentiate([part.total], keep_graph=True)
            for batch in batches
            for _, part in _live(self._parts(batch))
        ]

    def _parts(self, batch: Any) -> tuple[Part, ...]:
        self._restore_buffers()
        batch = to_device(batch, self._job.modules.device)
        detector = DrawDetector()
        with self._autocast(), torch.autograd.graph.saved_tensors_hooks(self._note, _same):
            parts = trained_term(named_terms(self._loss(batch)))._parts
        if detector.saw_draws():
            raise DrewNoise
        self.saw_declared_count |= any(part.declared or part.divisor is None for part in parts)
        return parts

    def _note(self, saved: Tensor) -> Tensor:
        dtype = saved.dtype
        if dtype == torch.float32 and saved.is_cuda:
            dtype = torch.float16  # TF32 has its precision, and convolutions use it by default.
        self.tolerance = max(self.tolerance, _TOLERANCES.get(dtype, 0))
        return saved.detach()

    def _differentiate(self, roots: list[Tensor], keep_graph: bool = False) -> Vector:
        parameters = self._job.parameters
        found: Sequence[Tensor | None] = [None] * len(parameters)
        if roots:
            found = torch.autograd.grad(
                roots, parameters, retain_graph=keep_graph, allow_unused=True
            )
        sketch = np.concatenate(
            [
                _folded(parameter, None if gradient is None else self._note(gradient))
                for parameter, gradient in zip(parameters, found, strict=True)
            ]
        )
        return Vector(sketch, float(np.linalg.norm(sketch)))


def _folded(parameter: Tensor, gradient: Tensor | None) -> NDArray[np.float64]:
    """A small linear image of a gradient: its entries, added up around a ring."""
    width = min(_SKETCH_WIDTH, parameter.numel() * (1 + parameter.is_complex()))
    if gradient is None or not width:
        return np.zeros(width)
    gradient = gradient.to_dense()
    flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).flatten()
    whole_turns = len(flat) // width * width
    folded = flat[:whole_turns].view(-1, width).sum(0).double()
    folded[: len(flat) - whole_turns] += flat[whole_turns:]
    return folded.cpu().numpy()


def distance(first: Vector, second: Vector) -> float:
    """How far two gradients are apart, relative to their size; infinite if one is NaN."""
    gap = float(np.linalg.norm(first.sketch - second.sketch))
    return gap / max(first.scale, second.scale) if math.isfinite(gap) else math.inf


def is_combination(target: Vector, basis: list[Vector], tolerance: float) -> bool:
    """Whether other weights for the `basis` gradients would give `target`."""
    columns = np.array([each.sketch for each in basis]).T
    if not basis or not np.isfinite(columns).all():
        return False
    closest = columns @ np.linalg.lstsq(columns, target.sketch, rcond=None)[0]
    return distance(target, Vector(closest, 0)) <= tolerance


def _add_counts(counts: dict[int, float], parts: Sequence[Part]) -> None:
    for place, part in enumerate(parts):
        if part.divisor is not None:
            counts[place] = counts.get(place, 0) + float(part.divisor)


def _live(parts: Sequence[Part]) -> list[tuple[int, Part]]:
    return [
        (n, part)
        for n, part in enumerate(parts)
        if part.total.requires_grad and not part.divides_by_zero
    ]


def _same(saved: Tensor) -> Tensor:
    return saved
