"""Gives transformers' mixtures of experts the whole step's balance loss.

It is the product of two means over tokens: each expert's share of them, and of the routers'
probability. The models all call one function for it, which is stood in for during a step.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from samestep.engine.findings import COUPLED
from samestep.errors import InputError
from samestep.losses.balance import Balance, WithBalance
from samestep.modules.wrappers import BALANCE_LOSS, Modules

_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]
_TOLERANCE = 1e-3


class Experts:
    """One for each engine."""

    def __init__(self, *, is_accepted: bool) -> None:
        self._is_accepted = is_accepted
        self._is_usual: dict[Any, bool] = {}
        """Whether each function gives what the two means give."""

    def balancing(
        self, modules: Modules, is_cut: Callable[[], bool] = lambda: False
    ) -> AbstractContextManager[None]:
        return self._balancing(modules, is_cut) if modules.balance_homes else nullcontext()

    @contextmanager
    def _balancing(self, modules: Modules, is_cut: Callable[[], bool]) -> Iterator[None]:
        before = {home: getattr(home, BALANCE_LOSS) for home in modules.balance_homes}
        for home, stock in before.items():
            own = partial(self._balance, inspect.unwrap(stock), is_cut)
            stand_in = torch.compiler.disable(lambda *a, own=own, **k: own(*a, **k))
            stand_in.__wrapped__ = inspect.unwrap(stock)
            setattr(home, BALANCE_LOSS, stand_in)
        # Under `no_sync` that search finds nothing, and only hides how the loss was put together.
        searching = [ddp for ddp in modules.ddp if ddp.find_unused_parameters]
        for ddp in searching:
            ddp.find_unused_parameters = False
        try:
            yield
        finally:
            for ddp in searching:
                ddp.find_unused_parameters = True
            for home, stock in before.items():
                setattr(home, BALANCE_LOSS, stock)

    def _balance(self, stock: Any, is_cut: Callable[[], bool], *args: Any, **kwargs: Any) -> Any:
        value = stock(*args, **kwargs)
        if not isinstance(value, Tensor):
            return value
        given = inspect.signature(stock).bind(*args, **kwargs)
        given.apply_defaults()
        if stock not in self._is_usual and not value.isfinite():
            return value
        if stock not in self._is_usual:
            self._is_usual[stock] = _agrees(value, given.arguments)
        if value.requires_grad and not self._is_accepted:
            # A gradient comes this way only if the loss was not taken apart.
            value.register_hook(partial(_refuse, stock, self._is_usual[stock], is_cut))
        if not self._is_usual[stock]:
            return value
        balance = _balance_of(*given.arguments.values())
        return WithBalance.of(value, torch.zeros_like(value), [balance])


def _balance_of(layers: Any, experts: int, top_k: int, mask: Tensor | None) -> Balance:
    scores = torch.stack([each.to(layers[0].device) for each in layers]).softmax(-1)
    wide = torch.promote_types(scores.dtype, torch.float32)
    chosen = torch.zeros_like(scores, dtype=wide).scatter_(-1, scores.topk(top_k).indices, 1)
    rows = torch.stack([chosen * experts, scores.to(wide)])
    if mask is None:
        return Balance(rows.sum((1, 2)), float(scores.shape[:2].numel()))
    is_real = mask.to(rows.device).reshape(-1, 1) != 0
    return Balance(torch.where(is_real, rows, 0).sum((1, 2)), is_real.sum() * len(layers))


def _agrees(value: Tensor, given: dict[str, Any]) -> bool:
    if list(given) != _ARGUMENTS:
        return False
    try:
        with torch.no_grad():
            factors, count = _balance_of(*given.values())
            ours = (factors / count).prod(0).sum()
    except (RuntimeError, TypeError, AttributeError):
        return False
    tolerance = max(_TOLERANCE, 2 * torch.finfo(value.dtype).eps)
    return bool((ours - value).abs() <= tolerance * value.abs())


def _refuse(stock: Any, is_usual: bool, is_cut: Callable[[], bool], _: Tensor) -> None:
    if not is_cut():
        return
    if is_usual:
        cause = (
            "reaches the loss in a way that samestep cannot follow. Only add it and scale it, and "
            "give the result to `Mean.from_mean` or return it from an adapter's loss"
        )
    else:
        release = f"transformers {version('transformers')}" * ("transformers" in sys.modules)
        cause = (
            f"({stock.__module__}, {release}) is not the usual product of two means. Turn "
            "`output_router_logits` off, or write that loss as a `Product`"
        )
    raise InputError(
        "The step is cut into micro-batches, but its samples are coupled: the model's "
        f"load-balancing loss would take its statistics from each, since it {cause}. To put up "
        f'with it, pass `accept=["{COUPLED}"]`. No weight was changed.'
    )
