"""Where rank 0 reports a run's steps: the metrics file, the trackers and the terminal."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from samestep.data.plan import PlanSpec
from samestep.loggers.metrics_file import MetricsFile
from samestep.loggers.progress import ProgressDisplay
from samestep.loggers.trackers import Trackers
from samestep.training.step import StepRecord

_SOURCES_IN_EVERY_ROW = 16
_STEPS_BETWEEN_MORE = 100


class Outputs:
    """Every rank makes one, which checks `loggers`. It does nothing until it is opened."""

    def __init__(self, directory: Path | None, loggers: Any, shows_progress: bool) -> None:
        self._directory = directory
        self._trackers = Trackers(loggers, directory)
        self._shows_progress = shows_progress
        self._metrics: MetricsFile | None = None
        self._progress: ProgressDisplay | None = None

    def open(self, stack: ExitStack, plan: PlanSpec, finished_steps: int) -> None:
        self._plan = plan
        if self._directory:
            self._metrics = MetricsFile(self._directory, finished_steps)
            stack.callback(self._metrics.close)
        self._trackers.start(finished_steps + 1)
        stack.push(lambda _, error, __: self._trackers.close(error))
        if self._shows_progress:
            unit = "samples" if plan.lengths is None else "tokens"
            display = ProgressDisplay(finished_steps, plan.steps, unit, plan.ramp.total)
            self._progress = stack.enter_context(closing(display))

    def report(self, step: StepRecord) -> None:
        if row := self._sources_seen(step) | step.row:
            if self._metrics:
                self._metrics.write(step.number, row)
            self._trackers.log(step.number, row)
        if self._progress:
            indices, lengths = step.samples.indices, step.samples.lengths
            amount = len(indices) if lengths is None else int(lengths.sum())
            self._progress.advance(step.number, step.loss, amount)

    def _sources_seen(self, step: StepRecord) -> dict[str, float]:
        if len(self._plan.sizes) <= _SOURCES_IN_EVERY_ROW:
            is_due = bool(step.row)
        else:  # So many would crowd out the loop's own values.
            is_due = step.number % _STEPS_BETWEEN_MORE == 0
        return self._plan.seen.row(step.number) if is_due or step.is_last or step.finishes else {}

    def flush(self) -> None:
        """Put the rows on disk, so that no checkpoint is ever ahead of them."""
        if self._metrics:
            self._metrics.sync()
        self._trackers.flush()
