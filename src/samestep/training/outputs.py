"""Where rank 0 reports a run's steps: the log files, the trackers and the terminal."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from samestep.checkpoint import lock
from samestep.config import Config
from samestep.data.plan import PlanSpec
from samestep.errors import InputError
from samestep.loggers.metrics_file import METRICS, TIMING, MetricsFile, Row, rows_from
from samestep.loggers.progress import ProgressDisplay
from samestep.loggers.timing import Stopwatch
from samestep.loggers.trackers import Trackers
from samestep.training.directory import Position
from samestep.training.step import StepRecord

_SOURCES_IN_EVERY_ROW = 16
_STEPS_BETWEEN_MORE = 100


class Outputs:
    """Every rank makes one, which checks `loggers`. Rank 0 alone calls the methods."""

    def __init__(
        self, directory: Path | None, loggers: Any, config: Config | None, shows_progress: bool
    ) -> None:
        self._directory = directory
        self._trackers = Trackers(loggers, directory)
        self._config = config
        self._shows_progress = shows_progress
        self._is_locked = self._is_open = False
        self._metrics: MetricsFile | None = None
        self._timing: MetricsFile | None = None
        self._progress: ProgressDisplay | None = None

    def open(self, stack: ExitStack, plan: PlanSpec, start: Position) -> None:
        """With the directory locked, until `stack` closes."""
        self._is_locked, self._is_open = True, not start.is_finished
        stack.callback(self._note_closing)
        if start.is_finished:
            return
        self._plan, finished_steps, parent, elapsed = plan, start.step, start.parent, 0.0
        if self._directory:
            self._metrics = self._file(stack, METRICS, finished_steps, parent)
            self._timing = self._file(stack, TIMING, finished_steps, parent)
            elapsed = self._timing.last.get("elapsed", 0.0)
        self._stopwatch = Stopwatch(finished_steps, elapsed)
        self._start_trackers(stack, finished_steps)
        if self._config is not None:
            self._trackers.log_config(self._config)
        if self._shows_progress:
            unit = "samples" if plan.lengths is None else "tokens"
            display = ProgressDisplay(finished_steps, plan.steps, unit, plan.ramp.total)
            self._progress = stack.enter_context(closing(display))

    def begin_loop(self) -> None:
        if self._is_open:
            self._stopwatch.restart()

    def report(self, step: StepRecord) -> None:
        samples, lengths = len(step.samples.indices), step.samples.lengths
        tokens = 0 if lengths is None else int(lengths.sum())
        self._stopwatch.count(samples, tokens)
        if row := self._sources_seen(step) | step.row:
            timing = self._stopwatch.row(step.number)
            if self._metrics and self._timing:
                self._metrics.write(step.number, row)
                self._timing.write(step.number, timing)
            self._trackers.log(step.number, row, timing)
        if self._progress:
            self._progress.advance(step.number, step.loss, tokens or samples, step.validation)

    def add(self, number: int, row: Row) -> None:
        """Add to the row of the last finished step, also once the run is closed."""
        with ExitStack() as stack:
            metrics = self._metrics
            if self._directory and not self._is_open:
                if not self._is_locked:
                    stack.enter_context(lock.locked(self._directory))
                metrics = self._reopened(stack, self._directory, number)
            if metrics and metrics.holds(number, row):
                return  # A finished script was run again.
            if metrics:
                metrics.write(number, row)
            if not self._is_open:
                self._start_trackers(stack, number)
            self._trackers.log(number, row, {})

    def flush(self) -> None:
        """Put the rows on disk, so that no checkpoint is ever ahead of them."""
        if self._metrics:
            self._metrics.sync()
        self._trackers.flush()

    def _note_closing(self) -> None:
        self._is_locked = self._is_open = False

    def _file(self, stack: ExitStack, name: str, done: int, parent: Path | None) -> MetricsFile:
        assert self._directory is not None
        file = MetricsFile(self._directory, 0 if parent else done, name)
        stack.callback(file.close)
        if parent:
            file.inherit(parent, done)
        return file

    def _reopened(self, stack: ExitStack, directory: Path, number: int) -> MetricsFile:
        if (directory / METRICS).exists() and any(rows_from(directory, number + 1)):
            raise InputError(
                f"This run ended at step {number}, but the log in {directory} has later steps. "
                "Call `log` on the run that made those."
            )
        # A run that made no step may have logged before, and 0 would take that back.
        return self._file(stack, METRICS, max(number, 1), None)

    def _start_trackers(self, stack: ExitStack, finished_steps: int) -> None:
        self._trackers.start(finished_steps + 1)
        stack.push(lambda _, error, __: self._trackers.close(error))

    def _sources_seen(self, step: StepRecord) -> dict[str, float]:
        if len(self._plan.sizes) <= _SOURCES_IN_EVERY_ROW:
            is_due = bool(step.row)
        else:  # So many would crowd out the loop's own values.
            is_due = step.number % _STEPS_BETWEEN_MORE == 0
        return self._plan.seen.row(step.number) if is_due or step.is_last or step.finishes else {}
