"""Checksums of some of the samples, taken as the run loads them.

Reading them again would move a dataset that counts its reads or has a generator of its own, and
would open in this process what only workers may open. So the sources get a hook, which writes to
memory that workers share.
"""

import dataclasses
import numbers
import weakref
import zlib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.data.source import EVALUATION, OnRead, Request, hooking
from samestep.record.files import FIRST_STEPS

# Stored records rest on these.
_OF_A_FIRST_STEP, _OF_A_LATER_STEP, _EVERY = 64, 16, 8
_MOST_VALUES, _DEPTH = 1 << 16, 8
_EVALUATED = np.unique([n << shift for shift in range(40) for n in range(32)])
"""An evaluation's first 32 samples, and then 16 for each doubling."""

_DEVICE_EVERY = 64
_STEPS_AHEAD = 127
"""How many chosen steps may be loaded before the first of them ends. It shares no factor with 8."""


def chosen_in(step: int) -> int:
    """How many of a step's first samples are checksummed."""
    return _OF_A_FIRST_STEP if step <= FIRST_STEPS else 0 if step % _EVERY else _OF_A_LATER_STEP


class Contents:
    """The hook of a feed's source."""

    def __init__(self) -> None:
        self._cells = RawArray("Q", _STEPS_AHEAD * _OF_A_FIRST_STEP)
        """Each has a step's number above a checksum."""

    def __call__(self, dataset: Any, request: Request, samples: list[Any] | None) -> None:
        step, positions = request.step, request.positions
        if not step or positions is None or not (count := chosen_in(step)):
            return
        may_wait = step <= FIRST_STEPS or not step % _DEVICE_EVERY
        start = step % _STEPS_AHEAD * _OF_A_FIRST_STEP
        rows = np.flatnonzero(positions < count)
        found = _of_rows(dataset, request, samples, rows, may_wait=may_wait)
        for position, checksum in zip(positions[rows].tolist(), found, strict=True):
            self._cells[start + position] = step << 32 | checksum

    def own(self, step: int, size: int) -> list[int]:
        """For each chosen sample of a step that has ended, its checksum; 0 if it was not seen."""
        start = step % _STEPS_AHEAD * _OF_A_FIRST_STEP
        cells: list[int] = self._cells[start : start + min(size, chosen_in(step))]
        return [cell & 0xFFFFFFFF if cell >> 32 == step else 0 for cell in cells]


def joined(ranks: Iterable[list[int]]) -> int:
    """The step's checksum, or 0 if a sample was not seen, or was seen in two forms."""
    seen = [set(each) - {0} for each in zip(*ranks, strict=False)]
    if not seen or any(len(each) != 1 for each in seen):
        return 0
    return zlib.crc32(np.array([each.pop() for each in seen], "<u8").tobytes()) | 1


class Evaluated:
    """Which samples the run's evaluations have read on this rank.

    It is a set, so that neither a filler, a sanity check nor a worker that reads ahead changes it.
    """

    def __init__(self) -> None:
        self._tables: list[tuple[weakref.ref[_Table], NDArray[np.uint32]]] = []

    def watching(self) -> AbstractContextManager[None]:
        """Covers the evaluations whose source is made inside, for as long as that lives."""
        return hooking(self._new_hook)

    def take(self) -> set[int]:
        """A checksum of each sample that was read since the last call, with its place."""
        found: set[int] = set()
        for _, cells in self._tables:
            if len(places := cells.nonzero()[0]):
                found.update(cells[places].tolist())
                cells[places] = 0
        self._tables = [each for each in self._tables if each[0]()]
        return found

    def _new_hook(self) -> OnRead | None:
        try:
            table = _Table()
        except OSError:  # There is no memory to share.
            return None
        self._tables.append((weakref.ref(table), np.frombuffer(table.cells, np.uint32)))
        return table


class _Table:
    def __init__(self) -> None:
        self.cells: Any = RawArray("I", len(_EVALUATED))

    def __call__(self, dataset: Any, request: Request, samples: list[Any] | None) -> None:
        if request.step != EVALUATION:
            return
        places = _EVALUATED.searchsorted(request.indices)
        rows = np.flatnonzero(_EVALUATED[places] == request.indices)
        found = _of_rows(dataset, request, samples, rows, may_wait=True)
        for row, checksum in zip(rows.tolist(), found, strict=True):
            if checksum:
                where = b"%d of %d" % (request.indices[row], len(dataset))
                self.cells[places[row]] = zlib.crc32(where, checksum)


def _of_rows(
    dataset: Any, request: Request, samples: Any, rows: NDArray[Any], *, may_wait: bool
) -> list[int]:
    """0 for what cannot be read, or holds no value."""
    with suppress(Exception):
        if samples is None and len(rows):
            if not (may_wait or all(each.is_cpu for each in dataset.tensors)):
                return [0] * len(rows)  # Sending the indices would wait too.
            indices = torch.from_numpy(request.indices[rows])
            columns = (each.index_select(0, indices.to(each.device)) for each in dataset.tensors)
            found = [0] * len(rows)
            for array in (_as_array(each, may_wait) for each in columns):
                found = list(map(_of_array, array.reshape(len(rows), -1), found))
            return found
        # Or `__getitems__` has given a batch.
        if isinstance(samples, list) and len(samples) == len(request.indices):
            return [_checksum(samples[row], 0, _DEPTH, may_wait) for row in rows.tolist()]
    return [0] * len(rows)


def _as_array(tensor: torch.Tensor, may_wait: bool) -> NDArray[Any]:
    if not (tensor.is_cpu or may_wait):
        raise BlockingIOError("Reading it would wait for the device.")
    is_plain = tensor.layout is torch.strided and tensor.dtype is not torch.bfloat16
    return (tensor if is_plain else tensor.to_dense().double()).numpy(force=True)


def _checksum(value: Any, crc: int, depth: int, may_wait: bool) -> int:
    """Of the values alone: whether they sit in a list, an array or a tensor does not enter."""
    if isinstance(value, torch.Tensor):
        return _of_array(_as_array(value, may_wait), crc)
    if isinstance(value, str):
        # The same files lie elsewhere on another machine.
        is_path = value.startswith("/") and not any(map(value.__contains__, " \n"))
        value = (value.rpartition("/")[2] if is_path else value).encode(errors="replace")
    if isinstance(value, bytes):
        return zlib.crc32(value, crc)
    is_list = isinstance(value, list | tuple)
    if (
        set(map(type, value)) <= {int, float}
        if is_list
        else isinstance(value, numbers.Real | np.generic)
        or hasattr(type(value), "__array_interface__")
    ):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            return _of_array(array, crc)
        value, is_list = array.ravel().tolist(), True
    if not is_list:
        value = _fields_of(value)
    for item in value if depth else ():
        crc = _checksum(item, crc, depth - 1, may_wait)
    return crc


def _fields_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [value[name] for name in sorted(value, key=str)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return []


def _of_array(array: NDArray[Any], crc: int) -> int:
    if array.size > _MOST_VALUES:
        array = array.ravel()[:: array.size // _MOST_VALUES | 1]
    return zlib.crc32(array.astype("<c16" if array.dtype.kind == "c" else "<f8").tobytes(), crc)
