"""Loads a stream of requests ahead of their use, through torch's DataLoader."""

import gc
import signal
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, Dataset

from samestep.data.batches import pinned
from samestep.data.source import Request, Source
from samestep.errors import STOP_SIGNALS


class _Loaded:
    """Hides a batch from the DataLoader, which cannot pin dataclasses."""

    def __init__(self, tag: Any, batch: Any) -> None:
        self.tag = tag
        self.batch = batch

    def pin_memory(self) -> Self:
        self.batch = pinned(self.batch)
        return self


class _Requested(Dataset[_Loaded]):
    def __init__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, tagged: tuple[Any, Request]) -> _Loaded:
        return _Loaded(tagged[0], self._source.load(tagged[1]))


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(_: int) -> None:
    # Slurm and Ctrl-C signal the workers too, which must live until the step is finished.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class Prefetcher:
    """Gives each request's tag and batch, in order."""

    def __init__(
        self, source: Source, requests: Iterable[tuple[Any, Request]], workers: int, pin: bool
    ) -> None:
        dataset = _Requested(source)
        self._stream: Iterator[_Loaded]
        if not workers and not pin:
            self._stream = map(dataset.__getitem__, requests)
            return
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=pin,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # Otherwise it draws from the global one.
        )
        # A forked worker that collected our garbage could destroy an old process group, and crash
        # or hang on the threads that it did not inherit.
        users_own_freeze = gc.get_freeze_count()
        gc.freeze()
        try:
            self._stream = iter(loader)
        finally:
            if not users_own_freeze:
                gc.unfreeze()

    def __next__(self) -> tuple[Any, Any]:
        loaded = next(self._stream)
        return loaded.tag, loaded.batch

    def close(self) -> None:
        stream: Any = self._stream
        self._stream = iter(())
        if workers := getattr(stream, "_workers", None):
            stream._shutdown_workers()
            for worker in workers:
                worker.kill()  # One that is stuck has ignored the DataLoader's SIGTERM.
