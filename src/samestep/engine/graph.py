"""Finds what a backward pass would reach, without running it."""

from collections.abc import Iterable, Iterator

from torch import Tensor


def leaves_behind(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    waiting = list({root.grad_fn for root in roots if root.grad_fn})
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
