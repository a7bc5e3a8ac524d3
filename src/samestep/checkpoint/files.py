"""One checkpoint's files: a manifest, the state as JSON, and its tensors as safetensors."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samestep.checkpoint import shards
from samestep.checkpoint.tree import Decoder, Encoder
from samestep.distributed.communicator import Communicator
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
    encoder = Encoder()
    tree = {name: encoder.encode(entry, name) for name, entry in state.items()}
    comm.exchange(f"saving {folder.name}", None)
    problem = None
    try:
        shards.write(folder, encoder.tensors, comm)
    except OSError as error:
        problem = str(error)
    if problems := [each for each in comm.exchange("writing tensors", problem) if each]:
        raise raised_on_all_ranks(OSError(problems[0]))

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
    decoder = Decoder()
    state = decoder.decode(node, like)
    paths = [folder / name for name in manifest["files"] if name.endswith(".safetensors")]
    shards.read(paths, decoder.tensors)
    return state


def sync_folder(folder: Path) -> None:
    """Make a folder's entries survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
