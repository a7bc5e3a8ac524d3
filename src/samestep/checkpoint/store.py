"""A run's `checkpoints` folder. A checkpoint appears in it whole, by a rename, or not at all."""

import re
import shutil
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from samestep.checkpoint import files
from samestep.checkpoint.files import Damaged
from samestep.distributed.communicator import Communicator
from samestep.errors import (
    CheckpointError,
    InputError,
    is_raised_on_all_ranks,
    raised_on_all_ranks,
    warn,
)

_NUMBERED = re.compile(r"step-(\d{8,})")
_NAME = re.compile(r"\w[\w.=+ -]{0,99}(?<![. ])")
_SET_ASIDE = ".set-aside-"
# Hidden folders: one that is being written or deleted, and one that is being replaced.
_PARTIAL, _REPLACED = ".samestep-partial", ".samestep-replaced"


class Checkpoint(NamedTuple):
    folder: Path
    manifest: dict[str, Any]


def numbered(step: int) -> str:
    return f"step-{step:08d}"


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _SET_ASIDE in name:
        raise InputError(f'{name!r} cannot name a checkpoint. Use a plain word, such as "best".')
    if _NUMBERED.fullmatch(name):
        raise InputError(f"The name {name!r} is kept for `save()` with no name. Choose another.")


def is_checkpoint(folder: Path) -> bool:
    """Whether samestep seems to have written this folder, whole or not."""
    has_shards = any(folder.glob("shard-*-model-*.safetensors"))
    return (folder / files.MANIFEST).exists() + (folder / files.STATE).exists() + has_shards >= 2


class CheckpointStore:
    def __init__(self, directory: Path, comm: Communicator) -> None:
        self.folder = directory / "checkpoints"
        self._latest = directory / ".latest"
        """Names the last checkpoint, which another host's listing may not show yet."""
        self._comm = comm
        self._damaged: set[str] = set()

    def names(self) -> list[str]:
        """The checkpoints, newest first."""
        folders = self.folder.iterdir() if self.folder.is_dir() else []
        names = {path.name.removesuffix(_REPLACED).removeprefix(".") for path in folders}
        with suppress(FileNotFoundError):
            names.update(filter(_NAME.fullmatch, [self._latest.read_text("utf-8", "replace")]))
        found = [n for n in names if _SET_ASIDE not in n and is_checkpoint(self.locate(n))]
        return sorted(found, key=self._age, reverse=True)

    def locate(self, name: str) -> Path:
        """A checkpoint's folder, also if a kill came between the two renames that replace it."""
        folder, replaced = self.folder / name, self._hidden(name, _REPLACED)
        return replaced if replaced.exists() and not folder.exists() else folder

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Every rank must call."""
        problems = []
        for name in self._comm.from_main("finding checkpoints", self.names):
            try:
                checkpoint = open_checkpoint(self.locate(name), self._comm)
            except Damaged as damage:
                self._damaged.add(name)
                problems.append(f"{self.folder / name} is damaged: {damage}.")
                continue
            if problems and self._comm.rank == 0:
                warn(f"{' '.join(problems)} It is kept, and {name} is used instead.")
            return checkpoint
        if problems:
            raise CheckpointError(
                f"{' '.join(problems)} No whole checkpoint is left. Restore one from a backup, or "
                "use another directory to start again."
            )
        return None

    def save(self, name: str, content: files.Content, comm: Communicator) -> None:
        """Every rank must call."""
        # No name is used twice, so no host can remember an earlier folder under it.
        partial = self._hidden(f"{name}-{comm.exchange(name, uuid.uuid4().hex)[0]}", _PARTIAL)
        try:
            self.folder.mkdir(exist_ok=True)
            files.write(partial, content, comm)
            comm.from_main(f"publishing {name}", lambda: self._publish(partial, name))
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            failure = CheckpointError(
                f"Checkpoint {name} could not be written in {self.folder}: {error}. The earlier "
                "checkpoints are whole. Free some space or mend the permissions, and run again."
            )
            raise (
                raised_on_all_ranks(failure) if is_raised_on_all_ranks(error) else failure
            ) from error

    def prune(self, keep: int, newest_step: int) -> None:
        """Delete our own numbered checkpoints but the newest `keep`. For rank 0."""
        ours = [
            name
            for name in self.names()
            if (match := _NUMBERED.fullmatch(name))
            and int(match[1]) <= newest_step
            and self._step_if_ours(name) == int(match[1])
        ]
        for name in ours[keep:]:
            self._delete(self.folder / name)

    def tidy(self) -> None:
        """Clear away what a kill left behind. For rank 0, with the directory locked."""
        for replaced in filter(Path.exists, self.folder.glob(f".*{_REPLACED}")):
            folder = self.folder / replaced.name[1:].removesuffix(_REPLACED)
            if folder.exists():
                self._delete(replaced)
            else:
                replaced.rename(folder)
        for partial in self.folder.glob(f".*{_PARTIAL}"):
            shutil.rmtree(partial, ignore_errors=True)

    def _delete(self, folder: Path) -> None:
        """Renamed first, so that half of it is never taken for a checkpoint."""
        doomed = folder.rename(self._hidden(uuid.uuid4().hex, _PARTIAL))
        shutil.rmtree(doomed, ignore_errors=True)

    def _publish(self, partial: Path, name: str) -> None:
        folder, replaced = self.folder / name, self._hidden(name, _REPLACED)
        if self._step_if_ours(name) is not None and folder.exists():
            if replaced.exists():
                self._delete(replaced)
            folder.rename(replaced)
        elif folder.exists() or folder.is_symlink():
            spares = (self.folder / f"{name}{_SET_ASIDE}{number}" for number in count(1))
            spare = folder.rename(next(path for path in spares if not path.exists()))
            warn(f"{folder} was in the way of a new checkpoint, and is now {spare.name}.")
        partial.rename(folder)
        files.sync_folder(self.folder)
        self._latest.write_text(name, "utf-8")
        self._damaged.discard(name)
        if replaced.exists():
            self._delete(replaced)

    def _step_if_ours(self, name: str) -> int | None:
        folder = self.locate(name)
        if name in self._damaged or folder.is_symlink() or not folder.is_dir():
            return None
        try:
            return int(files.read_manifest(folder)["step"])
        except Damaged:
            return None

    def _age(self, name: str) -> tuple[int, bool, str]:
        if match := _NUMBERED.fullmatch(name):
            return int(match[1]), True, name
        return self._step_if_ours(name) or 0, False, name

    def _hidden(self, name: str, suffix: str) -> Path:
        return self.folder / f".{name}{suffix}"


def open_checkpoint(folder: Path, comm: Communicator) -> Checkpoint:
    manifest = files.read_manifest(folder)
    files.verify(folder, manifest, comm)
    return Checkpoint(folder, manifest)
