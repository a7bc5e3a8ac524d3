"""Wrapping other people's functions, now or once they are imported."""

import functools
import importlib.abc
import importlib.machinery
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Call = Callable[..., Any]


class _Observer(threading.local):
    paused = 0


observer = _Observer()
os.register_at_fork(after_in_child=lambda: vars(observer).clear())


def unobserved(original: Call, /, *args: Any, **kwargs: Any) -> Any:
    observer.paused += 1
    try:
        return original(*args, **kwargs)
    finally:
        observer.paused -= 1


def wrap(owner: Any, name: str, around: Call, always: bool = False) -> None:
    """Replace `owner.name` by a function that calls `around(original, *args, **kwargs)`.

    `always` is for what protects or stands in, and so must go on while the observer is paused.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if always or not observer.paused:
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    if isinstance(owner, ModuleType):
        # pickle finds a function by these two names.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    _keep_scriptable(original, wrapper)
    setattr(owner, name, wrapper)


def _keep_scriptable(original: Call, wrapper: Call) -> None:
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is None:
        return
    if operator := builtins._find_builtin(original):
        builtins._register_builtin(wrapper, operator)
    elif inspect.isfunction(original):
        vars(wrapper)["__prepare_scriptable__"] = lambda: original


def substitute(module: ModuleType, name: str) -> Any:
    """Replace a compiled class by a subclass, whose methods can be wrapped."""
    original = getattr(module, name)

    class StandsIn(type):
        def __instancecheck__(cls, instance: object) -> bool:
            if cls is replacement:
                return isinstance(instance, original)
            return super().__instancecheck__(instance)

    replacement = StandsIn(name, (original,), {"__module__": module.__name__})
    setattr(module, name, replacement)
    return replacement


def argument(
    args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str, default: Any = None
) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def with_argument(
    args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str, value: Any
) -> tuple[Sequence[Any], dict[str, Any]]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


class _Unfinished(importlib.machinery.ModuleSpec):
    """The spec of a module that was being imported already when a hook asked for it."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            _after_import.run_hooks(self.name)


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.hooks: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.hooks:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            wrap(spec.loader, "exec_module", self._execute, always=True)
        return spec

    def _execute(self, original: Call, module: ModuleType) -> None:
        original(module)
        self.run_hooks(module.__name__)

    def run_hooks(self, name: str) -> None:
        for hook in self.hooks.pop(name, []):
            hook(sys.modules[name])


_after_import = _AfterImport()


def when_imported(name: str, hook: Callable[[Any], None]) -> None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is not None and getattr(spec, "_initializing", False):
        spec.__class__ = _Unfinished  # It is the one that imports torch.
    elif name in sys.modules:
        hook(sys.modules[name])
        return
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
    _after_import.hooks.setdefault(name, []).append(hook)
