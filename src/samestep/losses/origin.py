"""Where in the user's code a term was made, and in which turn of a loop."""

import dis
import numbers
import os
import sys
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from samestep.errors import line_of

Place = tuple[str, int | None, int | None]
"""A file's name, a line and a column."""


class Origin(NamedTuple):
    calls: tuple[Place, ...] = ()
    """From the term's constructor out to the loss function, so that a helper's callers differ."""
    turn: tuple[tuple[str, Any], ...] = ()
    """The variables of the loops around those calls, as far as they can label a turn."""

    def line(self) -> str:
        return line_of(*self.calls[0][:2]) if self.calls else "the loss"

    def __str__(self) -> str:
        turn = ", ".join(f"{name}={value!r}" for name, value in self.turn)
        return f"{self.line()} with {turn}" if turn else self.line()


def origin_of_caller(count: Any = None) -> Origin:
    """Call it from a term's constructor. A loop over counts is no loop over other terms."""
    calls: list[Place] = []
    turn: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe(2)
    is_continued = False
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "samestep":
            break
        if package != "torch":
            place, variables = _site(frame.f_code, frame.f_lasti)
            # torch.compile goes on after a graph break in a function of its own.
            calls += [] if is_continued else [place]
            is_continued = frame.f_code.co_name.startswith("torch_dynamo_resume")
            for name in variables:
                value = frame.f_locals.get(name)
                if value is not count and (label := _label(value)) is not None:
                    turn.append((name, label))
        frame = frame.f_back
    return Origin(tuple(calls), tuple(turn))


def _label(value: Any) -> Any:
    """A task's number or name. A float or a tensor of many numbers is more likely a result."""
    if isinstance(value, Tensor):
        if value.ndim or value.requires_grad:
            return None
        value = value.item()
    if isinstance(value, str):
        return str(value)
    is_whole = isinstance(value, numbers.Real) and value % 1 == 0
    return int(value) if is_whole else None


@lru_cache(maxsize=4096)
def _site(code: CodeType, offset: int) -> tuple[Place, tuple[str, ...]]:
    line, _, column, _ = next(islice(code.co_positions(), offset // 2, None))
    instructions = list(dis.get_instructions(code))
    variables = [
        name
        for index, each in enumerate(instructions)
        if each.opname == "FOR_ITER" and each.offset < offset < each.argval
        for name in _targets(instructions[index + 1 :])
    ]
    return (os.path.basename(code.co_filename), line, column), tuple(variables)


def _targets(body: list[dis.Instruction]) -> list[str]:
    """The variables that a `for` assigns, given the instructions that follow it."""
    names: list[str] = []
    expected = 1
    for each in body:
        if len(names) >= expected:
            break
        if each.opname == "UNPACK_SEQUENCE":
            expected += each.argval - 1
        elif each.opname in ("STORE_FAST", "STORE_DEREF", "STORE_NAME"):
            names.append(each.argval)
        elif each.opname.startswith("STORE_FAST_"):  # Python 3.13 fuses two instructions.
            names += each.argval[: each.opname.count("STORE")]
        elif each.opname != "EXTENDED_ARG":
            break
    return names
