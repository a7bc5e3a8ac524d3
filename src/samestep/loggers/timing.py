"""How long steps take. It follows the machine, so it is kept apart from what is logged."""

import time


class Stopwatch:
    def __init__(self, finished_steps: int, elapsed: float) -> None:
        """`elapsed` is what those steps took, in earlier attempts."""
        self._step, self._elapsed = finished_steps, elapsed
        self._then = time.monotonic()
        self._samples = self._tokens = 0

    def restart(self) -> None:
        """Leave out the time since the last row, in which no step was made."""
        if not self._samples:
            self._then = time.monotonic()

    def count(self, samples: int, tokens: int) -> None:
        self._samples += samples
        self._tokens += tokens

    def row(self, step: int) -> dict[str, float]:
        """Over the steps since the row before."""
        now = time.monotonic()
        seconds = max(now - self._then, 1e-9)
        self._elapsed += seconds
        row = {
            "elapsed": self._elapsed,
            "seconds_per_step": seconds / (step - self._step),
            "samples_per_second": self._samples / seconds,
        }
        if self._tokens:
            row["tokens_per_second"] = self._tokens / seconds
        self._step, self._then, self._samples, self._tokens = step, now, 0, 0
        return row
