"""Restores a damaged file of frozen weights, which every checkpoint that links to it needs.

Only a file that has the manifest's checksum takes the place of another.
"""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint import files, shards
from samestep.checkpoint.linking import FrozenFile, link, recorded
from samestep.checkpoint.store import Checkpoint, CheckpointStore
from samestep.checkpoint.tree import Encoder
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded
from samestep.errors import warn


class Mender:
    """For a run that has not loaded a checkpoint yet. `dump` gives the script's own state."""

    def __init__(
        self, store: CheckpointStore, dump: Callable[[], Mapping[str, Any]], comm: Communicator
    ) -> None:
        self._store, self._dump, self._comm = store, dump, comm
        self._hopeless: set[str] = set()

    def __call__(self, checkpoint: Checkpoint) -> bool:
        """Whether it has restored any of the checkpoint's files. Every rank must call."""
        known = {n: file for group in recorded(checkpoint.manifest) for n, file in group.items()}
        if not known or self._hopeless & known.keys():
            return False
        found = files.fingerprints(checkpoint.folder, list(known), self._comm)
        damaged = [name for name, file in known.items() if found[name] != file.fingerprint]
        encoder = Encoder()
        for name, entry in self._dump().items():
            encoder.encode(entry, name)
        for name in damaged:
            if not self._mend(name, known[name], encoder.tensors):
                self._hopeless.add(name)
                return False
        return bool(damaged)

    def _mend(self, name: str, file: FrozenFile, tensors: Mapping[str, Any]) -> bool:
        if not all(self._comm.exchange(f"mending {name}", tensors.keys() >= file.regions.keys())):
            return False
        pieces = {}
        for key, region in file.regions.items():
            whole = tensors[key].full_tensor() if is_sharded(tensors[key]) else tensors[key]
            if self._comm.rank == 0 and whole.ndim == len(region):
                offsets = [axis.start for axis in region] + [0] * whole.is_complex()
                values = whole[tuple(region)].to(
                    "cpu", memory_format=torch.contiguous_format, copy=True
                )
                pieces[key] = shards.Piece(values, offsets)
        return self._comm.from_main(f"restoring {name}", lambda: self._restore(name, file, pieces))

    def _restore(self, name: str, file: FrozenFile, pieces: Mapping[str, shards.Piece]) -> bool:
        scratch = self._store.scratch()
        try:
            scratch.mkdir()
            for path in shards.write_frozen(scratch, pieces):
                if files.fingerprint(path) == file.fingerprint:
                    return replace_damaged(self._store, name, file, path)
        except OSError as error:
            warn(f"{name} could not be written again: {error}.")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return False


def replace_damaged(store: CheckpointStore, name: str, file: FrozenFile, whole: Path) -> bool:
    """In every checkpoint that lists it, if `whole` exists. Whether all are whole. For rank 0."""
    verdicts: dict[Any, bool] = {}
    mended, left = [], []
    for folder in map(store.locate, store.names()):
        with suppress(files.Damaged):
            if files.read_manifest(folder)["files"].get(name) != file.fingerprint:
                continue
            path = folder / name
            identity = (path.stat().st_dev, path.stat().st_ino) if path.exists() else None
            if identity not in verdicts:
                verdicts[identity] = files.fingerprint(path) == file.fingerprint
            if verdicts[identity]:
                continue
            spare = store.scratch()
            try:
                link(whole, spare)
                spare.replace(path)
                files.sync_folder(folder)
                mended.append(folder.name)
            except OSError:
                spare.unlink(missing_ok=True)
                left.append(folder.name)
    if mended:
        warn(f"{name} was damaged in {mended}, and is restored from the model's frozen weights.")
    if left:
        warn(f"{name} is damaged in {left}, so they cannot be loaded.")
    return not left
