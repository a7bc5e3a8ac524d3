"""Records as bytes, which are equal for equal records.

That lets them be compared and sent, and keeps them safe from a stream that reuses its buffer and
from a `collate` that changes its samples. The bytes never enter a checkpoint.
"""

import io
import pickle
from typing import Any

import numpy as np
import torch

from samestep.errors import InputError


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _tensor(*parts: Any) -> torch.Tensor:
    return torch.from_numpy(_array(*parts))


def _viewed(raw: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return raw.view(dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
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


class Freezer:
    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._pickler = _Pickler(self._file, 4)
        self._pickler.fast = True  # No memo, so it does not matter which parts are one object.

    def __call__(self, record: Any) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        try:
            self._pickler.dump(record)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"A record of the stream cannot be pickled ({error}), so it cannot be buffered or "
                "compared. Let the stream give plain data, and make such objects in `decode`."
            ) from error
        return self._file.getvalue()


thaw = pickle.loads
