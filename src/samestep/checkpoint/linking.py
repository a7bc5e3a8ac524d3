"""Puts the files of frozen weights in a new checkpoint: as hard links, or by writing them."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from samestep.checkpoint import digests, files, shards
from samestep.checkpoint.shards import Piece
from samestep.distributed.communicator import Communicator


class FrozenFile(NamedTuple):
    fingerprint: dict[str, Any]
    """Its entry in the manifest's `files`."""
    regions: dict[str, list[slice]]
    """What it holds of each tensor."""
    digest: bytes | None = None
    """Quicker to check than the fingerprint. None if another process wrote it."""


Group = dict[str, FrozenFile]
"""Files, by name, that together hold some tensors whole."""


def names_in(group: Group) -> set[str]:
    return {name for file in group.values() for name in file.regions}


def recorded(manifest: Mapping[str, Any]) -> list[Group]:
    return [
        {
            name: FrozenFile(manifest["files"][name], {k: _region(v) for k, v in held.items()})
            for name, held in group.items()
        }
        for group in manifest.get("frozen", ())
    ]


def link(source: Path, target: Path) -> None:
    """Or copy, where the file system has no links or no more of them."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
        with target.open("rb+") as file:
            os.fsync(file.fileno())


class Linker:
    """For the checkpoints of one step.

    Args:
        source: The checkpoint that has the files of `groups`.
        groups: Those whose tensors have not changed.
        new: The tensors of each group that is to be written.
        live: This rank's pieces of `groups` in the model itself, with their digests at the save.
        doubted: The source's files that may be damaged.
    """

    def __init__(
        self,
        source: Path,
        groups: list[Group],
        new: list[list[str]],
        live: Mapping[str, tuple[Piece, bytes]],
        doubted: Group,
    ) -> None:
        self.groups, self.doubted = groups, doubted
        self._source, self._new, self._live = source, new, live
        self._is_checked = False

    def fill(self, folder: Path, content: files.Content, comm: Communicator) -> None:
        """Write a whole checkpoint. Every rank must call."""
        groups, pieces = self._new, content.pieces
        if self.groups:
            groups = groups + self._link(folder, comm)
        if groups:
            written = files.on_each_rank(comm, lambda: self._write(folder, groups, pieces))
            for parts in zip(*written, strict=True):
                self.groups.append({name: file for part in parts for name, file in part.items()})
        self._source, self._new, self._is_checked = folder, [], True
        held = {name for group in self.groups for name in names_in(group)}
        record = [
            {n: {k: _text(v) for k, v in file.regions.items()} for n, file in group.items()}
            for group in self.groups
        ]
        rest = content._replace(
            facts=content.facts | ({"frozen": record} if record else {}),
            pieces={name: piece for name, piece in pieces.items() if name not in held},
        )
        present = {name: file.fingerprint for group in self.groups for name, file in group.items()}
        files.write(folder, rest, comm, present)

    def _link(self, folder: Path, comm: Communicator) -> list[list[str]]:
        """Returns the tensors of the groups that are damaged, which are left out."""
        known = {name: file for group in self.groups for name, file in group.items()}

        def link_all() -> list[str]:
            folder.mkdir()
            linked = []
            for name, file in known.items():
                with suppress(OSError):  # It is written instead, which may fail in its turn.
                    link(self._source / name, folder / name)
                    if (folder / name).stat().st_size == file.fingerprint["bytes"]:
                        linked.append(name)
            return linked

        # Rank 0 links, since it has renamed the source, which other hosts may not see yet.
        linked = files.on_each_rank(comm, link_all if comm.rank == 0 else list)[0]
        own = linked[comm.rank :: comm.size]
        parts = files.on_each_rank(
            comm, lambda: {n: self._check(folder / n, known[n]) for n in own}
        )
        whole = {name: file for part in parts for name, file in part.items() if file}
        damaged = [group for group in self.groups if group.keys() - whole.keys()]
        self.doubted |= {name: file for name, file in known.items() if name not in whole}
        self.groups = [
            {n: whole[n] for n in group} for group in self.groups if group not in damaged
        ]
        if damaged:
            spare = [folder / n for group in damaged for n in group if comm.rank == 0]
            files.on_each_rank(comm, lambda: _unlink(spare))
        return [sorted(names_in(group)) for group in damaged]

    def _check(self, path: Path, file: FrozenFile) -> FrozenFile | None:
        """Its size and time can be as they were while its contents are not."""
        if self._is_checked:
            return file
        with suppress(OSError):
            if files.is_visible(path, file.fingerprint["bytes"]):
                digest = digests.of_file(path)
                if file.digest == digest or files.fingerprint(path) == file.fingerprint:
                    return file._replace(digest=digest)
        return None

    def _write(
        self, folder: Path, groups: list[list[str]], pieces: Mapping[str, Piece]
    ) -> list[Group]:
        folder.mkdir(exist_ok=True)
        written: list[Group] = []
        for names in groups:
            own = {n: pieces[n] for n in names if n in pieces}
            own |= {n: self._as_at_the_save(n) for n in names if n in self._live}
            written.append({})
            for path, held in shards.write_frozen(folder, own).items():
                found = files.fingerprint(path)
                assert found is not None
                regions = {name: own[name].region for name in held}
                named = path.rename(folder / f"{files.FROZEN}{found['sha256'][:16]}.safetensors")
                written[-1][named.name] = FrozenFile(found, regions, digests.of_file(named))
        return written

    def _as_at_the_save(self, name: str) -> Piece:
        """No copy was made then, and training has gone on since."""
        piece, digest = self._live[name]
        copy = piece._replace(values=piece.values.clone())
        if copy.digest() != digest:
            raise OSError(f"the file that held `{name}` is damaged, and training has changed it")
        return copy._replace(values=copy.values.cpu())


def _unlink(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _text(region: list[slice]) -> str:
    return ",".join(f"{axis.start}:{axis.stop}" for axis in region)


def _region(text: str) -> list[slice]:
    return [slice(*map(int, axis.split(":"))) for axis in text.split(",") if axis]
