"""What samestep knows of BatchNorm's layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.modules.wrappers import Modules, plain_name


def layers_of(modules: Modules) -> list[Any]:
    return modules.of_type(_BatchNorm)


def tracking_layers(modules: Modules) -> list[Any]:
    """Those that have running statistics."""
    return [layer for layer in layers_of(modules) if layer.running_mean is not None]


def uses_batch(layer: Any) -> bool:
    return bool(layer.training or layer.running_mean is None)


def counts_calls(layer: Any) -> bool:
    """Whether each call in train mode is sure to move its `num_batches_tracked`."""
    is_stock = type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    return bool(is_stock and layer.track_running_stats)


def name_of(layer: nn.Module, modules: Modules) -> str:
    names = (
        plain_name(root, name)
        for root in modules.roots
        for name, module in root.named_modules()
        if module is layer
    )
    return next(names) or type(layer).__name__


def share_kept(momentum: float | None, before: int, calls: int) -> float:
    """How much of a running statistic is left after `calls` more than the `before` so far."""
    if momentum is None:
        return before / (before + calls) if calls else 1.0
    return (1 - momentum) ** calls


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def unsynchronised() -> Any:
    """Makes SyncBatchNorm a plain one. On the class, since a subclass calls it with `super`."""
    return replaced(nn.SyncBatchNorm, "forward", _BatchNorm.forward)
