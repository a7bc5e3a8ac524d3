"""Where the samples of a packed micro-batch lie in its rows."""

from typing import NamedTuple, Self

import numpy as np

from samestep.arguments import Integers


class Placement(NamedTuple):
    """Samples follow each other, row by row. What is left of a row is filling."""

    lengths: Integers
    starts: Integers
    """Of each sample, with the rows laid end to end."""
    rows: int
    width: int

    @classmethod
    def in_one_row(cls, lengths: Integers) -> Self:
        ends = np.cumsum(lengths)
        return cls(lengths, ends - lengths, 1, int(ends[-1]))

    def owners(self) -> tuple[Integers, Integers]:
        """Each slot's sample, and its place in it. Filling prolongs the sample before it."""
        slots = np.arange(self.rows * self.width).reshape(self.rows, self.width)
        sizes = np.diff(self.starts, append=slots.size)
        samples = np.repeat(np.arange(len(sizes)), sizes).reshape(slots.shape)
        return samples, slots - self.starts[samples]
