"""Switches to eval mode the modules that a function turns out to call.

torch's global forward hook would do, but compiled modules warn of it and recompile for each one.
So `Module.__call__` is wrapped for the while, and `Module.train` to know what the function chose.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from samestep.modules.wrappers import Modules, restore_modes

_WATCHING = ContextVar["Called | None"]("watching", default=None)


class Called:
    """The modes of the `known` modules are the caller's to set and to restore."""

    def __init__(self, known: Modules) -> None:
        self._ids = set(map(id, known.all))
        # Weak, since the function may build a model for each micro-batch.
        self._modes = WeakIdKeyDictionary()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Around a whole evaluation."""
        methods = {name: vars(nn.Module)[name] for name in ("__call__", "train")}
        for (name, method), before in zip(
            methods.items(), (_before_call, _before_train), strict=True
        ):
            setattr(nn.Module, name, _wrapped(method, before))
        try:
            yield
        finally:
            for name, method in methods.items():
                setattr(nn.Module, name, method)
            restore_modes(list(self._modes.items()))

    def watch(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it. Modules of the dataset, of `collate` and of other threads are left alone."""
        token = _WATCHING.set(self)
        try:
            return function(*args)
        finally:
            _WATCHING.reset(token)

    def is_new(self, module: nn.Module) -> bool:
        return id(module) not in self._ids and module not in self._modes

    def note(self, root: nn.Module) -> None:
        for module in filter(self.is_new, root.modules()):
            if hasattr(module, "training"):  # `jit.freeze` removes it.
                self._modes[module] = module.training

    def switch(self, root: nn.Module) -> None:
        chosen = [each for each in root.modules() if not self.is_new(each) and _trains(each)]
        self.note(root)
        with suppress(NotImplementedError):  # An exported model has one mode.
            root.eval()
        for module in chosen:
            module.training = True


def _trains(module: nn.Module) -> bool:
    return getattr(module, "training", False)


def _before_call(module: nn.Module) -> None:
    if _trains(module) and (called := _WATCHING.get()) and called.is_new(module):
        called.switch(module)


def _before_train(module: nn.Module) -> None:
    if (called := _WATCHING.get()) and called.is_new(module):
        called.note(module)


@cache  # Compiled code is tied to the very function that it has traced.
def _wrapped(method: Callable[..., Any], before: Callable[[nn.Module], None]) -> FunctionType:
    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            before(self)
        return method(self, *args, **kwargs)

    # Its frame must pass for torch's: a term's origin ends at the first one of samestep's.
    return FunctionType(wrapper.__code__, vars(nn.modules.module), closure=wrapper.__closure__)
