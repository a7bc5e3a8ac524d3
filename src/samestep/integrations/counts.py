"""The user's `count`, and what autograd shows of the loss's real denominator."""

import math
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from samestep.engine.findings import WRONG_COUNT
from samestep.errors import InputError

Count = Callable[[Any], Any]

_MEAN_REDUCTION, _SUM_REDUCTION = 1, 2
# The sum of class weights is kept in the loss's own type, which may have 8 bits of precision.
_RATIO_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-4}
_PASS_COUNT = (
    "Pass `count`, a function of a batch that gives what the loss divides by: "
    "`(labels != -100).sum()`, or `weights[labels[labels != -100]].sum()` with class weights, and "
    "of `labels[:, 1:]` if the model shifts them."
)


def require_count(count: object) -> None:
    if count is not None and not callable(count):
        raise InputError(f"`count` is {count!r:.60}. Pass a function of a batch.")


def counted(count: Count, batch: Any) -> float:
    """What the user's `count` says of a batch."""
    returned = count(batch)
    try:
        number = float(returned)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(
            f"`count` returned {returned!r:.60}. Return one number of 0 or more: what the loss "
            "of this batch divides by, such as `(labels != -100).sum()`."
        )
    return number


class CountCheck:
    """Holds `count` against the denominator that a plain cross-entropy has kept for autograd.

    That needs no extra pass, so it covers every step and evaluation, and the audit only a few
    samples. A count in constant proportion to the denominator weighs micro-batches rightly too.
    """

    def __init__(self, accept: Collection[str]) -> None:
        self._is_accepted = WRONG_COUNT in accept
        self._ratio = 0.0

    def __call__(self, loss: Tensor, count: float, *, is_cut: bool) -> bool:
        """Whether the loss is of that kind, for which a wrong `count` is sure to raise."""
        node: Any = loss.grad_fn
        reduction, checks = (
            getattr(node, "_saved_reduction", None),
            is_cut and not self._is_accepted,
        )
        if checks and reduction == _SUM_REDUCTION:
            raise InputError(
                'The loss has a wrong count: it has `reduction="sum"`, but is weighted as a mean, '
                "so the gradient would depend on the layout. Return the mean."
            )
        if not hasattr(node, "_raw_saved_total_weight") or reduction != _MEAN_REDUCTION:
            return False
        used = float(node._saved_total_weight) if checks else 0.0
        if (
            checks
            and (used or count)
            and not (used and count and self._is_in_proportion(used, count, loss))
        ):
            raise InputError(
                f"The loss has a wrong count: that of a micro-batch is a mean over {used:,.6g} "
                f"targets (or their class weights), but its `count` is {count:,.6g}, so the "
                f"gradient would depend on the layout. {_PASS_COUNT}"
            )
        return True

    def _is_in_proportion(self, used: float, count: float, loss: Tensor) -> bool:
        self._ratio = self._ratio or used / count
        tolerance = _RATIO_TOLERANCE[loss.dtype.itemsize]
        return math.isclose(used / count, self._ratio, rel_tol=tolerance)
