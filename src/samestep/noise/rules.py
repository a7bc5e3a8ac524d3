"""Which elements of a draw belong to which sample, and where they lie within it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.arguments import Integers
from samestep.noise.placement import Placement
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
    PLACED = auto()
    """As `pack` laid them out. Some axes run along its rows, and `row_axis` across them."""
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
    row_axis: int | None = None
    """It is `pack`'s rows x `factor`. With none, the rows lie end to end."""
    trimmed: int = 0
    """How many slots of each row the draw lacks, as after a shift by one token."""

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

    @property
    def is_packed(self) -> bool:
        return self.tie in (Tie.PACKED, Tie.PLACED)

    def divides(self, shape: Shape, rows: int, placement: Placement | None) -> bool:
        """Whether that shape can be dealt out to the samples."""
        if self.is_packed:
            if placement is None:
                return False
            width = placement.width - self.trimmed
            if self.row_axis is None:
                return all(shape[axis] == placement.rows * width for axis in self.axes)
            has_rows = shape[self.row_axis] == placement.rows * self.factor
            return has_rows and all(shape[axis] == width for axis in self.axes)
        if self.tie is Tie.ALONE:
            return rows == 1
        return not any(shape[axis] % (rows * self.factor) for axis in self.axes)

    def counters(self, shape: Shape, samples: Keys, placement: Placement | None) -> list[Keys]:
        """A vector for each axis. An element's counter is the sum of its entries in them."""
        if self.is_packed:
            assert placement is not None
            return self._packed_counters(shape, samples, placement)
        vectors = []
        for axis, size in enumerate(shape or (1,), -max(1, len(shape))):
            row, outer, inner = self._coordinates(axis, size, len(samples))
            vector = inner.astype(np.uint64) * _weight(axis, 0)
            if outer is not None:
                vector += outer.astype(np.uint64) * _weight(axis, 1)
            vectors.append(vector + samples[row] if axis in self.axes[:1] else vector)
        if self.tie in (Tie.LOOP, Tie.ALONE):
            vectors[0] += samples[0]
        return vectors

    def _packed_counters(self, shape: Shape, samples: Keys, placement: Placement) -> list[Keys]:
        """Those that each sample has in a padded batch. The samples' keys come first, apart."""
        owners, places = (each[:, : placement.width - self.trimmed] for each in placement.owners())

        def along(axis: int, values: NDArray[Any]) -> Keys:
            sizes, values = [1] * len(shape), values.astype(np.uint64)
            if self.row_axis is not None:
                values = values.repeat(self.factor, 0)
                sizes[self.row_axis] = len(values)
                values = values.T if axis < self.row_axis else values
            sizes[axis] = shape[axis]
            return np.ascontiguousarray(values).reshape(sizes)

        vectors = [along(self.axes[0], samples[owners])]
        for axis, size in enumerate(shape, -len(shape)):
            if axis in self.axes:
                own = along(axis, places)
            else:
                period = self.factor if axis == self.row_axis else size
                own = (np.arange(size) % period).astype(np.uint64)
            vectors.append(own * _weight(axis, 0))
        return vectors if len(shape) > 1 else [vectors[0] + vectors[1]]

    def _coordinates(
        self, axis: int, size: int, rows: int
    ) -> tuple[Integers | None, Integers | None, Integers]:
        index, is_backwards = np.arange(size), axis in self.from_end
        if axis not in self.axes:
            return None, None, index[::-1] if is_backwards else index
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
