"""A copy-on-write view of every file system, made in a mount namespace of the trial's own.

The kernel keeps each change in a layer under the check's scratch folder, whoever makes it and by
whichever path. A user may not overlay a folder that has mounts below it, so such folders are
rebuilt, and their subfolders are overlaid one by one.
"""

import contextlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from . import kernel
from .mirror import is_within

_DEVICES = ("/dev", "/proc", "/sys")
_SMALL = 8 * 2**20


def _mount_points() -> dict[str, str]:
    """The kind of file system at each."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4])
        found[os.fsdecode(point)] = line.partition(b" - ")[2].split()[0].decode()
    return found


def service_sockets() -> list[str]:
    """An overlay cuts these off, and user names and GPU drivers are looked up through them."""
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    listening = b"00010000"
    paths = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[3] == listening}
    return [os.path.realpath(path) for path in paths if path[0] == "/" and os.path.exists(path)]


class Overlay:
    def __init__(self, directory: Path, cwd: Path, in_user_namespace: bool) -> None:
        self._scratch, self._cwd = str(directory.parent), str(cwd)
        self._root, self._layers = str(directory / "root"), directory / "layers"
        self._unprivileged = in_user_namespace
        self._mounts = _mount_points()
        self._numbers = itertools.count()

    def enter(
        self,
        caches: Iterable[str],
        replaced: Mapping[str, str],
        sockets: Iterable[str],
        in_memory: bool,
    ) -> None:
        """Make the view this process's root. `replaced` maps files to their stand-ins."""
        kernel.mount("none", "/", kernel.RECURSIVE | kernel.PRIVATE)
        kept = Path(self._scratch, "caches")
        for folder in (self._root, self._layers, kept):
            os.makedirs(folder, exist_ok=True)
        if in_memory:
            kernel.mount("tmpfs", str(self._layers), kind="tmpfs")
        self._rebuild("/")
        if is_within(self._cwd, _DEVICES):
            self._overlay(self._cwd)
        # A cache keeps its layer from trial to trial, or each would prepare the data again.
        for number, cache in enumerate([] if in_memory else caches):
            if not is_within(self._cwd, [cache]):
                with contextlib.suppress(OSError):
                    os.makedirs(self._root + cache, exist_ok=True)
                    self._overlay(cache, kept / str(number))
        for path, stand_in in replaced.items():
            kernel.mount(stand_in, self._root + path, kernel.BIND)
        for path in sockets:
            with contextlib.suppress(OSError):
                if not os.path.exists(self._root + path):
                    Path(self._root + path).touch()
                kernel.mount(path, self._root + path, kernel.BIND)
        os.makedirs(self._root + self._scratch, exist_ok=True)
        kernel.mount(self._scratch, self._root + self._scratch, kernel.BIND)
        os.chroot(self._root)
        os.chdir(self._cwd)

    def _rebuild(self, folder: str) -> None:
        for entry in list(os.scandir(folder)):
            path, target = entry.path, self._root + entry.path
            if entry.is_symlink():
                os.symlink(os.readlink(path), target)
            elif entry.is_dir():
                os.mkdir(target)
                self._cover(path)
            elif entry.is_file() and entry.stat().st_size <= _SMALL:
                with contextlib.suppress(PermissionError):
                    shutil.copy2(path, target)
            elif entry.is_file():
                Path(target).touch()
                self._show_read_only(path)

    def _cover(self, folder: str) -> None:
        if folder in _DEVICES:
            kernel.mount(folder, self._root + folder, kernel.BIND | kernel.RECURSIVE)
        elif folder != self._scratch:
            try:
                if self._mounts.get(folder) == "autofs":
                    self._show_read_only(folder)  # Its mounts come and go.
                    self._cover_used_below(folder)
                elif any(point.startswith(folder + "/") for point in self._mounts):
                    self._rebuild(folder)
                else:
                    self._overlay(folder)
            except OSError:
                if is_within(self._cwd, [folder]):
                    raise
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._show_read_only(folder)

    def _cover_used_below(self, folder: str) -> None:
        for point in self._mounts:
            if point.startswith(folder + "/") and is_within(self._cwd, [point]):
                self._overlay(point)

    def _show_read_only(self, path: str) -> None:
        kernel.mount(path, self._root + path, kernel.BIND | kernel.RECURSIVE)
        kernel.make_read_only(self._root + path)

    def _overlay(self, folder: str, layer: Path | None = None) -> None:
        layer = layer or self._layers / str(next(self._numbers))
        upper, work, lower = layer / "upper", layer / "work", Path(folder)
        for made in (upper, work, layer / "empty"):
            made.mkdir(parents=True, exist_ok=True)
        lower = lower if lower.exists() else layer / "empty"
        upper.chmod(stat.S_IMODE(lower.stat().st_mode) | stat.S_IRWXU)
        if self._unprivileged and is_within(self._cwd, [folder]):
            # The kernel could not copy the folders above it, which are often another user's.
            (upper / Path(self._cwd).relative_to(folder)).mkdir(parents=True, exist_ok=True)
        # By descriptor, because the options have no way to quote a name.
        handles = [os.open(path, os.O_RDONLY) for path in (lower, upper, work)]
        try:
            names = (f"/proc/self/fd/{handle}" for handle in handles)
            options = "lowerdir={},upperdir={},workdir={},".format(*names)
            options += "userxattr" if self._unprivileged else "redirect_dir=on"
            kernel.mount("overlay", self._root + folder, kind="overlay", options=options)
        finally:
            for handle in handles:
                os.close(handle)
