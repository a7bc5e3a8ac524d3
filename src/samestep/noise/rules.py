"""Which elements of a draw belong to which sample, and where they lie within it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from samestep.arguments import Integers
from samestep.rng.keys import Keys, Purpose, key

Shape = tuple[int, ...]


class Site(NamedTuple):
    """A place that draws. It is equal in all processes."""

    module: int
    """A key of the innermost one that is running; with none, the `Purpose` of the draw."""
    ordinal: int
    """Among the call stacks that have drawn in that module, in this pass."""
    lines: int
    """A digest of the stack, up to the module's parent."""
    ndim: int


class Tie(Enum):
    SHARED = auto()
    """No sample axis: one draw for the whole step."""
    AXIS = auto()
    """An axis is `factor` x samples x anything."""
    INNER = auto()
    """An axis is anything x samples x `factor`."""
    PACKED = auto()
    """Along some axes the samples follow each other, each `factor` longer than its length."""
    LOOP = auto()
    """The site is called `calls` times for each sample in turn."""
    ALONE = auto()
    """The loss takes one sample at a time."""
    NONE = auto()


class Rule(NamedTuple):
    """How a site's draws are tied to samples. Axes count from the end, as in broadcasting."""

    tie: Tie
    axes: tuple[int, ...] = ()
    """Those that hold the samples."""
    factor: int = 1
    calls: int | None = None
    """How often a pass draws, if that is known not to vary."""
    sizes: Shape = ()
    """One sample's share of the shape, with -1 where that varies."""
    from_end: frozenset[int] = frozenset()
    """The axes that are padded at their start, and so are counted backwards."""
    is_fused: bool = False
    """Whether an attention kernel may be called for each sample."""
    problem: str = ""
    line: str = ""
    """Where the problem is, for a site that stands for many."""
    mixes: bool = False

    @property
    def ragged(self) -> frozenset[int]:
        return frozenset(n for n, size in enumerate(self.sizes, -len(self.sizes)) if size < 0)

    def share(self, shape: Shape, rows: int) -> Shape:
        sizes = list(shape)
        for axis in self.axes:
            sizes[axis] //= rows
        return tuple(sizes)

    def covers(self, shape: Shape, rows: int) -> bool:
        """Whether it was learned on shapes like this one."""
        pairs = zip(self.sizes, self.share(shape, rows), strict=True)
        return all(known in (-1, size) for known, size in pairs)

    def divides(self, shape: Shape, rows: int, lengths: Integers | None) -> bool:
        """Whether that shape can be dealt out to the rows."""
        if self.tie is Tie.PACKED:
            total = -1 if lengths is None else int(lengths.sum()) + rows * self.factor
            return all(shape[axis] == total for axis in self.axes)
        if self.tie is Tie.ALONE:
            return rows == 1
        return not any(shape[axis] % (rows * self.factor) for axis in self.axes)

    def counters(self, shape: Shape, samples: Keys, lengths: Integers | None) -> list[Keys]:
        """A vector for each axis. An element's counter is the sum of its entries in them."""
        vectors = []
        for axis, size in enumerate(shape or (1,), -max(1, len(shape))):
            row, outer, inner = self._coordinates(axis, size, len(samples), lengths)
            vector = inner.astype(np.uint64) * _weight(axis, 0)
            if outer is not None:
                vector += outer.astype(np.uint64) * _weight(axis, 1)
            vectors.append(vector + samples[row] if axis in self.axes[:1] else vector)
        if self.tie in (Tie.LOOP, Tie.ALONE):
            vectors[0] += samples[0]
        return vectors

    def _coordinates(
        self, axis: int, size: int, rows: int, lengths: Integers | None
    ) -> tuple[Integers | None, Integers | None, Integers]:
        index, is_backwards = np.arange(size), axis in self.from_end
        if axis not in self.axes:
            return None, None, index[::-1] if is_backwards else index
        if self.tie is Tie.PACKED:
            assert lengths is not None
            sizes = lengths + self.factor
            row = np.repeat(np.arange(rows), sizes)
            return row, None, index - (np.cumsum(sizes) - sizes)[row]
        free = size // (rows * self.factor)
        if self.tie is Tie.INNER:
            outer, row, inner = np.unravel_index(index, (free, rows, self.factor))
            return row, free - 1 - outer if is_backwards else outer, inner
        outer, row, inner = np.unravel_index(index, (self.factor, rows, free))
        return row, outer, free - 1 - inner if is_backwards else inner


@cache
def _weight(axis: int, part: int) -> np.uint64:
    return np.uint64(key(Purpose.NOISE, axis, part) | 1)


class Call(NamedTuple):
    """One draw of a pass."""

    site: Site
    stack: int
    """A digest of the whole call stack."""
    nth: int
    """How often that stack has drawn before."""
    line: str


def host_site(purpose: int, update: int) -> Site:
    """Stands for all that `random` and NumPy draw in `collate`, or in one update's loss."""
    return Site(purpose, update, 0, -1)


def kernel_site(update: int) -> Site:
    """Stands for all that kernels draw by themselves."""
    return Site(Purpose.MODEL, update, 0, -2)


@dataclass
class Rules:
    """All that a run has learned of its draws."""

    by_site: dict[Site, Rule] = field(default_factory=dict)
    compiled: dict[int, list[Call] | None] = field(default_factory=dict)
    """Compiled code has no stack, so for each entry to it, the calls that it made uncompiled.

    None if it does not repeat them.
    """

    def of_collate(self) -> dict[Site, Rule]:
        return {site: rule for site, rule in self.by_site.items() if site.module == Purpose.COLLATE}
