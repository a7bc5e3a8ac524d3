"""Loads a stream of requests ahead of their use, through torch's DataLoader."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from samestep.data.batches import pinned
from samestep.data.source import Request, Source
from samestep.errors import STOP_SIGNALS, SamestepError

_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass(frozen=True)
class Workers:
    """A rank's loader processes, with the DataLoader's settings. False if there are none."""

    number: int = 0
    prefetch_factor: int | None = None
    timeout: float = 0
    multiprocessing_context: Any = None

    @classmethod
    def of(cls, loader: Any) -> Self:
        return cls(
            loader.num_workers,
            loader.prefetch_factor,
            loader.timeout,
            loader.multiprocessing_context,
        )

    def __bool__(self) -> bool:
        return self.number > 0


NO_WORKERS = Workers()


class _Loaded:
    """Hides a batch from the DataLoader, which cannot pin dataclasses."""

    def __init__(self, tag: Any, batch: Any, read_files: bool) -> None:
        self.tag = tag
        self.batch = batch
        self.read_files = read_files

    def pin_memory(self) -> Self:
        self.batch = pinned(self.batch)
        return self


class _Requested(Dataset[_Loaded]):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._read_files = False

    def __getitem__(self, tagged: tuple[Any, Request]) -> _Loaded:
        self._read_files = False
        batch = self._source.load(tagged[1])
        return _Loaded(tagged[0], batch, self._read_files)

    def notice_reads(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook. Imports read files too, but not data."""
        if event == "open" and not arguments[2] & os.O_WRONLY:
            self._read_files |= not str(arguments[0]).endswith((".py", ".pyc"))


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(collects: bool, _: int) -> None:
    # Slurm and Ctrl-C signal the workers too, which must live until the step is finished.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    worker: Any = get_worker_info()
    sys.addaudithook(worker.dataset.notice_reads)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    # A forked worker that collected the parent's garbage could destroy an old process group, and
    # crash or hang on the threads that it did not inherit.
    gc.freeze()
    if collects:
        gc.enable()


def _end_with_parent(parent_id: int) -> None:
    """torch's own watchdog waits for the load in hand, and then for a reader of its last batch."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    # The parent's pipe stays open while another of its forks lives, so the id is asked for too.
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


class Prefetcher:
    """Gives each request's tag and batch, in order."""

    def __init__(
        self, source: Source, requests: Iterable[tuple[Any, Request]], workers: Workers, pin: bool
    ) -> None:
        dataset = _Requested(source)
        self.reads_files = False
        """Whether a worker has opened a file for a batch."""
        self._stream: Iterator[_Loaded]
        self._workers = workers
        if not workers:
            loaded = map(dataset.__getitem__, requests)
            self._stream = map(_Loaded.pin_memory, loaded) if pin else loaded
            return
        collects = gc.isenabled()
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=requests,
            num_workers=workers.number,
            prefetch_factor=workers.prefetch_factor,
            timeout=workers.timeout,
            multiprocessing_context=workers.multiprocessing_context,
            collate_fn=_unchanged,
            pin_memory=pin,
            worker_init_fn=partial(_start_worker, collects),
            generator=torch.Generator(),  # Otherwise it draws from the global one.
        )
        gc.disable()  # Until each worker has frozen what it inherits.
        try:
            self._stream = iter(loader)
        finally:
            if collects:
                gc.enable()

    def __next__(self) -> tuple[Any, Any]:
        try:
            loaded = next(self._stream)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise
            raise SamestepError(
                f"A loader worker gave no batch within {self._workers.timeout:g} s. Look for a "
                "sample or a file system that hangs, or give the workers a longer timeout."
            ) from error
        self.reads_files |= loaded.read_files
        return loaded.tag, loaded.batch

    def close(self) -> None:
        stream: Any = self._stream
        self._stream = iter(())
        if workers := getattr(stream, "_workers", None):
            stream._shutdown_workers()
            for worker in workers:
                worker.kill()  # One that is stuck has ignored the DataLoader's SIGTERM.
