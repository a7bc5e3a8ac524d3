"""What a function does with each name that it mentions, by its bytecode.

A name is changed where its expression begins at the same column as an assignment to an item, an
augmented assignment or a call of a method such as `add`. So a tally is changed, but never read.
"""

import dis
import inspect
from functools import cache
from types import CodeType
from typing import NamedTuple

WRITE = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "remove", "update"}
_WRITE_AND_READ = {"pop", "popitem", "popleft", "setdefault"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_LOADS = {"LOAD_GLOBAL", "LOAD_DEREF", *_ATTRIBUTES}
_ITEMS = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}


class Uses(NamedTuple):
    """Of variables and attributes alike."""

    read: frozenset[str] = frozenset()
    changed: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    globals: frozenset[str] = frozenset()
    varied: frozenset[str] = frozenset()
    """Local variables that are changed, or that a `for` assigns."""
    cleared: frozenset[str] = frozenset()

    def joined(self, other: "Uses") -> "Uses":
        return Uses(*map(frozenset.union, self, other))


@cache
def uses_in(code: CodeType, outside: frozenset[str] | None = None) -> Uses:
    """`outside` are the variables of enclosing functions that outlive a call of the outermost."""
    outside = frozenset(code.co_freevars) if outside is None else outside - set(code.co_cellvars)
    parameters = inspect.getargs(code).args
    instructions = list(dis.get_instructions(code))
    writes = {_start(each) for each in instructions if _writes(each)}
    both = {_start(each) for each in instructions if _calls(each, _WRITE_AND_READ)}
    clears = {_start(each) for each in instructions if _calls(each, {"clear"})}
    read, changed, assigned, named = set(), set(), set(), set()
    varied, cleared = _loop_variables(instructions), set()
    for each in instructions:
        kind, name, start = each.opname, each.argval, _start(each)
        if kind in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            named.add(name)
        if kind in ("STORE_GLOBAL", "STORE_ATTR") or (kind == "STORE_DEREF" and name in outside):
            assigned.add(name)
        elif kind in _LOADS or "LOAD_FAST" in kind:
            # Newer Pythons load two variables at once, and give only the first one's place.
            names = _names(each)
            if start in clears:
                cleared.add(names[0])
            if start in writes or start in both:
                own, names = names[0], names if start in both else names[1:]
                if kind in _LOADS or own in parameters:
                    changed.add(own)
                else:
                    varied.add(own)
            read.update(names)
    uses = Uses(*map(frozenset, (read, changed, assigned, named, varied, cleared)))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            uses = uses.joined(uses_in(constant, outside))
    return uses


@cache
def has_opcode(code: CodeType, *names: str) -> bool:
    return any(each.opname in names for each in dis.get_instructions(code))


def _loop_variables(instructions: list[dis.Instruction]) -> set[str]:
    """The first of each `for`, which under `enumerate` is a count."""
    found, is_due = set(), False
    for each in instructions:
        if is_due and each.opname.startswith("STORE_FAST"):
            found.add(_names(each)[0])
        is_due = each.opname == "FOR_ITER" or (is_due and each.opname == "UNPACK_SEQUENCE")
    return found


def _names(instruction: dis.Instruction) -> list[str]:
    name = instruction.argval
    return list(name) if isinstance(name, tuple) else [name]


def _start(instruction: dis.Instruction) -> object:
    place = instruction.positions
    if place is None or place.col_offset is None:
        return instruction.offset
    return place.lineno, place.col_offset


def _calls(instruction: dis.Instruction, methods: set[str]) -> bool:
    return instruction.opname in _ATTRIBUTES and instruction.argval in methods


def _writes(instruction: dis.Instruction) -> bool:
    is_augmented = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    return is_augmented or instruction.opname in _ITEMS or _calls(instruction, WRITE)
