"""Saves and restores what objects hold beside parameters and buffers: counters, lists, meters."""

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_ATOMS = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device})
# `_buffers` and its set are restored with the buffers. FSDP swaps the parameters itself.
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEPTH = 3
# A snapshot is taken at every step, so its cost must not grow with what a run has gathered.
_FEW_ITEMS, _FEW_ELEMENTS = 64, 4096


class _Saved(NamedTuple):
    name: str
    value: Any
    state: Any
    """A copy, a generator's state, or the length of a long container."""


class Attributes:
    """The attributes of some objects, as they are now.

    Unless it is `thorough`, long containers are only cut back to their length, and large arrays
    are left out.
    """

    def __init__(self, owners: Iterable[Any], *, thorough: bool = False) -> None:
        self._thorough = thorough
        self._seen: set[int] = set()
        self._objects: list[_Saved] = []
        self._containers: list[_Saved] = []
        self._arrays: list[_Saved] = []
        self._generators: list[_Saved] = []
        for owner in owners:
            self._add_object(type(owner).__name__, owner, _DEPTH)

    def restore(self) -> None:
        for _, attributes, saved in self._objects:
            for name in attributes.keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)
        for _, container, saved in self._containers:
            _refill(container, saved)
        for _, array, saved in self._arrays:
            if isinstance(array, Tensor):
                restore_tensor(array, saved)
            elif array.shape == saved.shape:
                array[...] = saved
        for _, generator, state in self._generators:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)

    def replaced(self) -> Iterator[tuple[str, dict[Any, Any], Any, Any]]:
        """The name, dict, key and saved value of each attribute or entry that is another now."""
        for owner, current, saved in self._objects + self._containers:
            if isinstance(saved, dict):
                for key, value in current.items():
                    if value is not saved.get(key):
                        yield f"{owner}.{key}", current, key, saved.get(key)

    def has_changed(self, *, besides: Iterable[Any]) -> bool:
        """Whether an owner other than these has, by the name of its class."""
        known = {type(owner).__name__ for owner in besides}
        names = [name for name, *_ in self.replaced()] + [name for name, _ in self.rewritten()]
        names += self.refilled()
        return any(name.partition(".")[0] not in known for name in names)

    def refilled(self) -> Iterator[str]:
        """The names of the lists, sets and queues that hold other items now."""
        for name, container, saved in self._containers:
            if isinstance(saved, list) and list(map(id, container)) != list(map(id, saved)):
                yield name

    def rewritten(self) -> Iterator[tuple[str, Any]]:
        """The NumPy arrays that hold other values now, with their names."""
        for name, array, saved in self._arrays:
            if isinstance(array, np.ndarray) and not is_equal(array, saved):
                yield name, array

    def iterators(self) -> Iterator[tuple[str, dict[Any, Any], Any]]:
        """The name, dict and key of each. What is taken from one cannot be put back."""
        for owner, current, saved in self._objects + self._containers:
            for key, value in saved.items() if isinstance(saved, dict) else ():
                if isinstance(value, Iterator) and not hasattr(value, "write"):
                    yield f"{owner}.{key}", current, key

    def has_drawn(self) -> bool:
        """Whether a generator among the attributes has been used."""
        return any(repr(_state_of(each)) != repr(state) for _, each, state in self._generators)

    def _add_object(self, name: str, owner: Any, depth: int) -> None:
        attributes = vars(owner)
        self._objects.append(_Saved(name, attributes, attributes.copy()))
        for key in attributes.keys() - _OF_EVERY_MODULE:
            if type(value := attributes[key]) not in _ATOMS:
                self._add(f"{name}.{key}", value, depth)

    def _add(self, name: str, value: Any, depth: int) -> None:
        kind = _kind_of(type(value))  # type: ignore[arg-type]
        if kind is None or not depth or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if kind == "array":
            self._add_array(name, value)
        elif kind == "generator":
            self._generators.append(_Saved(name, value, _state_of(value)))
        elif kind == "object":
            self._add_object(name, value, depth - 1)
        else:
            is_dict, is_short = isinstance(value, dict), len(value) <= _FEW_ITEMS
            if is_short or self._thorough or isinstance(value, deque):
                copy = dict(value) if is_dict else list(value)
                self._containers.append(_Saved(name, value, copy))
            else:
                self._containers.append(_Saved(name, value, len(value)))
            for item in (value.values() if is_dict else value) if is_short else ():
                if type(item) not in _ATOMS and (is_dict or _kind_of(type(item)) != "array"):  # type: ignore[arg-type]
                    self._add(name, item, depth - 1)

    def _add_array(self, name: str, array: Any) -> None:
        if isinstance(array, Tensor):
            fits = array.numel() <= _FEW_ELEMENTS or self._thorough
            if fits and is_plain(array) and not array.requires_grad:
                self._arrays.append(_Saved(name, array, array.clone()))
        elif array.flags.writeable and (array.size <= _FEW_ELEMENTS or self._thorough):
            self._arrays.append(_Saved(name, array, array.copy()))


def is_users_object(value: Any) -> bool:
    return _kind_of(type(value)) == "object"  # type: ignore[arg-type]


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values lie in its own memory, where they can be copied and compared."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and not tensor.is_meta


def is_equal(first: Any, second: Any) -> bool:
    """For two tensors or two arrays. NaN equals NaN."""
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())


def restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    # Only if needed: a constant may be expanded, or be part of a graph that is still to be used.
    if tensor.shape != saved.shape:
        tensor.data = saved.clone()
    elif not tensor.is_cpu and tensor.is_contiguous():
        # Comparing would wait for the device. A write through `.data` disturbs no graph.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(saved)
    elif not is_equal(tensor, saved):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(saved)


def _refill(container: Any, saved: Any) -> None:
    if isinstance(saved, int):
        while len(container) > saved and not isinstance(container, set):
            container.popitem() if isinstance(container, dict) else container.pop()
    elif isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, container)) != list(map(id, saved)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


@cache
def _kind_of(kind: type) -> str | None:
    if issubclass(kind, (list, dict, set, deque)):
        return "container"
    if kind is np.ndarray or issubclass(kind, Tensor):
        return "array"
    if kind in (np.random.Generator, np.random.RandomState, random.Random, torch.Generator):
        return "generator"
    # A library's objects may stand for files, threads or processes, which cannot be taken back.
    bases = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "abc", "typing")]
    is_own = bool(bases) and "__dict__" in dir(kind) and all(map(is_users, bases))
    return "object" if kind is SimpleNamespace or is_own else None


def is_users(kind: type) -> bool:
    return not is_installed(kind.__module__)


def is_installed(python_module: str) -> bool:
    package = python_module.partition(".")[0]
    file = getattr(sys.modules.get(python_module), "__file__", None) or ""
    is_known = package == "samestep" or package in sys.stdlib_module_names
    return is_known or file.startswith(_INSTALLED)
