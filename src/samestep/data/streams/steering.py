"""Which of a function's names can decide its records, by its source. What it only logs cannot."""

import ast
import linecache
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from samestep.data.streams.uses import WRITE, uses_in

_LOGGING = {"print", "debug", "info", "warning", "warn", "error", "log"}
_LOGGING |= {"set_description", "set_postfix", "refresh", "close"}
_TESTS = ast.And | ast.Or | ast.Not | ast.Mod | ast.FloorDiv | ast.BitAnd


class Steering(NamedTuple):
    """Of variables and attributes alike."""

    used: frozenset[str] = frozenset()
    tested: frozenset[str] = frozenset()
    """As the `n` of `if n` or `n % 100`, but not of `start + n`, which is often the position."""
    carried: frozenset[str] = frozenset()
    """Variables that begin as a constant, and that a loop assigns again."""

    def joined(self, other: "Steering") -> "Steering":
        return Steering(*map(frozenset.union, self, other))


@cache
def steering_in(code: CodeType) -> Steering:
    read = uses_in(code).read
    if (function := _source_of(code)) is None:
        return Steering(read, read, frozenset(code.co_varnames))
    nodes = list(_without_logging(function, read))
    written = [node.value.func.value for node in nodes if _method(node) in WRITE]
    items = [node for node in nodes if isinstance(node, ast.Subscript)]
    written += [node.value for node in items if isinstance(node.ctx, ast.Store)]
    tests = [node.test for node in nodes if hasattr(node, "test")]
    tests += [test for node in nodes for test in getattr(node, "ifs", ())]
    tests += [node for node in nodes if isinstance(node, ast.Compare)]
    tests += [node for node in nodes if isinstance(getattr(node, "op", None), _TESTS)]
    used = _names((node for node in nodes if node not in written), ast.Load)
    tested = _names((each for test in tests for each in ast.walk(test)), ast.Load)
    return Steering(frozenset(used), frozenset(tested), _carried(nodes))


def _carried(nodes: list[Any]) -> frozenset[str]:
    """One that begins as anything else has most often been given the loaded position."""
    is_constant: dict[str, bool] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                parts = getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value])
                for own, value in zip(*parts, strict=False):
                    if isinstance(own, ast.Name):
                        inside = _names(ast.walk(value), ast.Load).keys()
                        is_constant.setdefault(own.id, inside <= {"float", "math", "inf"})
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
    in_loops = _names((each for loop in loops for each in ast.walk(loop)), ast.Store)
    stores = _names(nodes, ast.Store)
    return frozenset(name for name in in_loops if is_constant.get(name) and stores[name] > 1)


def _source_of(code: CodeType) -> ast.FunctionDef | None:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first == code.co_firstlineno:
                    return node
    return None


def _without_logging(node: ast.AST, read: Collection[str]) -> Iterator[Any]:
    if not _only_logs(node, read):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _without_logging(child, read)


def _only_logs(node: Any, read: Collection[str]) -> bool:
    if isinstance(node, ast.If):
        return all(_only_logs(each, read) for each in node.body + node.orelse)
    if (method := _method(node)) == "append":  # To a list that nothing reads.
        owner = node.value.func.value
        return isinstance(owner, ast.Name) and owner.id not in read
    return method in _LOGGING or _method(node, "id") == "print"


def _method(node: Any, field: str = "attr") -> str | None:
    """What a statement calls, if it is only a call."""
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return getattr(node.value.func, field, None) if is_call else None


def _names(nodes: Iterable[Any], context: type) -> Counter[str]:
    named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return Counter(
        node.id if isinstance(node, ast.Name) else node.attr
        for node in named
        if isinstance(node.ctx, context)
    )
