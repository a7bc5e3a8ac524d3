"""Published rules for a new global batch size. All are approximations.

`factor` is the new batch over the old. A new layout alone has a factor of 1 and changes nothing.
"""

import math
from typing import NamedTuple


class Rule(NamedTuple):
    values: dict[str, float | None]
    """The new settings; None where the rule gives no usable one."""
    formula: str
    source: str
    limits: str


def sgd(factor: float, lr: float) -> Rule:
    return Rule(
        {"lr": lr * factor},
        "lr x k",
        "Goyal et al. 2017, arXiv:1706.02677",
        "It needs a warm-up, and fails beyond some batch size; it was shown up to 8,192 images "
        "on ImageNet.",
    )


def adam(factor: float, lr: float, beta1: float, beta2: float, eps: float) -> Rule:
    betas = {"beta1": _beta(factor, beta1), "beta2": _beta(factor, beta2)}
    limits = "It assumes that noise dominates the gradient, and says nothing of weight decay."
    if None in betas.values():
        limits = (
            f"OUT OF RANGE: with these betas it needs k below {1 / (1 - min(beta1, beta2)):.4g}, "
            f"so tune afresh. {limits}"
        )
    return Rule(
        {"lr": lr * math.sqrt(factor), **betas, "eps": eps / math.sqrt(factor)},
        "lr x sqrt(k), (1 - beta) x k, eps / sqrt(k)",
        "Malladi et al. 2022, arXiv:2205.10287",
        limits,
    )


def ema(factor: float, decay: float) -> Rule:
    return Rule(
        {"decay": decay**factor},
        "decay ^ k",
        "Busbridge et al. 2023, arXiv:2307.13813",
        "It keeps the average's horizon in samples, and assumes that the optimizer is scaled too.",
    )


def _beta(factor: float, beta: float) -> float | None:
    if factor == 1:
        return beta
    scaled = 1 - factor * (1 - beta)
    # In floats, 10 x (1 - 0.9) falls just short of 1.
    return scaled if scaled > 1e-12 else None
