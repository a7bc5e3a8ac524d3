"""Normalises each group of a micro-batch by itself.

Every layer and `F.batch_norm` end in `torch.batch_norm`, so that is replaced, and none of the
user's code runs once a group.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from samestep.engine.norm.layers import replaced, tracking_layers
from samestep.modules.wrappers import Modules

Call = tuple[int | None, tuple[int, ...]]
"""The layer's place among those with running statistics, and the shape of one row of its input."""


class Split:
    """For one micro-batch, whose groups have these `sizes`."""

    def __init__(self, modules: Modules, sizes: list[int]) -> None:
        self.calls: set[Call] = set()
        self.fits = True
        """False once a call could not be split. The pass is then worth nothing."""
        self._sizes = sizes
        self._layers = tracking_layers(modules)
        self._places = {id(layer.running_mean): n for n, layer in enumerate(self._layers)}
        self._seen: dict[int, list[Tensor]] = {}
        self._original = torch.batch_norm

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Wraps the backward pass too, in which activation checkpointing calls the layers again."""
        with replaced(torch, "batch_norm", self._batch_norm):
            yield
        for place, seen in self._seen.items():
            _move_statistics(self._layers[place], seen)

    def look(self, call: Call, groups: tuple[Tensor, ...]) -> None:
        self.calls.add(call)

    def _batch_norm(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Tensor:
        original = self._original
        # A compiler must not take these sizes into its graph. The call is then missed in `calls`.
        if torch.compiler.is_compiling() or not (
            training and self._can_split(input, running_mean, momentum)
        ):
            statistics = running_mean, running_var
            return original(
                input, weight, bias, *statistics, training, momentum, eps, cudnn_enabled
            )
        place, groups = self._places.get(id(running_mean)), input.split(self._sizes)
        self.look((place, tuple(input.shape[1:])), groups)
        rows: Any = [None] * 2 * len(groups)
        if running_mean is not None and place is not None:
            # They move later: a second call on one group comes before the first on the next.
            seen = running_mean.new_zeros(len(groups), 2, len(running_mean))
            self._seen.setdefault(place, []).append(seen)
            rows = seen.flatten(0, 1).unbind()
        return torch.cat(
            [
                original(group, weight, bias, mean, variance, True, 1.0, eps, cudnn_enabled)
                for group, mean, variance in zip(groups, rows[::2], rows[1::2], strict=True)
            ]
        )

    def _can_split(self, input: Tensor, running_mean: Tensor | None, momentum: float) -> bool:
        place = self._places.get(id(running_mean))
        is_usual = running_mean is None or (
            place is not None and self._layers[place].momentum in (None, momentum)
        )
        can = is_usual and type(input) is Tensor and len(input) == sum(self._sizes)
        self.fits &= can
        return can


@torch.no_grad()
def _move_statistics(layer: Any, calls: list[Tensor]) -> None:
    """Each call holds a mean and a variance for each group. The layer has counted it once."""
    seen = calls[0] if len(calls) == 1 else torch.stack(calls, 1).flatten(0, 1)
    seen = seen.to(torch.promote_types(seen.dtype, torch.float32))
    moves, statistics = len(seen), [layer.running_mean, layer.running_var]
    layer.num_batches_tracked += moves - len(calls)
    if layer.momentum is None:
        share = moves / layer.num_batches_tracked.to(seen.dtype)
        kept, added = 1 - share, seen.mean(0) * share
    else:
        weights = _weights(layer.momentum, moves, seen.dtype, seen.device)
        kept, added = (1 - layer.momentum) ** moves, (seen * weights).sum(0)
    for statistic, new in zip(statistics, added.unbind(), strict=True):
        statistic.mul_(kept).add_(new)


@lru_cache(maxsize=64)
def _weights(momentum: float, moves: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    weights = [momentum * (1 - momentum) ** later for later in reversed(range(moves))]
    return torch.tensor(weights, dtype=dtype, device=device).view(-1, 1, 1)
