"""`metrics.jsonl` and its like: JSON Lines with at most one row for each step, in order."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Row = dict[str, float | str]

METRICS, TIMING = "metrics.jsonl", "timing.jsonl"


class MetricsFile:
    def __init__(self, directory: Path, finished_steps: int, name: str = METRICS) -> None:
        """Open the file, first moving the rows of steps that will be redone to a side file."""
        self._path = directory / name
        self._path.touch()
        self._file = self._path.open("rb+")
        self.last: dict[str, Any] = {}
        """The last row, as it is stored."""
        self._last_offset = 0
        try:
            self._rewind(finished_steps)
        except BaseException:
            self._file.close()
            raise

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Add a row, or add to the last one if it is that step's."""
        row = {"step": step} | _storable(values)
        if self.last.get("step") == step:
            row = self.last | row
            self._file.seek(self._last_offset)
            self._append(row)
            self._file.truncate()
        else:
            self._last_offset = self._file.tell()
            self._append(row)

    def holds(self, step: int, values: Mapping[str, Any]) -> bool:
        """Whether the last row is that step's, and has these values."""
        return self.last | {"step": step} | _storable(values) == self.last

    def inherit(self, directory: Path, last_step: int) -> None:
        """Take over another run's rows through that step."""
        if (directory / self._path.name).exists():
            for step, values in rows_from(directory, 0, self._path.name):
                if step > last_step:
                    break
                self.write(step, values)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _append(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self.last = row

    def _rewind(self, finished_steps: int) -> None:
        file, end, offset, last = self._file, 0, 0, b"{}"
        # With no checkpoint, even what was logged before the first step is done again.
        for line in file if finished_steps else ():
            offset += len(line)
            if (step := _step_of(line)) is not None:
                if step > finished_steps:
                    break
                self._last_offset, end, last = offset - len(line), offset, line
        self.last = json.loads(last)
        file.seek(end)
        if rest := file.read():
            with self._path.with_suffix(".rewound").open("ab") as side:
                side.write(rest.removesuffix(b"\n") + b"\n")
            file.truncate(end)
        file.seek(end)
        if end and not last.endswith(b"\n"):
            file.write(b"\n")


def rows_from(directory: Path, first_step: int, name: str = METRICS) -> Iterator[tuple[int, Row]]:
    """Each row's step and values."""
    with (directory / name).open("rb") as file:
        for line in file:
            if (step := _step_of(line)) is not None and step >= first_step:
                row = json.loads(line).items()
                yield step, {k: math.nan if v is None else v for k, v in row if k != "step"}


def _storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, TypeError, KeyError):
        return None  # A kill can cut the last row short.
