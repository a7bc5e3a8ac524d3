"""The host memory that holds a checkpoint while it is written.

Fresh memory can take ten times as long to fill as used memory, so it is touched ahead of the first
save, and kept. Between saves the kernel may take it back, at no cost but that time.
"""

import mmap
import threading
from collections.abc import Mapping
from contextlib import suppress

import torch

from samestep.checkpoint.shards import Piece

_CHUNK_BYTES = 32 << 20
_ALIGNMENT = 64


def bytes_for(pieces: Mapping[str, Piece]) -> int:
    return sum(_aligned(piece.values.nbytes) for piece in pieces.values())


class Staging:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._toucher: threading.Thread | None = None
        self._should_stop = threading.Event()

    def prepare(self, size: int) -> None:
        if hasattr(mmap, "MADV_FREE") and size > max(_CHUNK_BYTES, len(self._memory or b"")):
            self._toucher = threading.Thread(target=self._touch, args=(self._reserve(size),))
            self._should_stop.clear()
            self._toucher.start()

    def copied(self, pieces: Mapping[str, Piece]) -> dict[str, Piece]:
        """They are safe from what training does next, until `release`."""
        memory, start, copies = self._reserve(bytes_for(pieces)), 0, {}
        for name, piece in pieces.items():
            values = piece.values
            place = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=start)
            copies[name] = piece._replace(values=place.view(values.shape).copy_(values))
            start += _aligned(values.nbytes)
        return copies

    def release(self, next_size: int) -> None:
        if self._memory is not None and len(self._memory) > 2 * next_size + _CHUNK_BYTES:
            self._memory = None  # It held frozen weights, which are not copied again.
            self.prepare(next_size)
        elif self._memory is not None and hasattr(mmap, "MADV_FREE"):
            self._memory.madvise(mmap.MADV_FREE)
        else:
            self._memory = None

    def close(self) -> None:
        self._stop_touching()
        self._memory = None

    def _reserve(self, size: int) -> mmap.mmap:
        self._stop_touching()
        if self._memory is None or len(self._memory) < size:
            self._memory = None
            self._memory = mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Not every kernel has them.
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        return self._memory

    def _touch(self, memory: mmap.mmap) -> None:
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        for start in range(0, len(memory), _CHUNK_BYTES):
            if self._should_stop.is_set():
                return
            whole[start : start + _CHUNK_BYTES : mmap.PAGESIZE].zero_()
            memory.madvise(mmap.MADV_FREE, start, _CHUNK_BYTES)

    def _stop_touching(self) -> None:
        if self._toucher is not None:
            self._should_stop.set()
            self._toucher.join()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
