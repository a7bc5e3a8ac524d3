"""Checksums of the first steps' samples, taken as the run loads them.

Reading them again would move a dataset that counts its reads or has a generator of its own, and
would open in this process what only workers may open.
"""

import dataclasses
import numbers
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from samestep.data.feed import Feed
from samestep.data.plan import StepSamples
from samestep.data.source import Request, Source

# Whole steps until there are so many. A stream's reader holds them from the start.
_ENOUGH, _MOST_OF_A_STEP = 64, 256
_DEPTH = 8


class Contents:
    """It takes the place of the feed's source, so make it before a batch is loaded."""

    def __init__(self, feed: Feed, finished_steps: int) -> None:
        self._slots: dict[int, list[int]] = {}
        slot_of: dict[tuple[int, int], int] = {}
        number = seen = 0
        while seen < _ENOUGH and number < feed.plan.steps:
            number += 1
            step = StepSamples(feed.plan, number)
            seen += len(step.indices)
            if number > finished_steps:
                names = _names(step.indices, step.sample_keys())[:_MOST_OF_A_STEP]
                self._slots[number] = [slot_of.setdefault(name, len(slot_of)) for name in names]
        self._table = torch.zeros(len(slot_of) + 1, dtype=torch.int64, device="cpu")
        if slot_of:
            table = self._table.share_memory_() if feed.workers else self._table
            feed.source = _Noting(feed.source, slot_of, table)

    def covers(self, number: int) -> bool:
        return number in self._slots

    def own(self, number: int) -> list[int]:
        """For each sample of a step that has ended, its checksum; 0 if this rank has none."""
        found: list[int] = self._table.numpy()[self._slots.pop(number)].tolist()
        self._table[-1] = not self._slots
        return found


def joined(ranks: list[list[int]]) -> int:
    """The step's checksum, or 0 if a sample was not seen."""
    checksums = np.max(ranks, axis=0).astype("<u8")
    return zlib.crc32(checksums.tobytes()) | 1 if checksums.all() else 0


class _Noting(Source):
    def __init__(
        self, source: Source, slot_of: dict[tuple[int, int], int], table: torch.Tensor
    ) -> None:
        vars(self).update(vars(source))
        self._slot_of = slot_of
        self._table = table
        """Workers share it. Its last entry tells them that those steps are over."""

    def load(self, request: Request) -> Any:
        if self._slot_of and type(self.dataset) is TensorDataset and self.collate is None:
            self._note(request, None)  # `load` does not take it apart into samples.
        return super().load(request)

    def samples(self, request: Request) -> list[Any]:
        samples = super().samples(request)
        if self._slot_of:
            self._note(request, samples)
        return samples

    def _note(self, request: Request, samples: Any) -> None:
        table = self._table.numpy()
        if table[-1]:
            self._slot_of = {}
            return
        names = _names(request.indices, request.sample_keys())
        if samples is not None and not (isinstance(samples, list) and len(samples) == len(names)):
            return  # `__getitems__` gives a batch.
        for place, name in enumerate(names):
            if (slot := self._slot_of.get(name)) is not None and not table[slot]:
                with suppress(Exception):  # What cannot be read stays unknown.
                    sample = self.dataset[name[0]] if samples is None else samples[place]
                    table[slot] = 1 + _checksum(sample, 0, _DEPTH)


def _names(indices: NDArray[Any], keys: NDArray[Any]) -> list[tuple[int, int]]:
    """The key tells the visits of one index apart, whose augmentation differs."""
    return list(zip(indices.tolist(), keys.tolist(), strict=True))


def _checksum(value: Any, crc: int, depth: int) -> int:
    """Of the values alone: whether they sit in a list, an array or a tensor does not enter."""
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        return zlib.crc32(value, crc)
    if isinstance(value, torch.Tensor):
        return _checksum(value.detach().cpu().to_dense().double().numpy(), crc, depth)
    is_list = isinstance(value, list | tuple)
    if (
        isinstance(value, numbers.Real | np.generic)
        or hasattr(type(value), "__array_interface__")
        or (is_list and set(map(type, value)) <= {int, float})
    ):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return zlib.crc32(array.astype("<f8").tobytes(), crc)
        value, is_list = array.ravel().tolist(), True
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif not is_list:
        return crc
    for item in value if depth else ():
        crc = _checksum(item, crc, depth - 1)
    return crc
