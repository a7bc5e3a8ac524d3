"""The user's `count`, and what autograd shows of the loss's real denominator."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.engine.findings import WRONG_COUNT
from samestep.errors import InputError
from samestep.losses.terms import Check

Count = Callable[[Any], Any]
Counted = Tensor | float
"""A count; a tensor only on a device, where it stays until the step's numbers are read."""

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


def counted(count: Count, batch: Any) -> Counted:
    """What the user's `count` says of a batch. `CountCheck` judges one that is on a device."""
    returned = count(batch)
    if isinstance(returned, Tensor) and not returned.is_cpu and returned.numel() == 1:
        return returned.detach().reshape(()).clone()  # It may be reused.
    return as_number(returned)


def as_number(returned: Any) -> float:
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


def now_or_later(test: Callable[..., Any], *values: Counted) -> list[Check]:
    """Call `test`, unless that would wait for a device."""
    if all(not isinstance(value, Tensor) or value.is_cpu for value in values):
        test(*values)
        return []
    tensors = [v if isinstance(v, Tensor) else torch.tensor(v, device="cpu") for v in values]
    return [Check(tensors, test)]


class CountCheck:
    """Holds `count` against the denominator that a plain cross-entropy has kept for autograd.

    That needs no extra pass, so it covers every step and evaluation, and the audit only a few
    samples. A count in constant proportion to the denominator weighs micro-batches rightly too.
    """

    def __init__(self, accept: Collection[str]) -> None:
        self._is_accepted = WRONG_COUNT in accept
        self._ratio = 0.0
        self.is_sure = False
        """Whether it has met a loss of that kind, for which a wrong `count` is sure to raise."""

    def __call__(self, loss: Tensor, count: Counted, *, is_cut: bool) -> list[Check]:
        """Returns what is left to test once the device's numbers are read."""
        later = now_or_later(as_number, count)
        node: Any = loss.grad_fn
        reduction = getattr(node, "_saved_reduction", None)
        checks = is_cut and not self._is_accepted
        if checks and reduction == _SUM_REDUCTION:
            raise InputError(
                'The loss has a wrong count: it has `reduction="sum"`, but is weighted as a mean, '
                "so the gradient would depend on the layout. Return the mean."
            )
        if hasattr(node, "_raw_saved_total_weight") and reduction == _MEAN_REDUCTION:
            self.is_sure = True
            if checks:
                compare = partial(self._compare, _RATIO_TOLERANCE[loss.dtype.itemsize])
                later += now_or_later(compare, node._saved_total_weight.detach(), count)
        return later

    def _compare(self, tolerance: float, *numbers: Counted) -> None:
        used, count = map(float, numbers)
        if used and count:
            self._ratio = self._ratio or used / count
            if math.isclose(used / count, self._ratio, rel_tol=tolerance):
                return
        if used or count:
            raise InputError(
                f"The loss has a wrong count: that of a micro-batch is a mean over {used:,.6g} "
                f"targets (or their class weights), but its `count` is {count:,.6g}, so the "
                f"gradient would depend on the layout. {_PASS_COUNT}"
            )
