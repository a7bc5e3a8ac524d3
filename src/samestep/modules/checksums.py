"""Cheap digests of tensors, which stay on their device until they are needed."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from samestep.devices.transfers import numbers_of
from samestep.modules.attributes import is_plain

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RANKS_TOLERANCE = 1e-5


def mark_of(tensor: Tensor) -> tuple[int, int]:
    """Changes when it is replaced or written to, except through `.data`. It reads no value."""
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bit patterns, which almost any change of a value changes."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    kind = _INTEGERS[plain.itemsize]
    return plain.view(kind).sum(dtype=kind)  # A wider sum would copy the tensor.


def fingerprint(tensors: Iterable[Tensor]) -> list[float]:
    """Numbers that tell whether the ranks hold the same values, up to rounding."""
    numbers = []
    for flat in (each.detach().flatten() for each in tensors if is_plain(each)):
        flat = torch.view_as_real(flat.resolve_conj()).flatten() if flat.is_complex() else flat
        wide = flat if flat.dtype in (torch.float32, torch.float64) else flat.float()
        numbers += [half.dot(half) for half in wide.tensor_split(2)]
    return numbers_of(numbers)


def ranks_agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=_RANKS_TOLERANCE) or not math.isfinite(a + b)
        for a, b in zip(first, second, strict=True)
    )
