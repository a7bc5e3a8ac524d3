"""Records as bytes, which are equal for equal records.

That lets them be compared and sent, and keeps them safe from a stream that reuses its buffer and
from a `collate` that changes its samples. The bytes never enter a checkpoint.
"""

import io
import pickle
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from samestep.errors import InputError

# WebDataset notes where it found a record, which may differ between machines.
_PLACES = ("__url__", "__local_path__")
_HAS_PLACES = b"\0"


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _tensor(*parts: Any) -> torch.Tensor:
    return torch.from_numpy(_array(*parts))


def _viewed(raw: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return raw.view(dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    met_a_set = False

    def __init__(self, file: Any) -> None:
        super().__init__(file, 3)  # In later protocols a set passes `reducer_override` unseen.
        self.fast = True  # No memo, so it does not matter which parts are one object.

    def reducer_override(self, value: Any) -> Any:
        if value is set or value is frozenset:
            self.met_a_set = True
        # A tensor's own pickle holds an address, and all the storage that it is a view of.
        if type(value) is torch.Tensor and value.layout == torch.strided:
            value = value.detach().cpu()
            try:
                array = value.numpy()
            except TypeError:
                raw = value.contiguous().reshape(-1).view(torch.uint8)
                return _viewed, (raw, value.dtype, tuple(value.shape))
            return _tensor, (array.dtype.str, array.shape, array.tobytes())
        if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc":
            return _array, (value.dtype.str, value.shape, value.tobytes())
        return NotImplemented


class _SetPickler(_Pickler):
    """Sorts sets, whose order follows the process. It is called for every value, and so is slow."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (set, frozenset):
            return None
        return type(value), sorted(map(Freezer(), value))


class _SetUnpickler(pickle.Unpickler):
    def persistent_load(self, saved: Any) -> Any:
        kind, members = saved
        return kind(map(thaw, members))


class _WithSets:
    """Any unpickler turns it into the record."""

    def __init__(self, record: Any) -> None:
        self._file = io.BytesIO()
        _SetPickler(self._file).dump(record)

    def __reduce__(self) -> Any:
        return _with_sets, (self._file.getvalue(),)


def _with_sets(data: bytes) -> Any:
    return _SetUnpickler(io.BytesIO(data)).load()


class Freezer:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._pickler = _Pickler(SimpleNamespace(write=self._parts.append))

    def __call__(self, record: Any) -> bytes:
        if type(record) is not dict or _PLACES[0] not in record:
            return self._pickled(record)
        places = {name: record[name] for name in _PLACES if name in record}
        rest = {name: value for name, value in record.items() if name not in places}
        head = self._pickled(places)
        return _HAS_PLACES + len(head).to_bytes(4) + head + self._pickled(rest)

    def _pickled(self, record: Any) -> bytes:
        self._parts.clear()
        self._pickler.met_a_set = False
        try:
            self._pickler.dump(record)
            if self._pickler.met_a_set:
                return self._pickled(_WithSets(record))
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"A record of the stream cannot be pickled ({error}), so it cannot be buffered or "
                "compared. Let the stream give plain data, and make such objects in `decode`."
            ) from error
        return b"".join(self._parts)  # A single part is not copied.


def thaw(frozen: bytes) -> Any:
    if frozen[:1] != _HAS_PLACES:
        return pickle.loads(frozen)
    return pickle.loads(_rest(frozen)) | pickle.loads(frozen[5:])


def checksum_of(frozen: bytes, earlier: int = 0) -> int:
    """Of all but where the record was found."""
    return zlib.crc32(_rest(frozen) if frozen[:1] == _HAS_PLACES else frozen, earlier)


def _rest(frozen: bytes) -> memoryview:
    return memoryview(frozen)[5 + int.from_bytes(frozen[1:5]) :]
