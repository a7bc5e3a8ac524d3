"""Writes checkpoints while training goes on, one at a time, from a copy in host memory."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from samestep.checkpoint import files, ranking
from samestep.checkpoint.best import Score
from samestep.checkpoint.frozen import Frozen
from samestep.checkpoint.host_memory import spare_bytes
from samestep.checkpoint.linking import Linker
from samestep.checkpoint.mending import replace_damaged
from samestep.checkpoint.staging import Staging, bytes_for
from samestep.checkpoint.store import Checkpoint, CheckpointStore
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
        self._frozen = Frozen()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self.require_lock: Callable[[], None] = lambda: None

    def follow(self, checkpoint: Checkpoint) -> None:
        """Share the frozen weights of the checkpoint that the run has loaded."""
        self._frozen.follow(checkpoint)

    def expect(self, content: files.Content) -> None:
        """Get ready for checkpoints of this size."""
        if self._thread is None:
            size = bytes_for(self._frozen.expect(content))
            if size <= _SHARE_OF_MEMORY * spare_bytes():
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
        scores = {name: scores[name] for name in names if name in scores}
        folders = ranking.to_write(self._store, facts["step"], names, scores, self._comm)
        if not folders:
            self._prune(facts["step"], scores, self._comm)
            return
        content = files.Content.of(state, facts, self._comm.rank, home)
        content, linker = self._frozen.divide(content, self._comm)
        own = socket.gethostname(), bytes_for(content.pieces), spare_bytes()
        hosts = self._comm.exchange(f"saving {names[-1]}", own)
        if waits or not _has_room(hosts):
            self._write(folders, content, linker, scores, self._comm)
            return
        copy = content._replace(pieces=self._staging.copied(content.pieces))
        write = partial(self._write, folders, copy, linker, scores, self._apart)
        self._thread = threading.Thread(
            target=self._write_apart, args=(write, copy), name="samestep-save", daemon=True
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

    def _write(
        self,
        folders: Mapping[str, Mapping[str, Any]],
        content: files.Content,
        linker: Linker,
        scores: Mapping[str, Score],
        comm: Communicator,
    ) -> None:
        contents = {n: content._replace(facts={**content.facts, **f}) for n, f in folders.items()}
        writers = {n: partial(linker.fill, content=c, comm=comm) for n, c in contents.items()}
        self._store.save(writers, comm)
        folder = self._store.folder / list(folders)[-1]
        self._frozen.note_written(folder, linker)
        if comm.rank == 0:
            for name, file in linker.doubted.items():
                replace_damaged(self._store, name, file, folder / name)
        self._prune(content.facts["step"], scores, comm)

    def _prune(self, step: int, scores: Mapping[str, Score], comm: Communicator) -> None:
        def prune() -> None:
            for name, score in scores.items():
                self._store.prune_ranking(name, score.keep)
            if self._keep:
                self._store.prune(self._keep, step)

        comm.from_main("pruning checkpoints", prune)

    def _write_apart(self, write: Callable[[], None], content: files.Content) -> None:
        try:
            with self._apart.together():
                write()
        except BaseException as error:
            self._failure = error
        self._staging.release(bytes_for(self._frozen.unlinked(content.pieces)))


def _has_room(ranks: Sequence[tuple[str, int, float]]) -> bool:
    needed: dict[str, int] = {}
    for host, size, _ in ranks:
        needed[host] = needed.get(host, 0) + size
    return all(needed[host] <= _SHARE_OF_MEMORY * spare for host, _, spare in ranks)
