"""The record's two files. Reading them needs no torch.

`attempts.jsonl` has a line for each start and each end of the script, and a note between them when
the loss or an evaluation reads something new. `updates.bin` has a row of fixed width for each
update, which is quicker to write than JSON, and far quicker to read.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

FORMAT = 1
FOLDER = "_record"
"""Trainer's `push_to_hub` leaves out names that begin with an underscore."""
ATTEMPTS, UPDATES = f"{FOLDER}/attempts.jsonl", f"{FOLDER}/updates.bin"

SKETCH_SIZE = 16
SETTINGS = ("lr", "weight_decay", "eps", "momentum", "beta2")
"""Adam's first beta is its momentum."""
LEAST, MOST, MARKED = range(3)
"""Of a setting over the trainable tensors. The last is a mean in which each has its own weight."""
NO_UPDATE = 255
"""The `learner` of a step that made none."""
FIRST_STEPS = 8
"""These are looked at more closely."""
_LOSS_READ_EVERY = 32

ROW = np.dtype(
    [
        ("step", "<u4"),
        ("learner", "u1"),
        ("stateful", "u1"),  # How many of the optimizers hold state from earlier updates.
        ("trainable", "<u2"),  # How many of the optimizers' tensors require a gradient.
        ("size", "<u4"),  # The step's tokens, or else its samples.
        ("indices", "<u4"),
        ("contents", "<u4"),  # Of some samples. 0 in most steps, and if they are not known.
        ("limits", "<u4"),  # A checksum of those that cut the step.
        ("edited", "<f4"),  # How far the loop has moved the weights since the last update, or NaN.
        ("clip_norm", "<f4"),
        ("loss", "<f8"),
        ("norm", "<f8"),
        ("settings", "<f4", (len(SETTINGS), 3)),  # NaN if no optimizer has it.
        ("sketch", "<f4", SKETCH_SIZE),  # Only its direction counts. NaN if it is not known.
        ("checksum", "<u4"),
    ]
)

Rows = NDArray[Any]

_MULTIPLIERS = np.arange(1, ROW.itemsize // 2 - 1, 2, dtype=np.uint32) * np.uint32(0x9E3779B1)


def is_loss_read(step: int) -> bool:
    """Whether every run looks at what the loss reads in this step. Each does in its last, too."""
    return not step & (step - 1) or not step % _LOSS_READ_EVERY


def read_updates(directory: Path) -> tuple[Rows, bool]:
    """The rows up to the first that is cut short or damaged, and whether that is all there is."""
    path = directory / UPDATES
    count, rest = divmod(path.stat().st_size if path.exists() else 0, ROW.itemsize)
    rows = np.fromfile(path, ROW, count) if count else np.zeros(0, ROW)
    damaged = np.flatnonzero(_checksums(rows) != rows["checksum"])
    return (rows[: damaged[0]], False) if len(damaged) else (rows, not rest)


def _checksums(rows: Rows) -> NDArray[np.uint32]:
    """Never 0 for a row of zeros, which a crash can leave."""
    words = rows.view("<u4").reshape(len(rows), ROW.itemsize // 4)[:, :-1]
    found: NDArray[np.uint32] = np.einsum("ij,j->i", words, _MULTIPLIERS) + np.uint32(1)
    return found


def read_attempts(directory: Path) -> list[dict[str, Any]]:
    """The starts whose steps still stand, each with its `notes`, and its `end` if it has one."""
    path = directory / ATTEMPTS
    attempts: list[dict[str, Any]] = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            entry = json.loads(line)
        except ValueError:
            continue  # A kill can cut a line short.
        if not isinstance(entry, dict):
            continue
        if isinstance(start := entry.get("after_step"), int):
            attempts = [each for each in attempts if each["after_step"] < start]
            if attempts and are_notes(notes := attempts[-1].get("notes")):
                attempts[-1]["notes"] = [each for each in notes if each["step"] <= start]
            attempts.append(entry)
        elif attempts and "end" in entry:
            attempts[-1]["end"] = entry["end"]
        elif attempts and isinstance(attempts[-1].setdefault("notes", []), list):
            attempts[-1]["notes"].append(entry)
    return attempts


def are_notes(notes: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(notes, list) and all(
        isinstance(each, dict)
        and type(each.get("step")) is int
        and isinstance(each.get("reads", {}), dict)
        and isinstance(checksums := each.get("evaluated", []), list)
        and set(map(type, checksums)) <= {int}
        for each in notes
    )


def by_setting(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Of flat settings such as "groups[0].lr", each one's value, or each group's if they differ."""
    found: dict[str, list[Any]] = {}
    for key, value in optimizer.items():
        if not key.endswith("(length)"):
            found.setdefault(key.partition("].")[2] or key, []).append(value)
    return {key: values if len(set(values)) > 1 else values[0] for key, values in found.items()}


def numbered(parts: Sequence[Mapping[str, Any]], prefix: str) -> dict[str, Any]:
    """The facts of a model's optimizers, or of its schedulers, as one section."""
    return {
        prefix + f"number {nth}: " * (len(parts) > 1) + key: value
        for nth, facts in enumerate(parts, 1)
        for key, value in facts.items()
    }


class Writer:
    def __init__(self, directory: Path, finished_steps: int, parent: Path | None) -> None:
        """Keep the steps that are finished: this run's, or those of the run it branches from."""
        self._attempts = directory / ATTEMPTS
        self._attempts.parent.mkdir(parents=True, exist_ok=True)
        rows = read_updates(parent or directory)[0]
        rows = rows[: np.searchsorted(rows["step"], finished_steps, "right")]
        if parent:
            earlier = [a for a in read_attempts(parent) if a["after_step"] < finished_steps]
            self._attempts.write_bytes(b"".join(map(_line, earlier)))
            rows.tofile(directory / UPDATES)
        self._updates = (directory / UPDATES).open("ab", buffering=0)
        self._updates.truncate(rows.nbytes)

    def add_line(self, entry: Mapping[str, Any]) -> None:
        add_line(self._attempts, entry)

    def add_rows(self, rows: Rows) -> None:
        rows["checksum"] = _checksums(rows)
        if self._updates.write(rows.tobytes()) != rows.nbytes:
            raise OSError(f"{UPDATES} took only a part of what was written")

    def sync(self) -> None:
        os.fsync(self._updates.fileno())

    def close(self) -> None:
        self._updates.close()


def add_line(path: Path, entry: Mapping[str, Any]) -> None:
    with path.open("ab+") as file:
        file.seek(max(file.tell() - 1, 0))
        file.write(b"\n" * (file.read() not in (b"", b"\n")) + _line(entry))


def _line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry, default=str).encode() + b"\n"
