"""Means and spreads over rows that go into a loss.

Where they are taken from data or rewards, no gradient reveals them. So whatever is computed from
one is followed until it meets the autograd graph.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..events import Statistic
from .forwards import Forwards
from .journal import Journal
from .loaders import Loaders
from .marks import mark, unmark_all
from .numpy_statistics import on_numpy_statistic
from .patching import Call, argument, unobserved, wrap
from .sketch import tensors_in
from .updates import Optimizers

_TAG = "samestep statistics"
_FOLLOWED_UPDATES = 3
_WEIGHING = ("Mul", "Dot", "MseLoss", "SmoothL1Loss", "HuberLoss")
_ONLY_SHAPE = ("new_", "type_as", "expand_as", "view_as", "reshape_as", "__get__")


@dataclass(frozen=True)
class _Source:
    where: str | None
    rows: int
    forwards: Forwards

    def tag(self, tensor: torch.Tensor, differentiable: bool) -> None:
        found = (self.where, self.rows, bool(self.forwards.depth), differentiable)
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(_TAG, []).append(found)

    def __call__(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if name.endswith("_like") or name.startswith(_ONLY_SHAPE):
            return
        for tensor in tensors_in(args[0] if name == "__setitem__" else result):
            self.tag(tensor, False)
            if not tensor.requires_grad:
                mark(tensor, self)


class Statistics:
    def __init__(
        self, journal: Journal, loaders: Loaders, forwards: Forwards, optimizers: Optimizers
    ) -> None:
        self._journal, self._loaders = journal, loaders
        self._forwards, self._optimizers = forwards, optimizers
        self._lately: dict[int, str | None] = {}
        """The line of the latest statistic over each number of values."""
        self._following = journal.settings.controls
        optimizers.after_update.append(self._after_update)
        for name in ("mean", "nanmean", "std", "var", "std_mean", "var_mean"):
            wrap(torch, name, self._take)
            wrap(torch.Tensor, name, self._take)
        on_numpy_statistic.append(self._of_array)

    def _of_array(self, size: int) -> None:
        if self._following and self._optimizers.exist and not self._loaders.loading:
            self._lately[size] = self._journal.line()

    def _after_update(self, number: int) -> None:
        if self._following and number >= _FOLLOWED_UPDATES:
            self._following = False
            unmark_all(lambda listener: isinstance(listener, _Source))

    def _take(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        forwards, optimizers = self._forwards, self._optimizers
        aside = self._loaders.loading or optimizers.stepping or forwards.in_backward
        if not (self._following and optimizers.exist) or aside:
            return result
        source = argument(args, kwargs, 0, "input")
        dims = argument(args, kwargs, 1, "dim", kwargs.get("axis"))
        dims = [dims] if type(dims) is int else dims if isinstance(dims, list | tuple) else [0]
        if isinstance(source, torch.Tensor) and not source.is_nested and source.dim():
            across = any(type(dim) is int and dim % source.dim() == 0 for dim in dims)
            for tensor in tensors_in(result) if across and source.numel() else ():
                found = _Source(self._journal.line(), source.numel() // tensor.numel(), forwards)
                found.tag(tensor, True)
                if not tensor.requires_grad:
                    self._lately[found.rows] = found.where
                    mark(tensor, found)
        return result

    def note(self, nodes: Iterable[Any], reductions: Iterable[Any]) -> None:
        """Record those that lie in a loss's graph, other than the means that it is made of."""
        if not self._following:
            return
        terms, nodes = set(reductions), list(nodes)
        tagged = ((node, each) for node in nodes for each in node.metadata.get(_TAG, ()))
        found = [each for node, each in tagged if not (each[3] and node in terms)]
        if self._lately and not found:
            # A Python number or a NumPy array cannot be followed, but centring leaves its trace.
            centred = {
                c.numel() for node in nodes for c in _constants(node) if unobserved(_is_centred, c)
            }
            found = [
                (self._lately[size], size, False, False) for size in centred & set(self._lately)
            ]
        for where, rows, in_model, differentiable in list(dict.fromkeys(found))[:16]:
            self._journal.emit(Statistic(where, rows, in_model, differentiable))


def _constants(node: Any) -> Iterator[torch.Tensor]:
    """The factors and targets of a node, unless reading them would run a checkpoint again."""
    for name in ("self", "other", "target") if node.name().startswith(_WEIGHING) else ():
        saved = getattr(node, f"_raw_saved_{name}", None)
        if saved is not None and getattr(saved, "unpack_hook", True) is None:
            tensor = getattr(node, f"_saved_{name}")
            if type(tensor) is torch.Tensor and not tensor.requires_grad:
                yield tensor


def _is_centred(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not 2 < tensor.numel() <= 2**16:
        return False
    return len(tensor.unique()) > 2 and bool(tensor.sum().abs() < 1e-6 * tensor.abs().sum())
