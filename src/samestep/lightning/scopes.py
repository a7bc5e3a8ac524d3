"""Keeps a logged metric object to one evaluation loader.

Lightning resets it only after the last loader. So its value would also cover the earlier loaders,
and the training epoch if `training_step` logs the same object.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchmetrics import Metric

from samestep.lightning import compat
from samestep.lightning.metrics import State, can_go_on_merged, load_merged, put_back, states_of


class Scopes:
    """Acts on one evaluation loop until `undo` closes."""

    def __init__(self, trainer: Any, loop: Any, undo: ExitStack) -> None:
        self._loop = loop
        self._training_loop = trainer.fit_loop.epoch_loop
        self._of_training: list[tuple[Metric, list[State]]] = []
        self._of_loaders: dict[int, list[list[State]]] = {}
        compat.wrap(loop, "on_run_start", self._start, undo)
        compat.after_each_loader(loop, self._end_loader, undo)
        compat.wrap(loop, "on_run_end", self._end, undo)

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        """Give the training metrics their states back, for a checkpoint within an evaluation."""
        with ExitStack() as undo:
            for metric, states in self._of_training:
                undo.callback(put_back, metric, states_of(metric))
                put_back(metric, states)
            yield

    def _start(self, stock: Callable[[], None]) -> None:
        stock()
        metrics = compat.logged_metrics(self._training_loop)
        self._of_training = [(metric, states_of(metric)) for metric in metrics]
        self._of_loaders = {}
        for metric in metrics:
            metric.reset()

    def _end_loader(self, is_last: bool) -> None:
        if is_last and not self._of_loaders:
            return
        metrics = compat.logged_metrics(self._loop)
        for metric in filter(_holds_anything, metrics):
            self._of_loaders.setdefault(id(metric), []).append(states_of(metric))
        for metric in metrics:
            parts = self._of_loaders.get(id(metric), [])
            if not is_last:
                metric.reset()
            elif len(parts) > 1 and can_go_on_merged(metric):
                load_merged(metric, parts)  # The hooks that end the epoch see all loaders.
            elif parts:
                put_back(metric, parts[-1])

    def _end(self, stock: Callable[[], Any]) -> Any:
        """Hooks may read or reset a training metric; one that was evaluated is theirs till then."""
        shared = [pair for pair in self._of_training if _holds_anything(pair[0])]
        for metric, states in self._of_training:
            if not any(metric is each for each, _ in shared):
                put_back(metric, states)
        self._of_training = shared
        outputs = stock()
        while shared:
            put_back(*shared.pop())
        return outputs


def _holds_anything(metric: Metric) -> bool:
    return any(part.update_called for part in metric.modules() if isinstance(part, Metric))
