"""Tensors that a loss given to `backward` depends on, but that its model does not hold."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from samestep.engine.graph import leaves_behind
from samestep.losses.terms import Joint, Loss, Term
from samestep.modules.wrappers import Modules


class ExternalParameters:
    """Keeps a provisional, unreduced gradient off them.

    One that only a `Joint`'s `combine` uses keeps its gradient, which is whole on every rank.
    """

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._earlier: dict[Tensor, Tensor | None] = {}
        self.without_gradient: set[Tensor] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for leaf in self.without_gradient:
            leaf.grad = self._earlier[leaf]

    def watching(self, loss: Loss) -> Loss:
        if self._modules.sharded:
            return loss  # FSDP's graph holds copies of the parameters.
        if isinstance(loss, Joint):
            return Joint(self._watch(loss._encode), self._watch(loss._combine, is_whole=True))
        return self._watch(loss)

    def _watch(self, function: Callable[..., Any], is_whole: bool = False) -> Callable[..., Any]:
        looked = False

        def watched(*arguments: Any) -> Any:
            nonlocal looked
            returned = function(*arguments)
            if not looked and torch.is_grad_enabled():
                looked = True
                known = set(map(id, [*self._modules.parameters(), *arguments]))
                for leaf in leaves_behind(_roots(returned)):
                    if id(leaf) not in known:
                        self._earlier.setdefault(leaf, leaf.grad)
                        leaf.grad = None
                        if not is_whole:
                            self.without_gradient.add(leaf)
            return returned

        return watched


def _roots(returned: Any) -> Iterable[Tensor]:
    returned = returned.get("loss") if isinstance(returned, Mapping) else returned
    roots = [part.total for part in returned._parts] if isinstance(returned, Term) else returned
    roots = roots if isinstance(roots, list | tuple) else [roots]
    return (root for root in roots if isinstance(root, Tensor))
