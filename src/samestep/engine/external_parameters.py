"""Tensors that a loss depends on, but that are neither trained nor held by its modules."""

from collections.abc import Iterable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from samestep.engine.graph import leaves_behind
from samestep.errors import warn


class ExternalParameters:
    """Keeps a provisional, unreduced gradient off them. It remembers them from step to step."""

    def __init__(self) -> None:
        self._earlier = WeakIdKeyDictionary()
        self._has_found = False
        self._own: set[int] | None = None

    def begin(self, own: Iterable[Tensor] | None) -> None:
        """With the step's `own` tensors, it also searches each graph for others."""
        self._own = None if own is None else set(map(id, own))
        for leaf in self.found():
            if self._own and id(leaf) in self._own:
                del self._earlier[leaf]
            else:
                self._earlier[leaf], leaf.grad = leaf.grad, None

    def look(self, roots: Iterable[Tensor]) -> None:
        for leaf in self.behind(roots):
            if leaf not in self._earlier:
                self._has_found = True
                self._earlier[leaf], leaf.grad = leaf.grad, None

    def behind(self, roots: Iterable[Tensor]) -> list[Tensor]:
        own = self._own
        return [] if own is None else [x for x in leaves_behind(roots) if id(x) not in own]

    def end(self) -> None:
        for leaf in self.found():
            leaf.grad, self._earlier[leaf] = self._earlier[leaf], None

    def found(self) -> list[Tensor]:
        return list(self._earlier.keys()) if self._has_found else []


def warn_of_untrained(leaves: Iterable[Tensor], fix: str) -> None:
    if shapes := sorted(tuple(leaf.shape) for leaf in leaves):
        warn(
            f"The loss uses {len(shapes)} parameter(s) outside the model (shapes {shapes[:3]}), "
            f"which get no gradient. To train them, {fix}; otherwise set their `requires_grad` "
            "to False."
        )
