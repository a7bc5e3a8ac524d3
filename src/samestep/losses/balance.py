"""A loss that a model has added its routers' balance loss to, and that can be taken apart again.

A model adds that loss with a weight of its own, and a trainer may add it again or leave it out.
Following the arithmetic finds the weight in every case, and with no graph too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ADDS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}
_SCALES = {"mul", "__mul__", "__rmul__"}
_DIVIDES = {"div", "true_divide", "__truediv__"}
_KEEPS = {"to", "float", "double", "cpu", "clone", "mean", "sum", "squeeze", "contiguous"}
_IN_PLACE = {"add_": "add", "sub_": "sub", "mul_": "mul", "div_": "div"}


class Balance(NamedTuple):
    """A micro-batch's part of a product of two means."""

    factors: Tensor
    """The two sums, stacked."""
    count: Tensor | float  # type: ignore[assignment]

    def scaled(self, factor: Any) -> "Balance":
        return self._replace(factors=scaled_factors(self.factors, factor))


def scaled_factors(factors: Tensor, factor: Any) -> Tensor:
    return torch.stack([factors[0] * factor, factors[1]])


class WithBalance(Tensor):
    """Its value is `rest` plus the `balances`. Any operation that is not linear gives a tensor."""

    value: Tensor
    rest: Tensor
    balances: list[Balance]

    @staticmethod
    def of(value: Tensor, rest: Tensor, balances: list[Balance]) -> "WithBalance":
        made = value.as_subclass(WithBalance)
        made.value, made.rest, made.balances = value, rest, balances
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # As a decorator it would import dynamo, which takes seconds, into every run.
        return torch.compiler.disable(cls._apply)(func, args, kwargs or {})

    @classmethod
    def _apply(cls, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        # Before the operation, which may write to its first argument.
        split = _split(_IN_PLACE.get(name, name), func, args, kwargs)
        plain, kwargs = tree_map_only(WithBalance, lambda each: each.value, (args, kwargs))
        value = func(*plain, **kwargs)
        if name.endswith("_") and name[-2] != "_" and args and isinstance(args[0], cls):
            args[0].rest, args[0].balances = split or (value, [])
            return args[0]
        return value if split is None else cls.of(value, *split)


def parts_in(value: Any) -> tuple[Any, list[Balance]]:
    return (value.rest, value.balances) if isinstance(value, WithBalance) else (value, [])


def _has_graph(value: Any) -> bool:
    return isinstance(value, WithBalance) and value.value.requires_grad


def _split(name: str, func: Any, args: Any, kwargs: Any) -> tuple[Tensor, list[Balance]] | None:
    if not args:
        return None
    first, own = parts_in(args[0])
    if name == "detach":
        return first.detach(), [each._replace(factors=each.factors.detach()) for each in own]
    if name == "register_hook":  # FSDP must hear of the backward pass, wherever that starts.
        for each in (first, *(balance.factors for balance in own)):
            if each.requires_grad:
                each.register_hook(args[1])
    # Inside a custom autograd function, whose backward pass the parts would go around.
    if not torch.is_grad_enabled() and any(map(_has_graph, args)):
        return None
    if name in _KEEPS and own and first.ndim == 0:
        return func(first, *(parts_in(each)[0] for each in args[1:]), **kwargs), own
    if len(args) != 2 or kwargs:
        return None
    second, others = parts_in(args[1])
    if sign := _ADDS.get(name):
        return first + sign * second, own + [each.scaled(sign) for each in others]
    if name in _SCALES and not own:
        first, own, second, others = second, others, first, own
    if others or (isinstance(second, Tensor) and second.ndim):
        return None
    if name in _SCALES:
        return first * second, [each.scaled(second) for each in own]
    if name in _DIVIDES:
        return first / second, [each.scaled(1 / second) for each in own]
    return None
