"""NumPy's means and spreads. An array's methods keep the function that they first find."""

import sys
from collections.abc import Callable
from typing import Any

from .patching import Call, when_imported, wrap

on_numpy_statistic: list[Callable[[int], None]] = []
"""Each is told the number of values."""


def watch_numpy_statistics() -> None:
    def take(original: Call, values: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(values, *args, **kwargs)
        for listener in on_numpy_statistic if getattr(result, "size", 0) else ():
            listener(sys.modules["numpy"].size(values) // result.size)
        return result

    def watch(module: Any) -> None:
        for name in ("_mean", "_std"):
            wrap(module, name, take)

    for name in ("numpy._core._methods", "numpy.core._methods"):
        when_imported(name, watch)
