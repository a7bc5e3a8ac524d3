"""Moves BatchNorm's running statistics in the cut's order, wherever each micro-batch ran."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.modules.wrappers import Modules

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class Observation(NamedTuple):
    """What one call of one layer adds to running statistics that were zero."""

    ordinal: int
    layer: int
    mean_and_variance: Tensor


class RunningStatistics:
    def __init__(self, modules: Modules) -> None:
        self._layers = [m for m in modules.of_type(_BatchNorm) if m.running_mean is not None]
        self._set_aside: dict[int, dict[str, Tensor]] = {}
        self._open: list[tuple[int, Tensor]] = []
        self.observations: list[Observation] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Let the layers write to zeros, and leave their real statistics as they are."""
        with ExitStack() as hooks:
            for index, layer in enumerate(self._layers):
                before, after = partial(self._before, index), partial(self._after, index)
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(after, always_call=True))
            yield

    def _before(self, index: int, layer: Any, _: Any) -> None:
        if layer.training and layer.track_running_stats:
            real = self._set_aside[index] = {name: layer._buffers[name] for name in _NAMES}
            layer._buffers.update({name: torch.zeros_like(real[name]) for name in _NAMES})

    def _after(self, index: int, layer: Any, *_: Any) -> None:
        if index in self._set_aside:
            self._open.append((index, torch.stack([layer.running_mean, layer.running_var])))
            layer._buffers.update(self._set_aside.pop(index))

    def close_piece(self, ordinal: int) -> None:
        for index, seen in self._open:
            self.observations.append(Observation(ordinal, index, seen))
        self._open.clear()

    @torch.no_grad()
    def apply(self, observations: Sequence[Observation]) -> None:
        # The sort is stable, so a layer that one micro-batch calls twice keeps that order.
        for _, index, seen in sorted(observations, key=lambda each: each.ordinal):
            layer = self._layers[index]
            layer.num_batches_tracked += 1
            momentum = layer.momentum
            if momentum is None:  # A plain average, so from zero the layer wrote the whole value.
                calls = layer.num_batches_tracked
                momentum = 1 / (int(calls) if calls.is_cpu else calls.to(seen.dtype))
                seen = seen * momentum
            layer.running_mean.mul_(1 - momentum).add_(seen[0])
            layer.running_var.mul_(1 - momentum).add_(seen[1])
