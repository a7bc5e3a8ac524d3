"""A whole pass of records in a temporary file, for an evaluation that needs them by index."""

import os
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Collection
from multiprocessing.reduction import DupFd
from typing import Any

from samestep.errors import SamestepError


class Spilled:
    """The file has no name, so it goes with the last process that holds it, even a killed one."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._own(os.dup(file.fileno()))
        self._edges = array("q", [0])
        self._firsts: list[int] = []
        """Each source's first index."""

    def extend(self, records: Collection[tuple[int, bytes]]) -> None:
        try:
            with open(self._descriptor, "wb", closefd=False) as file:
                for source, record in records:
                    self._firsts += [len(self)] * (source + 1 - len(self._firsts))
                    self._edges.append(self._edges[-1] + file.write(record))
        except OSError as error:
            raise SamestepError(
                f"This evaluation keeps its stream's records in {tempfile.gettempdir()}, which "
                f"failed after {len(self):,} of them: {error}. Set TMPDIR to a disk with room, or "
                "evaluate on fewer."
            ) from error

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> tuple[int, bytes]:
        start, stop = self._edges[index], self._edges[index + 1]
        # Workers share the descriptor, so no read may move its position.
        record = os.pread(self._descriptor, stop - start, start)
        return bisect_right(self._firsts, index) - 1, record

    def __getstate__(self) -> Any:
        """For a worker that is not forked."""
        return DupFd(self._descriptor), self._edges, self._firsts

    def __setstate__(self, state: Any) -> None:
        sent, self._edges, self._firsts = state
        self._own(sent.detach())

    def _own(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
