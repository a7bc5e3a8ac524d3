"""A run's `checkpoints` folder. A checkpoint appears in it whole, by a rename, or not at all."""

import functools
import re
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from samestep.checkpoint import files
from samestep.checkpoint.best import Ranked, best_first, name_in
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
_WRITTEN = re.compile(rf"\.(.+)-[0-9a-f]{{32}}{_PARTIAL}")


class Checkpoint(NamedTuple):
    folder: Path
    manifest: dict[str, Any]


Mend = Callable[[Checkpoint], bool]
"""Tries to restore a damaged checkpoint's files, and tells whether it has."""


def numbered(step: int) -> str:
    return f"step-{step:08d}"


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _SET_ASIDE in name:
        raise InputError(f'{name!r} cannot name a checkpoint. Use a plain word, such as "best".')
    if _NUMBERED.fullmatch(name):
        raise InputError(f"The name {name!r} is kept for `save()` with no name. Choose another.")


def is_checkpoint(folder: Path) -> bool:
    """Whether samestep seems to have written this folder, whole or not."""
    has_shards = any(
        any(folder.glob(f"{start}*.safetensors")) for start in ("shard-*-model-", files.FROZEN)
    )
    return (folder / files.MANIFEST).exists() + (folder / files.STATE).exists() + has_shards >= 2


class CheckpointStore:
    def __init__(self, directory: Path, comm: Communicator) -> None:
        self.folder = directory / "checkpoints"
        self._latest = directory / ".latest"
        """Names the last checkpoint, which another host's listing may not show yet."""
        self._comm = comm
        self._damaged: set[str] = set()
        self._whole: set[str] = set()
        """Those that this process has verified or written."""

    def names(self) -> list[str]:
        """The checkpoints, newest first."""
        found = [name for name in self._unsorted() if is_checkpoint(self.locate(name))]
        return sorted(found, key=self._age, reverse=True)

    def _unsorted(self) -> list[str]:
        folders = self.folder.iterdir() if self.folder.is_dir() else []
        names = {path.name.removesuffix(_REPLACED).removeprefix(".") for path in folders}
        with suppress(FileNotFoundError):
            latest = self._latest.read_text("utf-8", "replace")
            if _NAME.fullmatch(name_in(latest) or latest):
                names.add(latest)
        return [name for name in names if _SET_ASIDE not in name]

    def locate(self, name: str) -> Path:
        """A checkpoint's folder, also if a kill came between the two renames that replace it."""
        folder, replaced = self.folder / name, self._hidden(name, _REPLACED)
        return replaced if replaced.exists() and not folder.exists() else folder

    def matching(self, name: str | None) -> list[str]:
        """The checkpoints that a name, or a step's numbered name, stands for, by preference."""
        if name is None:
            return self.names()
        if match := _NUMBERED.fullmatch(name):
            return [each for each in self.names() if self._age(each)[0] == int(match[1])]
        ranked = [each.folder for each in self.ranking(name)]
        return ranked or [name] * is_checkpoint(self.locate(name))

    def newest(self, mend: Mend | None = None) -> Checkpoint | None:
        """The newest checkpoint that is whole. Every rank must call."""
        names = self._comm.from_main("finding checkpoints", self.names)
        fix = (
            "No whole checkpoint is left. Restore one from a backup, or use another directory to "
            "start again."
        )
        return self.first_whole(list(map(self.locate, names)), fix, mend) if names else None

    def first_whole(
        self, folders: Sequence[Path], fix: str, mend: Mend | None = None
    ) -> Checkpoint:
        """Every rank must call."""
        problems = []
        for folder in folders:
            try:
                checkpoint = self._open(folder, self._comm, mend)
            except Damaged as damage:
                problems.append(f"{folder} is damaged: {damage}.")
                continue
            if problems and self._comm.rank == 0:
                warn(f"{' '.join(problems)} It is kept, and {folder.name} is used instead.")
            return checkpoint
        if any(f": {files.FROZEN}" in problem for problem in problems):
            fix += (
                f" Checkpoints share the files named {files.FROZEN}*. A run restores one as it "
                "resumes, if the script's own frozen weights are the same."
            )
        raise CheckpointError(f"{' '.join(problems)} {fix}")

    def ranking(self, name: str) -> list[Ranked]:
        """Those that were saved under `name` with a score, the best first."""
        folders = [each for each in self._unsorted() if name_in(each) == name]
        found = [Ranked.of(each, self._manifest_if_ours(each) or {}) for each in folders]
        return best_first(filter(None, found))

    def whole_ranking(self, name: str, comm: Communicator) -> list[Ranked]:
        """Without the damaged, which must not keep a whole one out. Every rank must call."""
        ranking = comm.from_main(
            f"ranking {name}", lambda: [(r, r.folder in self._whole) for r in self.ranking(name)]
        )
        whole = []
        for ranked, is_known in ranking:
            try:
                if not is_known:
                    self._open(self.locate(ranked.folder), comm)
                whole.append(ranked)
            except Damaged as damage:
                if comm.rank == 0:
                    folder = self.folder / ranked.folder
                    warn(f"{folder} is damaged: {damage}. It is kept, but is no longer ranked.")
        return whole

    def save(self, writers: Mapping[str, Callable[[Path], None]], comm: Communicator) -> None:
        """One step's checkpoints, each with what fills its folder. Every rank must call."""
        # No name is used twice, so no host can remember an earlier folder under it.
        unique = comm.exchange(f"writing {list(writers)}", uuid.uuid4().hex)[0]
        partials = {name: self._hidden(f"{name}-{unique}", _PARTIAL) for name in writers}
        try:
            for name, write in writers.items():
                self.folder.mkdir(exist_ok=True)
                write(partials[name])
            # All are written first, since a resume from one would never write the others.
            for name, partial in partials.items():
                publish = functools.partial(self._publish, partial, name)
                comm.from_main(f"publishing {name}", publish)
        except OSError as error:
            for partial in partials.values():
                shutil.rmtree(partial, ignore_errors=True)
            failure = CheckpointError(
                f"Checkpoint {name} could not be written in {self.folder}: {error}. The earlier "
                "checkpoints are whole. Free some space or mend the permissions, and run again."
            )
            raise (
                raised_on_all_ranks(failure) if is_raised_on_all_ranks(error) else failure
            ) from error

    def prune_ranking(self, name: str, keep: int) -> None:
        """Delete all of that name but the best `keep`. For rank 0."""
        ranking = self.ranking(name)
        for ranked in ranking[keep:]:
            self._delete(self.folder / ranked.folder)
        if ranking and (step := self._step_if_ours(name)) is not None:
            # It may be better than any of them, so it is not deleted.
            folder, spare = self.folder / name, self.folder / f"{name}-unranked-{step:08d}"
            if not spare.exists():
                folder.rename(spare)
                warn(
                    f"{folder} was saved without `by`, so it is not ranked. It is now {spare.name}."
                )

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
        for partial in list(self.folder.glob(f".*{_PARTIAL}")):
            match, step = _WRITTEN.fullmatch(partial.name), self._step_if_ours(partial.name)
            if match and step and step in map(self._step_if_ours, self.names()[:1]):
                self._publish(partial, match[1])  # Another of its step was published already.
            elif partial.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
            else:
                partial.unlink()
        for name in {name_in(each) or "step" for each in self._unsorted()} - {"step"}:
            if ranking := self.ranking(name):
                keep = max(ranking, key=lambda ranked: ranked.step).score.keep
                if len(ranking) > keep:
                    self.whole_ranking(name, Communicator())
                self.prune_ranking(name, keep)

    def scratch(self) -> Path:
        """A name that is not in use, and that `tidy` clears away."""
        return self._hidden(uuid.uuid4().hex, _PARTIAL)

    def _open(self, folder: Path, comm: Communicator, mend: Mend | None = None) -> Checkpoint:
        checkpoint = None
        try:
            checkpoint = Checkpoint(folder, files.read_manifest(folder))
            files.verify(*checkpoint, comm)
        except Damaged:
            if checkpoint and mend and mend(checkpoint):
                return self._open(folder, comm)
            self._damaged.add(folder.name)
            raise
        self._damaged.discard(folder.name)
        self._whole.add(folder.name)
        return checkpoint

    def _delete(self, folder: Path) -> None:
        """Renamed first, so that half of it is never taken for a checkpoint."""
        doomed = folder.rename(self.scratch())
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
        self._whole.add(name)
        if replaced.exists():
            self._delete(replaced)

    def _step_if_ours(self, name: str) -> int | None:
        return int(manifest["step"]) if (manifest := self._manifest_if_ours(name)) else None

    def _manifest_if_ours(self, name: str) -> dict[str, Any] | None:
        folder = self.locate(name)
        if name in self._damaged or folder.is_symlink() or not folder.is_dir():
            return None
        try:
            return files.read_manifest(folder)
        except Damaged:
            return None

    def _age(self, name: str) -> tuple[int, bool, str]:
        if match := _NUMBERED.fullmatch(name):
            return int(match[1]), True, name
        step = self._step_if_ours(name)
        if step is None and name_in(name) and not self.locate(name).is_symlink():
            step = int(name.rpartition("-")[2])  # So that a resume says that it is passed over.
        return step or 0, False, name

    def _hidden(self, name: str, suffix: str) -> Path:
        return self.folder / f".{name}{suffix}"
