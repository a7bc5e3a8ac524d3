"""Writes checkpoints while training goes on, one at a time, from a copy in host memory."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from samestep.checkpoint import files
from samestep.checkpoint.best import Score
from samestep.checkpoint.host_memory import spare_bytes
from samestep.checkpoint.staging import Staging, bytes_for
from samestep.checkpoint.store import CheckpointStore
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError

# The most of a host's spare memory that the copies may take.
_SHARE_OF_MEMORY = 0.5


class Saver:
    """Every rank must make one, and make the same calls of `save`."""

    def __init__(self, store: CheckpointStore, comm: Communicator, keep: int | None) -> None:
        self._store = store
        self._comm = comm
        self._apart = comm.apart()
        self._keep = keep
        self._staging = Staging()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self.require_lock: Callable[[], None] = lambda: None

    def expect(self, content: files.Content) -> None:
        """Get ready for checkpoints of this size."""
        size = bytes_for(content.pieces)
        if self._thread is None and size <= _SHARE_OF_MEMORY * spare_bytes():
            self._staging.prepare(size)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._staging.close()

    def save(
        self,
        names: Sequence[str],
        state: Mapping[str, Any],
        facts: Mapping[str, Any],
        home: torch.device,
        *,
        scores: Mapping[str, Score],
        waits: bool,
    ) -> None:
        """`waits` writes it at once and with no copy, for a run that is about to end."""
        self.wait()
        self.require_lock()
        content = files.Content.of(state, facts, self._comm.rank, home)
        own = socket.gethostname(), bytes_for(content.pieces), spare_bytes()
        hosts = self._comm.exchange(f"saving {names[-1]}", own)
        if waits or not _has_room(hosts):
            self._write(names, content, self._comm)
            return
        copy = content._replace(pieces=self._staging.copied(content.pieces))
        self._thread = threading.Thread(
            target=self._write_apart, args=(names, copy), name="samestep-save", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        """Until the latest checkpoint is in its place. Any rank may call alone."""
        if self._thread is not None:
            self._thread.join()
        self.raise_failure()

    def raise_failure(self) -> None:
        """That of a save which has ended, if it failed."""
        if self._thread is None or self._thread.is_alive():
            return
        failure, self._failure, self._thread = self._failure, None, None
        if failure is not None:
            # A new one, since the ranks' training threads have not all heard of it.
            raise CheckpointError(str(failure) or repr(failure)) from failure

    def _write(self, names: Sequence[str], content: files.Content, comm: Communicator) -> None:
        for name in names:
            self._store.save(name, content, comm)
        if self._keep:
            keep, step = self._keep, content.facts["step"]
            comm.from_main("pruning checkpoints", lambda: self._store.prune(keep, step))

    def _write_apart(self, names: Sequence[str], content: files.Content) -> None:
        try:
            with self._apart.together():
                self._write(names, content, self._apart)
        except BaseException as error:
            self._failure = error
        self._staging.release()


def _has_room(ranks: Sequence[tuple[str, int, float]]) -> bool:
    needed: dict[str, int] = {}
    for host, size, _ in ranks:
        needed[host] = needed.get(host, 0) + size
    return all(needed[host] <= _SHARE_OF_MEMORY * spare for host, _, spare in ranks)
