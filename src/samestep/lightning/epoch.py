"""Hands each step's values to Lightning, and carries the epoch's through a checkpoint.

Lightning saves nothing of what an epoch has logged, so after resuming, its `on_epoch` values would
cover only the remaining steps.
"""

from collections.abc import Sequence
from typing import Any

from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, raised_on_all_ranks
from samestep.lightning.entries import reduced
from samestep.lightning.loaders import Notify
from samestep.lightning.logs import Tally
from samestep.lightning.metrics import can_go_on_merged, load_merged, state_to_send
from samestep.lightning.own_logs import OwnLogs


class Epoch:
    """What has been logged in one epoch. `saved` is from `state`, when resuming within it."""

    def __init__(self, tally: Tally, comm: Communicator, notify: Notify, saved: Any = None) -> None:
        self.tally = tally
        self.own_logs: OwnLogs | None = None
        """Under manual optimization."""
        self._comm = comm
        self._notify = notify
        self._is_resumed = saved is not None
        self._values: dict[str, tuple[float, float]] = dict(saved["values"]) if saved else {}
        self._unsent = {} if saved and saved.get("is_logged") else dict(self._values)
        """Those that Lightning has not got back from the checkpoint."""
        self._metrics: set[str] = set()
        """Those whose state covers the whole epoch."""
        for name, states in saved["metrics"].items() if saved else ():
            self._restore(name, states)

    def _restore(self, name: str, states: list[Any]) -> None:
        metric = self.tally.metrics.named.get(name)
        if metric is None:
            return
        rank, size = self._comm.rank, self._comm.size
        if len(states) > size and not can_go_on_merged(metric):
            raise raised_on_all_ranks(
                CheckpointError(
                    f'The metric "{name}" was saved within an epoch by {len(states)} ranks. Its '
                    f"states cannot be merged for {size}, so the epoch's value would be wrong. "
                    f"Resume on at least {len(states)} ranks, or from the start of an epoch."
                )
            )
        self._metrics.add(name)
        metric.reset()
        if own := states[rank::size]:
            load_merged(metric, own)

    def log_step(self, label: str, rows: int, reports: Sequence[Any] | None) -> None:
        """Every rank must call. `reports` are the tallies', if the ranks have shared them."""
        tally = self.tally
        for name in tally.metrics.updated - self._metrics:
            self._note_metric(name)
        tag = f"the logged values of {label}"
        for name, entry, value, weight in tally.gather(tag, rows, reports):
            how = entry.how
            if entry.is_object:
                tally.send_metric(name, entry, value)
                continue
            if self.own_logs and self.own_logs.gives_way(name, how, float(value), weight):
                continue
            if name in self._unsent:
                tally.send(name, how, *self._unsent.pop(name))
            tally.send(name, how, float(value), weight)
            if how.on_epoch:
                parts = [self._values[name]] if name in self._values else []
                values, weights = zip(*parts, (float(value), weight), strict=True)
                self._values[name] = reduced(how.reduce_fx, list(values), list(weights))

    def _note_metric(self, name: str) -> None:
        if not self._is_resumed:
            self._metrics.add(name)
        else:
            self._notify(
                f'The earlier state of the metric "{name}" cannot be restored, so its value for '
                "the resumed epoch covers only the remaining steps."
            )

    def state(self) -> dict[str, Any]:
        """Every rank must call."""
        metrics: dict[str, list[Any]] = {}
        if named := self.tally.metrics.named:
            own = {n: state_to_send(named[n]) for n in self._metrics if named[n].update_called}
            for states in self._comm.exchange("a checkpoint", own):
                for name, state in states.items():
                    metrics.setdefault(name, []).append(state)
        return {"values": dict(self._values), "metrics": metrics}
