"""Small stand-ins for tensors: linear sketches of gradients, and hashes of samples."""

import dataclasses
import io
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..events import Sketch
from .journal import digest

# Primes, so that a bucket mixes the rows and the columns of any matrix.
_WIDTHS = (509, 251, 127, 61, 31, 13)
_LENGTH = 8192


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> torch.Tensor:
    """A dense local tensor. For a sharded one this is a collective, so every rank must call."""
    tensor = tensor.detach()
    result: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return result.to_dense() if result.is_sparse else result


class Sketcher:
    """Folds each of a list of parameters, or their gradients, into a few hundred sums."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        width = next((w for w in _WIDTHS if w * len(parameters) <= _LENGTH), _WIDTHS[-1])
        self.widths = [min(width, p.numel()) for p in parameters]
        self._starts = np.cumsum([0, *self.widths])

    def zeros(self) -> Sketch:
        return np.zeros(self._starts[-1])

    def add(self, sketch: Sketch, index: int, tensor: torch.Tensor) -> None:
        width = self.widths[index]
        if not width:
            return
        flat = whole(tensor).reshape(-1)
        if flat.is_complex():
            flat = torch.view_as_real(flat).reshape(-1)
        dtype = torch.promote_types(flat.dtype, torch.float32)
        even = len(flat) - len(flat) % width
        folded = flat[:even].view(-1, width).sum(0, dtype=dtype)
        folded[: len(flat) - even] += flat[even:]
        with np.errstate(invalid="ignore"):
            sketch[self._starts[index] : self._starts[index + 1]] += folded.cpu().numpy()

    def of(self, tensors: Iterable[torch.Tensor | None]) -> Sketch:
        sketch = self.zeros()
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                self.add(sketch, index, tensor)
        return sketch


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, Mapping):
        yield from tensors_in(list(value.values()), depth)
    elif depth and isinstance(value, list | tuple):
        for item in value[:64]:
            yield from tensors_in(item, depth - 1)
    elif depth and dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), depth)


def address(tensor: torch.Tensor) -> int | None:
    """Shared by a tensor and all its views."""
    kind = getattr(type(tensor), "samestep_plain", type(tensor))
    plain = kind is torch.Tensor and tensor.layout == torch.strided
    try:
        return tensor.untyped_storage().data_ptr() or None if plain else None
    except (RuntimeError, NotImplementedError):  # Inside vmap a tensor has no storage.
        return None


def row_hashes(tensors: Sequence[torch.Tensor]) -> list[str]:
    """One hash per row over all the tensors, blind to how far the rows were padded."""
    rows = [b""] * len(tensors[0])
    for tensor in tensors:
        tensor = tensor.detach().cpu()
        values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        for index, row in enumerate(values.reshape(len(values), -1)):
            rows[index] += _unpadded(row).tobytes()
    return [digest(row) for row in rows]


def _unpadded(row: Any) -> Any:
    if len(row) < 2:
        return row
    real = np.flatnonzero((row != 0) & (row != -100))
    return row[real[0] : real[-1] + 1] if len(real) else row[:0]


def _restore_tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape)


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch would write a row's whole storage, under a key that differs from run to run.
        if type(value) is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().cpu().contiguous().reshape(-1)
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            return _restore_tensor, (data.tobytes(), value.dtype, tuple(value.shape))
        return NotImplemented


def freeze(sample: Any) -> bytes | None:
    """Bytes that rebuild a sample, and that are equal for equal samples."""
    buffer = io.BytesIO()
    pickler = _SamplePickler(buffer)
    pickler.fast = True  # No memo, which would record which strings happen to be one object.
    try:
        pickler.dump(sample)
    except Exception:  # Anything can be a sample, and pickling runs its code.
        return None
    return buffer.getvalue()
