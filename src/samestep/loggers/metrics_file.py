"""`metrics.jsonl`: one row for each step that logged something."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

_NAME = "metrics.jsonl"


class MetricsFile:
    def __init__(self, directory: Path, finished_steps: int, name: str = _NAME) -> None:
        """Open the file, first moving the rows of steps that will be redone to a side file."""
        self._path = directory / name
        self._rewind(finished_steps)
        self._file = self._path.open("a", encoding="utf-8", newline="\n")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN.
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._file.write(json.dumps({"step": step} | row) + "\n")
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _rewind(self, finished_steps: int) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb+") as file:
            end = offset = 0
            for line in file:
                offset += len(line)
                if (step := _step_of(line)) is not None:
                    if step > finished_steps:
                        break
                    end = offset
            file.seek(end)
            if rest := file.read():
                with self._path.with_suffix(".rewound").open("ab") as side:
                    side.write(rest.removesuffix(b"\n") + b"\n")
                file.truncate(end)
            file.seek(max(end - 1, 0))
            if end and file.read(1) != b"\n":
                file.write(b"\n")


def rows_from(directory: Path, first_step: int) -> Iterator[tuple[int, dict[str, float]]]:
    """Each row's step and values."""
    with (directory / _NAME).open("rb") as file:
        for line in file:
            if (step := _step_of(line)) is not None and step >= first_step:
                row = json.loads(line).items()
                yield step, {k: math.nan if v is None else v for k, v in row if k != "step"}


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, TypeError, KeyError):
        return None  # A kill can cut the last row short.
