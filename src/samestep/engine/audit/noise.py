"""Holds torch's noise still, so that a random loss can be compared across cuts."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from samestep.rng.generators import preserved

# A loop that draws until it is content would never end.
_MOST_HELD = 500
_RATES = ("dropout_p", "dropout")


def may_draw(operation: Any) -> bool:
    """A fused kernel's backward pass must be told the same dropout rate as its forward pass."""
    has_rate = any(argument.name in _RATES for argument in operation._schema.arguments)
    return has_rate or torch.Tag.nondeterministic_seeded in operation.tags


class Noise:
    """Switches dropout off, and gives every other draw one `quantile` of its distribution.

    With no quantile the others are real draws, from the global generator.
    """

    def __init__(self, quantile: float | None) -> None:
        self._quantile = quantile
        self.draws: list[tuple[str, tuple[int, ...]]] = []
        """The operation and shape of each, dropout aside."""
        self.is_free = False
        """Whether any was left as it came."""
        self.has_drawn = False
        """Whether there was any, dropout included."""

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = operation._schema
        name = schema.name.partition("::")[2]
        names = [argument.name for argument in schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs

        def call(**changes: Any) -> Any:
            own = given | {key: value for key, value in changes.items() if key in given}
            return operation(*(own[n] for n in names[: len(args)]), **{n: own[n] for n in kwargs})

        rates = [given.get(rate) for rate in _RATES if rate in names]
        self.has_drawn |= any(rates) or not rates
        if "backward" in name or rates:
            return call(dropout_p=0.0, dropout=0.0)
        if name == "native_dropout":
            return call(train=False)
        if operation is torch.ops.aten.bernoulli_.float:
            return args[0].fill_(1)
        values = {each.name: each.default_value for each in schema.arguments} | given
        if name.startswith("rrelu"):
            slope = (values["lower"] + values["upper"]) / 2
            return call(lower=slope, upper=slope, generator=None)
        kind = name.strip("_").removesuffix("_like")
        is_held = self._quantile is not None and len(self.draws) < _MOST_HELD
        rule = _AT_THEIR_MEAN.get(kind) or (_RULES.get(kind) if is_held else None)
        # Before the draw, which may overwrite its own probabilities.
        fixed = rule(self._quantile, values) if rule else None
        with preserved() if kind in _AT_THEIR_MEAN else nullcontext():
            drawn = call(generator=None)
        self.draws.append((name, tuple(getattr(drawn, "shape", ()))))
        if fixed is None:
            self.is_free = True
            return drawn
        return drawn.copy_(fixed) if isinstance(fixed, Tensor) else drawn.fill_(fixed)


def _between(q: float, low: Any, high: Any) -> Any:
    return low + q * (high - low)


def _whole(q: float, low: int | None, high: int | None) -> int | None:
    return None if high is None else math.floor(_between(q, low or 0, high))


def _normal(q: float, given: dict[str, Any]) -> Any:
    return given.get("mean", 0) + NormalDist().inv_cdf(q) * given.get("std", 1)


def _multinomial(q: float, given: dict[str, Any]) -> Tensor:
    weights, count = given["self"], given["num_samples"]
    if count > 1 and not given["replacement"]:
        return torch.argsort(weights, stable=True, dim=-1, descending=True)[..., :count]
    sums = weights.cpu().double().cumsum(-1)
    # Off the round quantile, which an even distribution would meet exactly.
    return torch.sum(sums < (q + 1e-3 * math.pi) * sums[..., -1:], -1, keepdim=True).to(
        weights.device
    )


_RULES: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "rand": lambda q, _: q,
    "uniform": lambda q, given: _between(q, given["from"], given["to"]),
    "randn": _normal,
    "normal": _normal,
    "randint": lambda q, given: _whole(q, given.get("low"), given["high"]),
    "random": lambda q, given: _whole(q, given.get("from"), given.get("to")),
    # No sample stays in its place, so that mixing shows.
    "randperm": lambda _, given: torch.arange(given["n"]).roll(1),
    "bernoulli": lambda q, given: q < given.get("p", given["self"]),
    "exponential": lambda q, given: -math.log1p(-q) / given["lambd"],
    "multinomial": _multinomial,
}
# How many numbers these take depends on their input, so they are never left free.
_AT_THEIR_MEAN: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "poisson": lambda _, given: given["self"].round(),
    "binomial": lambda _, given: (given["count"] * given["prob"]).round(),
    "standard_gamma": lambda _, given: given["self"],
    "sample_dirichlet": lambda _, given: given["self"] / given["self"].sum(-1, keepdim=True),
}
