"""Digests that tell, at the speed of memory, whether a tensor or a file is still the same.

They are never stored, and a tensor's may differ from device to device.
"""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

_BLOCK_BYTES = 16 << 10
_BLOCKS_AT_ONCE = 1024


def of_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def of_tensor(tensor: Tensor) -> bytes:
    """Of its type, shape and bits."""
    data = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    data = data.as_strided(data.shape, [1]).view(torch.uint8)  # A lone element has any stride.
    digest = xxhash.xxh3_128(f"{tensor.dtype}{tensor.shape}".encode())
    digest.update((data if data.is_cpu else condensed(data).cpu()).numpy().data)
    return digest.digest()


def condensed(data: Tensor) -> Tensor:
    """A thousandth of these bytes, so that an accelerator need not send them all.

    Each block becomes two sums of its 32-bit words times random 64-bit keys. Whatever the change
    to a block, the chance that both stay the same is at most 2^-64.
    """
    data = data.clone() if data.storage_offset() % 4 else data
    end, keys = len(data) - len(data) % _BLOCK_BYTES, _keys(data.device)
    blocks = data[:end].view(torch.int32).view(-1, 1, _BLOCK_BYTES // 4)
    sums = [(some * keys).sum(-1).view(-1) for some in blocks.split(_BLOCKS_AT_ONCE)]
    return torch.cat([torch.cat(sums).view(torch.uint8), data[end:]])


@cache
def _keys(device: torch.device) -> Tensor:
    bits = bytearray(np.random.default_rng().bytes(2 * 8 * _BLOCK_BYTES // 4))
    return torch.frombuffer(bits, dtype=torch.int64).view(2, -1).to(device)
