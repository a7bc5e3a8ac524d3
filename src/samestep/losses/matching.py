"""The one rule that says which parts of a term belong together across micro-batches.

Means are matched by name. Those without one are matched by their order, which is safe only if
every micro-batch makes them at the same places and in the same turns of a loop. A `Sum` has no
denominator, so it needs no match.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from samestep.errors import InputError
from samestep.losses.origin import Origin
from samestep.losses.terms import Part, Term, offset_of, parts_of

Key = str | int
"""A mean's name, or its place among those with none. Sums count down from -1."""

_FIX = (
    'Name each such part, as in `Mean(values, name=f"task {task}")`; or build the same ones every '
    "time, and leave one empty with `where=`."
)


class UnmatchedLoopError(InputError):
    """A loop made other means in different micro-batches."""


class Shape(NamedTuple):
    """What one micro-batch's term is made of."""

    keys: tuple[Key, ...]
    unnamed: tuple[Origin, ...]
    offset: float
    is_lone: bool
    """Whether it never went through `+`, so that it may come from either side of a branch."""


def is_mean(key: Key) -> bool:
    return isinstance(key, str) or key >= 0


def keys_of(parts: Sequence[Part]) -> tuple[Key, ...]:
    keys: list[Key] = []
    means = sums = 0
    for part in parts:
        if part.divisor is None:
            sums += 1
            keys.append(-sums)
        elif part.name is None:
            keys.append(means)
            means += 1
        elif part.name in keys:
            raise InputError(
                f'Two means of one sum are named "{part.name}" ({part.origin}), so they would '
                "share a denominator. Give each a name of its own."
            )
        else:
            keys.append(part.name)
    return tuple(keys)


def shape_of(term: Term) -> Shape:
    parts = parts_of(term)
    unnamed = tuple(p.origin for p in parts if p.name is None and p.divisor is not None)
    return Shape(keys_of(parts), unnamed, offset_of(term), len(parts) == 1 and not parts[0].added)


def matched(name: str, shapes: Collection[Shape]) -> list[Key]:
    """The parts of the whole step's term, in the order in which they are added."""
    longest = max(shapes, key=lambda shape: (len(shape.unnamed), not shape.is_lone))
    if len(shapes) == 1:
        return list(longest.keys)
    for shape in shapes:
        # A reported value has a name of its own, in whichever turn it was made.
        is_looped = _is_other_turn(shape, longest) and (name == "loss" or not shape.is_lone)
        if is_looped or not _lines_up(shape, longest):
            raise (UnmatchedLoopError if is_looped else InputError)(
                f'"{name}" is built from different terms in different micro-batches '
                f"({_describe(shape)}; {_describe(longest)}), so they cannot be matched up. {_FIX}"
            )
    return _merged([shape.keys for shape in shapes])


def _is_other_turn(shape: Shape, longest: Shape) -> bool:
    own, full = shape.unnamed, longest.unnamed
    if any(a.calls == b.calls and a.turn != b.turn for a, b in zip(own, full, strict=False)):
        return True
    return len(own) < len(full) and any(full[len(own)].calls == each.calls for each in own)


def _lines_up(shape: Shape, longest: Shape) -> bool:
    if shape.offset != longest.offset:
        return False
    if shape.is_lone and longest.is_lone:
        return is_mean(shape.keys[0]) == is_mean(longest.keys[0])
    return shape.unnamed == longest.unnamed[: len(shape.unnamed)]


def _merged(orders: list[tuple[Key, ...]]) -> list[Key]:
    """One order that keeps each of the given ones, if there is such; names decide the rest."""
    earlier: dict[Key, set[Key]] = {key: set() for order in orders for key in order}
    for order in orders:
        for first, second in pairwise(order):
            earlier[second].add(first)
    merged: dict[Key, None] = {}
    while left := earlier.keys() - merged.keys():
        merged[min(left, key=lambda key: (not earlier[key].isdisjoint(left), str(key)))] = None
    return list(merged)


def _describe(shape: Shape) -> str:
    parts = [f"a Mean from {origin}" for origin in shape.unnamed] or ["no unnamed Mean"]
    return " + ".join([*parts, str(shape.offset)] if shape.offset else parts)
