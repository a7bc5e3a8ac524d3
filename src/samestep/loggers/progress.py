"""Shows a run's progress: a bar on a terminal, plain lines anywhere else."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments

from samestep.errors import say
from samestep.loggers.status_line import StatusLine

_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LINES = 10.0
_REPORTS_AVERAGED = 50
_BAR_WIDTH = 20


class ProgressDisplay:
    def __init__(
        self, finished_steps: int, total_steps: int, unit: str, work: Callable[[int], int]
    ) -> None:
        """`work` is that of the steps up to a number, since a ramp makes steps unequal."""
        self._work = work
        self._total = total_steps
        self._unit = unit
        self._amount = 0
        self._latest: tuple[int, float] | None = None
        self._history = deque([(time.monotonic(), finished_steps, 0)], _REPORTS_AVERAGED)
        self._validation = ""
        self._due = 0.0
        self._console = Console(stderr=True, force_jupyter=False)
        self._bar: StatusLine | None = None
        # rich takes a notebook for a terminal, but cursor codes show there as junk.
        if sys.stderr.isatty() and not self._console.is_dumb_terminal:
            self._bar = StatusLine()
            self._bar.show(self._rendered(finished_steps, f"step {finished_steps}/{total_steps}"))

    def advance(
        self, step: int, loss: float, amount: int, validation: tuple[str, float] | None
    ) -> None:
        """Note a finished step of `amount` samples or tokens."""
        if validation:
            name, value = validation
            self._validation = f"{name if name.isprintable() else ascii(name)} {value:.4g}  "
        self._amount += amount
        self._latest = (step, loss)
        if time.monotonic() >= self._due:
            self._show()

    def close(self) -> None:
        self._show()
        if self._bar:
            self._bar.close()

    def _show(self) -> None:
        if self._latest is None:
            return
        (step, loss), self._latest = self._latest, None
        now, (then, step_then, amount_then) = time.monotonic(), self._history[0]
        if not self._due:
            self._history.clear()  # The first step pays for setting up, and misleads.
        self._history.append((now, step, self._amount))
        seconds = max(now - then, 1e-9)
        before, done, in_all = map(self._work, (step_then, step, self._total))
        left = timedelta(seconds=round((in_all - done) * seconds / (done - before)))
        speed = (self._amount - amount_then) / seconds
        text = (
            f"step {step}/{self._total}  loss {'-' if math.isnan(loss) else f'{loss:.4g}'}  "
            f"{self._validation}{speed:,.{0 if speed >= 100 else 2}f} {self._unit}/s  {left} left"
        )
        if self._bar:
            self._bar.show(self._rendered(step, text))
        else:
            say(text, prefix="")
        self._due = now + (_SECONDS_BETWEEN_DRAWS if self._bar else _SECONDS_BETWEEN_LINES)

    def _rendered(self, step: int, text: str) -> str:
        console = self._console
        bar = console.render(ProgressBar(self._total, step, width=_BAR_WIDTH))
        line = [*Segment.adjust_line_length(list(bar), _BAR_WIDTH), Segment(f" {text}")]
        # A line that wrapped could not be erased.
        line = Segment.adjust_line_length(line, console.width - 1, pad=False)
        with suppress(OSError), console.capture() as captured:
            console.print(Segments(line), end="")
        return captured.get()
