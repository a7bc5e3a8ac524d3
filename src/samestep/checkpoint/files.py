"""One checkpoint's files: a manifest, the state as JSON, and its tensors as safetensors."""

import copy
import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import torch

from samestep.checkpoint import shards
from samestep.checkpoint.tree import Decoder, Encoder
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, raised_on_all_ranks

T = TypeVar("T")

FORMAT = 1
MANIFEST = "manifest.json"
STATE = "state.json"
FROZEN = "frozen-"
"""Begins the names of the files that checkpoints share."""
# NFS keeps what it has seen of a folder for up to a minute.
SECONDS_FOR_SHARING = 60.0


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were written."""


class Content(NamedTuple):
    """What one rank writes of a checkpoint."""

    tree: dict[str, Any]
    facts: dict[str, Any]
    pieces: dict[str, shards.Piece]

    @classmethod
    def of(
        cls, state: Mapping[str, Any], facts: Mapping[str, Any], rank: int, home: torch.device
    ) -> "Content":
        encoder = Encoder(home)
        tree = {name: encoder.encode(entry, name) for name, entry in state.items()}
        return cls(tree, copy.deepcopy(dict(facts)), shards.own_pieces(encoder.tensors, rank))


def write(folder: Path, content: Content, comm: Communicator, present: Mapping[str, Any]) -> None:
    """Fill a new folder; the manifest comes last. Every rank must call.

    `present` has the fingerprints of the files that are there already. Each rank names and hashes
    its own files, since a listing can lag behind other hosts.
    """

    def write_own() -> dict[str, Any]:
        folder.mkdir(exist_ok=True)
        names = shards.write(folder, content.pieces, comm.rank)
        if comm.rank == 0:
            _write_json(folder / STATE, content.tree)
            names.append(STATE)
        sync_folder(folder)
        return {name: fingerprint(folder / name) for name in names}

    parts = [present, *on_each_rank(comm, write_own)]
    if comm.rank == 0:
        files = dict(sorted(pair for part in parts for pair in part.items()))
        for name, found in files.items():
            if not (found and is_visible(folder / name, found["bytes"])):
                raise OSError(f"rank 0 does not find {name}, which a rank has written")
        manifest = {"format": FORMAT, **content.facts, "files": files}
        _write_json(folder / MANIFEST, manifest | {"checksum": _checksum(manifest)})
        sync_folder(folder)


def on_each_rank(comm: Communicator, work: Callable[[], T]) -> list[T]:
    """What `work` returns on each. If a file fails on one, all raise."""
    own: Any = None
    problem = None
    try:
        own = work()
    except OSError as error:
        problem = str(error)
    parts, problems = zip(*comm.exchange("writing a checkpoint", (own, problem)), strict=True)
    if any(problems):
        raise raised_on_all_ranks(OSError(next(filter(None, problems))))
    return list(parts)


def is_visible(path: Path, size: int = 0, *, waits: bool = True) -> bool:
    """Whether a file that another rank wrote is here, once a network file system has had time."""
    deadline = time.monotonic() + waits * SECONDS_FOR_SHARING
    while True:
        # Opening asks the server, where `stat` may answer from a cache.
        with suppress(FileNotFoundError), path.open("rb") as file:
            if file.seek(0, os.SEEK_END) == size:
                return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)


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
    found = fingerprints(folder, list(manifest["files"]), comm)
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


def load(
    folder: Path,
    manifest: Mapping[str, Any],
    nodes: Mapping[str, Any],
    like: Mapping[str, Any],
    homes: Mapping[str, torch.device] = MappingProxyType({}),
) -> dict[str, Any]:
    """Parts of `read_tree`'s result as real state. A rank reads only its own shards.

    The tensors of the parts that `homes` names go back to the devices where they lived.
    """
    decoder, state = Decoder(), {}
    for name, node in nodes.items():
        decoder.home = homes.get(name)
        state[name] = decoder.decode(node, like[name])
    paths = [folder / name for name in manifest["files"] if name.endswith(".safetensors")]
    shards.read(paths, {name: shards.Piece.of(each) for name, each in decoder.tensors.items()})
    return state


def sync_folder(folder: Path) -> None:
    """Make a folder's entries survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def fingerprints(
    folder: Path, names: Sequence[str], comm: Communicator
) -> dict[str, dict[str, Any] | None]:
    own = {name: fingerprint(folder / name) for name in names[comm.rank :: comm.size]}
    found = {k: v for part in comm.exchange("checkpoint checksums", own) for k, v in part.items()}
    return {name: found[name] for name in names}


def fingerprint(path: Path) -> dict[str, Any] | None:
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
