"""The draws of an evaluation, whose function may keep what it sees and so gets no trial passes."""

from samestep.arguments import Integers
from samestep.errors import warn
from samestep.noise import kernels
from samestep.noise.draws import Draws, Keyed, Rows
from samestep.noise.rules import Call, Rule, Rules, Shape, Tie
from samestep.noise.stack import Place
from samestep.rng.keys import Purpose


def evaluation_rows(seed: int, part: Purpose, indices: Integers) -> Rows:
    return Rows(seed, Purpose.EVALUATION, part, 0, indices, None)


class Evaluated(Draws):
    """Takes a first axis of the batch's size for the samples, and keys it by dataset index."""

    def __init__(self, rows: Rows) -> None:
        kernels.install()
        super().__init__(Rules(), rows)

    def _call(self, place: Place, shape: Shape, kind: str) -> Call:
        assert self._state is not None
        return self._state.count(place, len(shape))

    def _apply(self, call: Call, shape: Shape) -> Keyed | None:
        # A coin for the batch, such as LayerDrop's, falls once for the whole evaluation.
        is_coin = not shape or (set(shape) == {1} and self._size > 1)
        if is_coin and self.rows.step != Purpose.COLLATE:
            return self._key(call, Rule(Tie.SHARED), shape)
        if self._size == 1:
            return self._key(call, Rule(Tie.ALONE), shape)
        if shape[:1] == (self._size,):
            return self._key(call, Rule(Tie.AXIS, (-len(shape),)), shape)
        warn(
            f"An evaluation draws noise whose first axis is not the samples ({call.line}), so its "
            "values follow the layout. Evaluate one sample at a time to fix them."
        )
        return None
