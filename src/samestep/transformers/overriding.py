"""Runs a subclass's own `training_step` on a micro-batch, and takes the loss that it would train.

The engine makes the backward pass, once that method has returned. So what follows the method's
call of `backward` must not need the gradient, or change the weights that it is computed from.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samestep.errors import InputError, users_line
from samestep.losses.terms import Term, parts_of
from samestep.losses.totals import named_terms, trained_term
from samestep.transformers import compat

SHOWN_LOSS = "samestep: the loss that training_step returned"


class _AsLoss:
    """A term, with what Trainer and its subclasses do to a loss on the way to `backward`."""

    def __init__(self, term: Term) -> None:
        self.term = term

    def __add__(self, other: Any) -> "_AsLoss":
        return _AsLoss(self.term + getattr(other, "term", other))

    def __mul__(self, factor: Any) -> "_AsLoss":
        return _AsLoss(self.term * factor)

    def __truediv__(self, divisor: Any) -> "_AsLoss":
        return _AsLoss(self.term / divisor)

    __radd__, __rmul__ = __add__, __mul__

    def detach(self) -> Tensor:
        return value_of(self.term)

    def item(self) -> float:
        return self.detach().item()


def value_of(term: Term) -> Tensor:
    """What a term comes to on this micro-batch alone."""
    values = []
    for part in parts_of(term):
        count = 1 if part.divisor is None else part.divisor + (part.divisor == 0)
        mean = part.total.detach() / count
        values.append(mean.prod(0).sum() if part.is_product else mean)
    return reduce(torch.add, values)


def are_terms(returned: Any) -> bool:
    return isinstance(returned, Term | Mapping)


def trained_by(
    training_step: Callable[..., Any], trainer: Any, model: nn.Module, batch: Any, divisor: Any
) -> tuple[Any, dict[str, Any]]:
    """The loss, which is a tensor or terms, and the terms that are only reported."""
    losses: list[Any] = []
    reported: dict[str, Any] = {}
    stock_loss, stock_train = trainer.compute_loss, model.train

    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        returned = stock_loss(*args, **kwargs)
        if not are_terms(returned):
            return returned
        reported.update(named_terms(returned))
        return _AsLoss(trained_term(reported))

    def train(mode: bool = True) -> nn.Module:
        # Trainer asks for it in every call, and the audit has put BatchNorm in eval mode.
        return model if mode and model.training else stock_train(mode)

    def backward(loss: Any, **_: Any) -> None:
        if not losses:
            undo.enter_context(_AfterBackward(model))
        losses.append(loss)

    with ExitStack() as undo:
        undo.enter_context(compat.replaced(trainer, "compute_loss", compute_loss))
        undo.enter_context(compat.replaced(trainer.accelerator, "backward", backward))
        undo.enter_context(compat.replaced(model, "train", train))
        returned = training_step(model, batch, divisor)
    reported.pop("loss", None)
    if not losses:
        returned = getattr(returned, "term", returned)
        if are_terms(returned) or getattr(returned, "requires_grad", False):
            return returned, reported
        raise InputError(
            "`training_step` neither called `self.accelerator.backward(loss)` nor returned terms, "
            "so this micro-batch would be lost. Do one of the two for every batch."
        )
    loss = reduce(add, losses)
    if isinstance(loss, Tensor) and isinstance(returned, Tensor) and returned.numel() == 1:
        reported[SHOWN_LOSS] = returned
    return getattr(loss, "term", loss), reported


class _AfterBackward(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model

    @cached_property
    def _weights(self) -> set[int]:
        return {_memory(parameter) for parameter in self._model.parameters()}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        field = getattr(getattr(func, "__self__", None), "__name__", "")
        writes = name.endswith("_") and not name.endswith("__")
        writes |= name == "__setitem__" or (name, field) == ("__set__", "data")
        problem = None
        if (name, field) == ("__get__", "grad"):
            problem = "reads a gradient, which would be one micro-batch's"
        elif writes and args:
            targets = args[0] if isinstance(args[0], list | tuple) else args[:1]
            if any(isinstance(each, Tensor) and _memory(each) in self._weights for each in targets):
                problem = "changes a weight, which would happen once for each micro-batch"
        if problem:
            raise InputError(
                f"After its backward pass, `training_step` {problem} ({users_line()}). Do that in "
                "a callback: `on_pre_optimizer_step` sees the whole step's gradient."
            )
        return func(*args, **kwargs or {})


def _memory(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)
