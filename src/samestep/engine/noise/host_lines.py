"""Finds the lines that draw from `random` or NumPy, which nothing can intercept."""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from samestep.errors import line_of
from samestep.rng.generators import host_state

_UNTRACED = {"samestep", "torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
_LINES_SHOWN = 3


def lines_that_draw(run: Callable[[], Any]) -> str:
    """Slow: it reads the generators at every line."""
    found, running = Counter[str](), list[FrameType]()
    state, line = host_state(), ""

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal state, line
        if event == "call":
            if str(frame.f_globals.get("__name__")).partition(".")[0] in _UNTRACED:
                return None
            running.append(frame)
        before, state = state, host_state()
        if line and state != before:
            found[line] += 1
        if event == "return":
            running.pop()
        line = line_of(running[-1].f_code.co_filename, running[-1].f_lineno) if running else ""
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(previous)
    return " or ".join(name for name, _ in found.most_common(_LINES_SHOWN))
