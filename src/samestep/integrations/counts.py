"""The user's `count`, and what autograd shows of the loss's real denominator."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor

from samestep.errors import InputError, warn

Count = Callable[[Any], Any]

_MEAN_REDUCTION, _SUM_REDUCTION = 1, 2
_ADDING = ("Add", "Sub", "Neg", "ToCopy", "Clone")
_MOST_TERMS = 16
_LOSSES_TAKEN_APART = 64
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
    """Holds `count` against the denominators that autograd has kept, so it needs no extra pass.

    A count in constant proportion to a denominator weighs the micro-batches rightly too.
    """

    def __init__(self) -> None:
        self._first: dict[Any, tuple[float, float]] = {}
        self._left = _LOSSES_TAKEN_APART

    def __call__(self, loss: Tensor, count: float) -> bool:
        """Whether the loss is a plain cross-entropy, for which a wrong `count` is sure to raise."""
        node: Any = loss.grad_fn
        if getattr(node, "_saved_reduction", None) == _SUM_REDUCTION:
            raise InputError(
                'The loss has `reduction="sum"`, but it is weighted as a mean, so the gradient '
                "would depend on the layout. Return the mean."
            )
        if not hasattr(node, "_raw_saved_total_weight") or node._saved_reduction != _MEAN_REDUCTION:
            if self._left and count and node is not None:
                self._left -= 1
                self._take_apart(loss, count)
            return False
        used = float(node._saved_total_weight)
        if (used or count) and not (used and count and self._agree("plain", used, count, loss)):
            raise InputError(
                f"The loss of a micro-batch is a mean over {used:,.6g} targets (or their class "
                f"weights), but its `count` is {count:,.6g}, so the gradient would depend on the "
                f"layout. {_PASS_COUNT}"
            )
        return True

    def _agree(self, term: Any, used: float, count: float, loss: Tensor) -> bool:
        first_used, first_count = self._first.setdefault(term, (used, count))
        tolerance = _RATIO_TOLERANCE[loss.dtype.itemsize]
        return math.isclose(used * first_count, count * first_used, rel_tol=tolerance)

    def _take_apart(self, loss: Tensor, count: float) -> None:
        """Only warns: a factor that the user multiplies by may make up for a denominator."""
        terms = list(islice(_terms(loss.grad_fn), _MOST_TERMS))
        means = [used for node, _ in terms if (used := _denominator(node)) is not None]
        if not means and any(_is_sum(node) and not is_scaled for node, is_scaled in terms):
            self._left = 0
            warn(
                "The loss looks like a sum over the micro-batch, but it is weighted as a mean, so "
                "the gradient depends on the layout. Divide it by the batch's samples or `count`."
            )
        for place, used in enumerate(means):
            term = (place, len(means))
            agrees = not used or self._agree(term, used, count, loss)
            # A denominator that never changes may be that of a penalty on the weights.
            if not agrees and used != self._first[term][0]:
                self._left = 0
                first_used, first_count = self._first[term]
                warn(
                    f"A term of the loss divided by {first_used:,.6g} when `count` was "
                    f"{first_count:,.6g}, and by {used:,.6g} when it was {count:,.6g}, so its "
                    f"gradient depends on the layout. {_PASS_COUNT} A mean that includes padding "
                    "needs a mask, and terms with different denominators need `samestep.Run`."
                )
                return


def _operation(node: Any) -> str:
    name: str = node.name()
    return name.partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _terms(root: Any) -> Iterator[tuple[Any, bool]]:
    """The nodes that a loss adds up, and whether each is multiplied by a constant."""
    waiting = [(root, False)]
    while waiting:
        node, is_scaled = waiting.pop()
        inputs = _inputs(node)
        scales = _operation(node) == "Mul" and len(inputs) == 1
        of_one_number = _operation(node) == "Mean" and node._saved_self_sym_sizes == ()
        if scales or of_one_number or _operation(node) in _ADDING:
            waiting += [(each, is_scaled or scales) for each in inputs]
        else:
            yield node, is_scaled


def _is_sum(node: Any) -> bool:
    reduction = getattr(node, "_saved_reduction", None)
    return reduction == _SUM_REDUCTION or _operation(node) == "Sum"


def _denominator(node: Any) -> float | None:
    """What a term divides by, if it is a mean of a known kind."""
    if getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION:
        if hasattr(node, "_raw_saved_total_weight"):
            return float(node._saved_total_weight)
        return node._saved_self.numel() if hasattr(node, "_raw_saved_self") else None
    if _operation(node) == "Mean":
        return float(node._saved_self_sym_numel)
    if _operation(node) == "Div" and _inputs(node) == [numerator := node.next_functions[0][0]]:
        parts = islice(_terms(numerator), _MOST_TERMS)
        if all(_is_sum(part) for part, _ in parts):
            return float(node._saved_other)
    return None
