"""The variables that a function reads from outside itself."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from types import CellType, SimpleNamespace
from typing import Any


class Variables:
    """Mirrors closures and globals in an object, whose attributes can be saved like any other's."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.mirror = SimpleNamespace()
        self._cells: dict[str, CellType] = {}
        self._globals: dict[str, dict[str, Any]] = {}
        for function in functions:
            function = inspect.unwrap(getattr(function, "func", function))
            if code := getattr(function, "__code__", None):
                self._cells |= zip(code.co_freevars, function.__closure__ or (), strict=True)
                home = function.__globals__
                self._globals |= {name: home for name in code.co_names if name in home}
        for name in self._cells:
            self._globals.pop(name, None)
        self.read()

    def read(self) -> None:
        vars(self.mirror).update({name: home[name] for name, home in self._globals.items()})
        for name, cell in self._cells.items():
            with suppress(ValueError):  # It has no value yet.
                vars(self.mirror)[name] = cell.cell_contents

    def write(self) -> None:
        for name, value in vars(self.mirror).items():
            if name in self._cells:
                self._cells[name].cell_contents = value
            else:
                self._globals[name][name] = value
