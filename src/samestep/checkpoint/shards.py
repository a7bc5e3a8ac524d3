"""A checkpoint's tensors, as safetensors files that torch's distributed checkpoints can read too.

torch's own writer holds two more copies of all that it writes, and its reader knows fewer types.
"""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from samestep.checkpoint import digests
from samestep.checkpoint.compat import shard_offsets
from samestep.distributed.tensors import is_sharded, local, ranks_of

_PLACES = "DCP_SHARDING_INFO"
_LABELS = {"DCP_VERSION": "1.0", "format": "pt"}
# The other types of one byte are stored as plain bytes.
_KNOWN_BYTES = (torch.bool, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_LEAST_FILE_BYTES = 4 << 20


class Piece(NamedTuple):
    """A rank's part of a tensor."""

    values: Tensor
    offsets: list[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "Piece":
        return cls(local(tensor), _offsets(tensor))

    @property
    def region(self) -> list[slice]:
        return [slice(at, at + n) for at, n in zip(self.offsets, self.values.shape, strict=False)]

    def digest(self) -> bytes:
        return digests.of_tensor(self.values) + repr(self.offsets).encode()


def own_pieces(tensors: Mapping[str, Tensor], rank: int) -> dict[str, Piece]:
    """Those that this rank is to write."""
    return {n: Piece.of(t) for n, t in tensors.items() if _is_writer(t, rank)}


def write(folder: Path, pieces: Mapping[str, Piece], rank: int) -> list[str]:
    """Returns the files' names. A file ends once it needs as many copied bytes as one tensor."""
    groups, names = list(_groups({name: piece.values for name, piece in pieces.items()})), []
    for number, group in enumerate(groups, 1):
        names.append(f"shard-{rank + 1:05d}-model-{number:05d}-of-{len(groups):05d}.safetensors")
        _write_file(folder / names[-1], {name: pieces[name] for name in group}, group, _LABELS)
    return names


def write_frozen(folder: Path, pieces: Mapping[str, Piece]) -> dict[Path, list[str]]:
    """Returns each file's tensors. The same pieces give the same bytes, which mending needs."""
    written = {}
    for group in _groups({name: pieces[name].values for name in sorted(pieces)}):
        written[path := folder / uuid.uuid4().hex] = list(group)
        # safetensors writes several labels in a random order.
        _write_file(path, {name: pieces[name] for name in group}, group, {})
    return written


def read(paths: Iterable[Path], pieces: Mapping[str, Piece]) -> None:
    """Fill `pieces`. The files are mapped, so a rank reads only what its own shards hold."""
    for path in paths:
        with safe_open(path, "pt") as file:
            places = json.loads(file.metadata()[_PLACES])
            for name in places.keys() & pieces.keys():
                source, target = _as_stored(file.get_tensor(name)), _as_stored(pieces[name].values)
                starts = zip(places[name]["saved_offsets"], pieces[name].offsets, strict=False)
                for axis, (theirs, ours) in enumerate(starts):
                    start = max(theirs, ours)
                    stop = min(theirs + source.shape[axis], ours + target.shape[axis])
                    if stop <= start:
                        break
                    source = source.narrow(axis, start - theirs, stop - start)
                    target = target.narrow(axis, start - ours, stop - start)
                else:
                    target.copy_(source)


def _is_writer(tensor: Any, rank: int) -> bool:
    if not local(tensor).numel():
        return False
    if not is_sharded(tensor):
        return rank == 0
    # Where its mesh is one of several, the others hold copies.
    if 0 not in ranks_of(tensor.device_mesh):
        return False
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and index for placement, index in places)


def _offsets(tensor: Any) -> list[int]:
    """Where this rank's part begins in the whole tensor."""
    offsets = shard_offsets(tensor) if is_sharded(tensor) else [0] * tensor.ndim
    return offsets + [0] * tensor.is_complex()


def _groups(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, bool]]:
    """The names in each file, and whether each tensor must be copied."""
    limit = max([_LEAST_FILE_BYTES, *(tensor.nbytes for tensor in tensors.values())])
    group: dict[str, bool] = {}
    copied, storages = 0, set()
    for name, tensor in tensors.items():
        # safetensors takes only contiguous tensors that share no memory.
        storage = tensor.untyped_storage().data_ptr()
        is_lazy = tensor.is_conj() or tensor.is_neg()
        copies = is_lazy or storage in storages or not (tensor.is_cpu and tensor.is_contiguous())
        storages.add(storage)
        if copies and copied + tensor.nbytes > limit:
            yield group
            group, copied = {}, 0
        group[name] = copies
        copied += copies * tensor.nbytes
    if group:
        yield group


def _write_file(
    path: Path, pieces: Mapping[str, Piece], copies: Mapping[str, bool], labels: Mapping[str, str]
) -> None:
    stored = {n: _as_stored(_on_host(piece.values, copy=copies[n])) for n, piece in pieces.items()}
    places = {name: {"saved_offsets": piece.offsets} for name, piece in pieces.items()}
    try:
        save_file(stored, path, {_PLACES: json.dumps(places), **labels})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read.
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _on_host(tensor: Tensor, *, copy: bool) -> Tensor:
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=copy)


def _as_stored(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    is_unknown = tensor.itemsize == 1 and tensor.dtype not in _KNOWN_BYTES
    return tensor.view(torch.uint8) if is_unknown else tensor
