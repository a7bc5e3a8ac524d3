"""One checkpoint's files: a manifest, the state as JSON, and its tensors as safetensors."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.tree import Decoder, Encoder
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded, local
from samestep.errors import CheckpointError, raised_on_all_ranks

FORMAT = 1
MANIFEST = "manifest.json"
STATE = "state.json"


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were written."""


def write(
    folder: Path, state: Mapping[str, Any], facts: Mapping[str, Any], comm: Communicator
) -> None:
    """Fill an empty folder; the manifest comes last. Every rank must call."""
    import torch.distributed.checkpoint as dcp

    encoder = Encoder()
    tree = {name: encoder.encode(entry, name) for name, entry in state.items()}
    addresses: set[int] = set()
    tensors = {
        name: _unshared(tensor, addresses) if is_sharded(tensor) else _storable(tensor)
        for name, tensor in encoder.tensors.items()
        if tensor.numel() and (comm.rank == 0 or is_sharded(tensor))
    }
    comm.exchange(f"saving {folder.name}", None)
    with _plain_errors():
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(tensors, storage_writer=writer, process_group=comm.control, no_dist=comm.size == 1)

    def write_state() -> list[str]:
        _write_json(folder / STATE, tree)
        return sorted(path.name for path in folder.iterdir())

    names = comm.from_main("writing a checkpoint", write_state)
    files = _fingerprints(folder, names, comm)
    if missing := [name for name, found in files.items() if found is None]:
        raise raised_on_all_ranks(OSError(f"not every rank can read {missing[0]}"))
    if comm.rank == 0:
        manifest = {"format": FORMAT, **facts, "files": files}
        _write_json(folder / MANIFEST, manifest | {"checksum": _checksum(manifest)})
        sync_folder(folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise Damaged(f"its {MANIFEST} cannot be read ({type(error).__name__})") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise Damaged(f"its {MANIFEST} names no format")
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"{folder} has checkpoint format {manifest['format']}, which is newer than the "
            f"format {FORMAT} that this samestep reads. Upgrade samestep, or use another directory."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise Damaged(f"its {MANIFEST} does not match its checksum")
    return manifest


def verify(folder: Path, manifest: Mapping[str, Any], comm: Communicator) -> None:
    """Raise `Damaged` unless every file is as the manifest says. Every rank must call."""
    found = _fingerprints(folder, list(manifest["files"]), comm)
    for name, expected in manifest["files"].items():
        if (actual := found[name]) is None:
            raise Damaged(f"{name} is missing")
        if actual["bytes"] != expected["bytes"]:
            raise Damaged(f"{name} has {actual['bytes']:,} bytes, not {expected['bytes']:,}")
        if actual != expected:
            raise Damaged(f"{name} does not match its checksum")


def read_tree(folder: Path) -> dict[str, Any]:
    tree: dict[str, Any] = json.loads((folder / STATE).read_bytes())
    return tree


def load(folder: Path, manifest: Mapping[str, Any], node: Any, like: Any) -> Any:
    """A part of `read_tree`'s result as real state. A rank reads only its own shards."""
    import torch.distributed.checkpoint as dcp

    if strangers := {p.name for p in folder.glob("*.safetensors")} - set(manifest["files"]):
        raise CheckpointError(
            f"{folder} holds {sorted(strangers)}, which samestep did not write and torch would "
            "read as part of the checkpoint. Move that out of the folder."
        )
    decoder = Decoder()
    state = decoder.decode(node, like)
    tensors = {name: _real(tensor) for name, tensor in decoder.tensors.items() if tensor.numel()}
    if tensors:
        with _plain_errors():
            reader = dcp.HuggingFaceStorageReader(str(folder))
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    return state


def sync_folder(folder: Path) -> None:
    """Make a folder's entries survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _unshared(sharded: Tensor, addresses: set[int]) -> Tensor:
    """Tied shards are stored under both names, and safetensors refuses memory that it has seen."""
    address = local(sharded).untyped_storage().data_ptr()
    is_repeat = address in addresses
    addresses.add(address)
    return sharded.clone() if is_repeat else sharded


def _storable(tensor: Tensor) -> Tensor:
    # safetensors takes only contiguous tensors that share no memory.
    tensor = _real(tensor)
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return (
        tensor if is_whole else tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    )


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch reports failures as a BaseException that wraps each rank's error."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        raise raised_on_all_ranks(error) from None


def _fingerprints(
    folder: Path, names: Sequence[str], comm: Communicator
) -> dict[str, dict[str, Any] | None]:
    own = {name: _fingerprint(folder / name) for name in names[comm.rank :: comm.size]}
    found = {k: v for part in comm.exchange("checkpoint checksums", own) for k, v in part.items()}
    return {name: found[name] for name in names}


def _fingerprint(path: Path) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}
    except FileNotFoundError:
        return None


def _checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _write_json(path: Path, content: Any) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=1 if path.name == MANIFEST else None, allow_nan=False)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
