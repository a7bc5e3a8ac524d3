"""What the shape of running code says: which test led to a call, and whether a loop was left."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType

Place = tuple[CodeType, int]
"""A function, and the offset of the instruction that it is running."""

_ENDS = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


@functools.lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(1024)
def _reaches(code: CodeType, start: int, goal: int, avoid: int = -1) -> bool:
    instructions = _instructions(code)
    index_of = {instruction.offset: index for index, instruction in enumerate(instructions)}
    first, last = (max(i for at, i in index_of.items() if at <= each) for each in (start, goal))
    seen, waiting = {index_of.get(avoid)}, [first]
    while waiting:
        index = waiting.pop()
        following = []
        # From a `raise`, the question is where the code would have gone without it.
        raised = index == first and instructions[index].opname == "RAISE_VARARGS"
        if raised or not instructions[index].opname.startswith(_ENDS):
            following.append(index + 1)
        if instructions[index].opcode in dis.hasjrel:
            following.append(index_of[instructions[index].argval])
        if last in following:
            return True
        waiting += [i for i in following if i not in seen and i < len(instructions)]
        seen.update(following)
    return False


def can_return(now: Sequence[Place], earlier: Sequence[Place]) -> bool:
    """Whether a loop could lead from one stack back to an earlier one. Both start outermost."""
    for (code, offset), (old_code, old_offset) in zip(now, earlier, strict=False):
        if code is not old_code:
            return False
        loops = ((i.offset, i.argval) for i in _instructions(code) if i.opname == "FOR_ITER")
        shared = any(start < offset < end and start < old_offset < end for start, end in loops)
        if shared or _reaches(code, offset, old_offset):
            return True
        if offset != old_offset:
            return False
    return False


@functools.lru_cache(1024)
def remainder_test(code: CodeType, offset: int) -> int | None:
    """The line of the nearest `if ... % ...` that decides whether this instruction runs."""
    instructions = _instructions(code)
    lines: list[int | None] = [i.positions.lineno if i.positions else None for i in instructions]
    remainders = {line for i, line in zip(instructions, lines, strict=True) if i.argrepr == "%"}
    for jump, line in zip(instructions[::-1], lines[::-1], strict=True):
        if jump.offset < offset and line in remainders and jump.opname.startswith("POP_JUMP"):
            # Without going round the loop, one branch leads to the instruction and one may not.
            heads = [
                i.argval
                for i in instructions
                if i.opname == "JUMP_BACKWARD" and i.argval <= jump.offset < i.offset
            ]
            head = max(heads, default=-1)
            following = next(i.offset for i in instructions if i.offset > jump.offset)
            ways = {
                start != head and _reaches(code, start, offset, head)
                for start in (following, jump.argval)
            }
            if len(ways) == 2 or (ways == {True} and jump.argval <= offset and _is_or(code, jump)):
                return line
    return None


def _is_or(code: CodeType, jump: dis.Instruction) -> bool:
    """Whether a jump skips only the rest of its own condition."""
    skipped = [i for i in _instructions(code) if jump.offset < i.offset < jump.argval]
    return bool(skipped) and any(i.opname.startswith("POP_JUMP") for i in skipped[-2:])


@functools.lru_cache(1024)
def enclosing_loop(code: CodeType, offset: int) -> int | None:
    """The line of the innermost `for` around an instruction."""
    loops = [i for i in _instructions(code) if i.opname == "FOR_ITER"]
    around = [i.positions for i in loops if i.offset < offset < i.argval]
    return around[-1].lineno if around and around[-1] else None
