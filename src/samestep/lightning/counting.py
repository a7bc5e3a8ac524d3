"""What a micro-batch's mean loss divides by."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from samestep.data.batches import map_leaves
from samestep.data.pack import IGNORED
from samestep.integrations.counts import Count, CountCheck, Counted, counted
from samestep.lightning.loaders import Notify

_BATCHES_SEARCHED = 8


def loss_of(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


class Counter:
    """The user's `count`, or else the samples, held against what can be seen of the loss."""

    def __init__(self, count: Count | None, accept: Collection[str], notify: Notify) -> None:
        self.is_given = count is not None
        self._count = count
        self._notify = notify
        self.verify = CountCheck(accept)
        self._searched = 0
        self.differs_from_terms = False
        """Whether a training loss has counted other things than samples, with no `count`."""

    def __call__(self, batch: Any, rows: int) -> Counted:
        return rows if self._count is None else counted(self._count, batch)

    def note_plain_loss(self, batch: Any) -> None:
        """Call it for a batch whose loss is no term, and so is weighted by this count."""
        if self._count is None and self._searched < _BATCHES_SEARCHED:
            self._searched += 1
            map_leaves(batch, self._look_for_masks)

    def note_denominators(self, counts: Iterable[float], rows: int) -> None:
        """Those of a whole step of `rows` samples."""
        self.differs_from_terms |= not self.is_given and any(count % rows for count in counts)

    def _look_for_masks(self, leaf: Any) -> Any:
        is_labels = isinstance(leaf, Tensor) and not leaf.is_floating_point() and leaf.itemsize > 1
        if is_labels and (leaf == IGNORED).any():
            self._notify(
                "A batch holds labels of -100, but with no `count` the loss is taken to be a mean "
                "over samples. Pass `count`, a function of a batch that gives what the loss "
                "divides by, such as `(labels != -100).sum()`, or `len(labels)` to confirm."
            )
        return leaf
