"""Hear of every use of a few chosen tensors, at no cost to any other."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .patching import Call, unobserved
from .sketch import tensors_in

Listener = Callable[[str, tuple[Any, ...], Any], None]
"""Told the name of a function that used the tensor, its arguments and its result."""

_listeners = WeakIdKeyDictionary()


@functools.cache
def _marked(plain: type) -> type:
    def use(_: type, call: Call, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = {id(t): t for t in tensors_in((args, kwargs)) if t in _listeners}
        listeners = [_listeners[tensor] for tensor in found.values()]
        for tensor in found.values():
            unmark(tensor)  # Formatting, pickling and copying all look at the exact type.
        try:
            with torch._C.DisableTorchFunctionSubclass():
                result = call(*args, **kwargs or {})
        finally:
            for tensor, listener in zip(found.values(), listeners, strict=True):
                mark(tensor, listener)
        for listener in listeners:
            with torch._C.DisableTorchFunctionSubclass():
                unobserved(listener, getattr(call, "__name__", ""), args, result)
        return result

    members = {"__torch_function__": classmethod(use), "samestep_plain": plain}
    return type(plain)(plain.__name__, (plain,), members)


def mark(tensor: torch.Tensor, listener: Listener) -> None:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        _listeners[tensor] = listener
        tensor.__class__ = _marked(type(tensor))


def unmark(tensor: torch.Tensor) -> None:
    if _listeners.pop(tensor, None) is not None:
        tensor.__class__ = vars(type(tensor))["samestep_plain"]


def unmark_all(listener_of: Callable[[Listener], bool]) -> None:
    for tensor, listener in list(_listeners.items()):
        if listener_of(listener):
            unmark(tensor)
