"""Lists a run's checkpoints, and finds the one that a path, a name or a step stands for."""

import os
from pathlib import Path
from typing import NamedTuple

from samestep.arguments import whole_number
from samestep.checkpoint import files, pending
from samestep.checkpoint.best import Ranked
from samestep.checkpoint.store import Checkpoint, CheckpointStore, is_checkpoint, numbered
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, InputError, raised_on_all_ranks, warn


class Saved(NamedTuple):
    """One of a run's checkpoints."""

    step: int
    name: str | None
    """What `save` was given."""
    path: Path
    """Its folder, which `load_weights` takes."""
    value: float | None
    """What `save` was given as `by`."""


def checkpoints(directory: str | os.PathLike[str]) -> list[Saved]:
    """A run's checkpoints, oldest first. It reads no tensors. Any rank may call alone.

    The open step's are not among them, since they are written when it ends.
    """
    path = as_path(directory)
    if is_checkpoint(path) or (path.name == "checkpoints" and (path.parent / ".latest").exists()):
        raise InputError(f"{path} is a part of a run's directory. Pass the run's `directory`.")
    pending.wait(path)
    store, found = CheckpointStore(path, Communicator()), []
    for name in reversed(store.names()):
        try:
            manifest = files.read_manifest(folder := store.locate(name))
        except files.Damaged as damage:
            if folder.exists():  # Otherwise a live run has just pruned it.
                warn(f"{folder} is damaged, so it is not listed: {damage}.")
            continue
        step = manifest["step"]
        if ranked := Ranked.of(name, manifest):
            found.append(Saved(step, ranked.name, folder, ranked.score.value))
        else:
            found.append(Saved(step, None if name == numbered(step) else name, folder, None))
    return found


def as_path(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise InputError(f"`directory` is {directory!r:.200}. Pass a path.")
    return Path(directory).expanduser()


def as_name(checkpoint: int | str | None) -> str | None:
    if checkpoint is None or isinstance(checkpoint, str):
        return checkpoint
    return numbered(whole_number("checkpoint", checkpoint))


def find_checkpoint(
    path: Path, checkpoint: int | str | None = None, comm: Communicator | None = None
) -> Checkpoint:
    """A checkpoint whose files are verified. Every rank of `comm` must call; by default one alone.

    Args:
        path: A run's directory, a checkpoint's folder, or `DIRECTORY/checkpoints/NAME`.
        checkpoint: A step or a name in a run's directory. By default the newest.
    """
    comm, name = comm or Communicator(), as_name(checkpoint)
    folders, problem = comm.from_main("finding a checkpoint", lambda: _candidates(path, name))
    if not folders:
        raise raised_on_all_ranks(CheckpointError(problem))
    return CheckpointStore(path, comm).first_whole(folders, "Load another checkpoint.")


def _candidates(path: Path, name: str | None) -> tuple[list[Path], str]:
    """The folders to try in turn, and what to say if there are none."""
    if name is None and is_checkpoint(path):
        return [path], ""
    if name is None and path.absolute().parent.name == "checkpoints" and not path.exists():
        path, name = path.absolute().parent.parent, path.name
    store = CheckpointStore(path, Communicator())
    if folders := list(map(store.locate, store.matching(name))):
        return folders, ""
    if names := store.names():
        return [], f"{path} has no checkpoint {name}, only {names}."
    return [], f"There is no checkpoint in {path}. Pass a run's `directory`."
