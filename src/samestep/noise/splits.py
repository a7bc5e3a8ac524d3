"""Where a rank's part of a draw lies in the whole, under tensor parallelism."""

from collections.abc import Sequence
from typing import NamedTuple

from samestep.errors import InputError, users_line
from samestep.noise.rules import Shape
from samestep.rng.keys import Keys


class Window(NamedTuple):
    axis: int
    start: int
    stop: int

    def on(self, vectors: list[Keys], whole: Shape) -> list[Keys]:
        """This part of a draw's counters, whose last entries stand for the axes of `whole`."""
        own = (*[slice(None)] * self.axis, slice(self.start, self.stop))
        parts = []
        for axis, each in enumerate(vectors, len(whole) - len(vectors)):
            if each.ndim > 1:
                parts.append(each[own].copy() if each.shape[self.axis] > 1 else each)
            else:
                parts.append(each[own[-1]] if axis == self.axis else each)
        return parts


class Split(NamedTuple):
    """How the latest activation that a parallel style handled is split."""

    whole: Shape
    own: Shape
    axis: int
    part: int
    parts: int

    @classmethod
    def of(cls, whole: Sequence[int], own: Sequence[int], part: int, parts: int) -> "Split | None":
        axes = [n for n, (all_, size) in enumerate(zip(whole, own, strict=False)) if size < all_]
        is_split = len(axes) == 1 and len(whole) == len(own)
        return cls(tuple(whole), tuple(own), axes[0], part, parts) if is_split else None

    def widened(self, shape: Shape) -> tuple[Shape, Window | None]:
        """The shape that one process would draw, and this rank's window on it."""
        if set(shape) <= {1}:
            return shape, None
        if shape == self.own:
            start = self.part * -(-self.whole[self.axis] // self.parts)
            return self.whole, Window(self.axis, start, start + shape[self.axis])
        if self._is_attention(shape):
            heads = shape[1]
            window = Window(1, self.part * heads, (self.part + 1) * heads)
            return (shape[0], heads * self.parts, *shape[2:]), window
        raise InputError(
            f"Noise of shape {shape} is drawn ({users_line()}) where tensor parallelism has split "
            f"the activations into {self.own}, so it is unclear which part of it is this rank's. "
            'Move it to where the activations are replicated, or pass `noise="micro_batch"`, '
            "which gives every part the same numbers and so follows the mesh."
        )

    def _is_attention(self, shape: Shape) -> bool:
        """Whether it is samples x heads x queries x keys, after projections of split width."""
        if (len(shape), len(self.own), self.axis) != (4, 3, 2):
            return False
        rows, length, width = self.own
        is_even = width * self.parts == self.whole[2]
        return is_even and shape[0] == rows and length in shape[2:]
