"""A scratch copy of the file system, for machines that allow no overlay.

It starts as links to the real entries. A folder becomes a folder of links when something in it is
to change, and a file becomes a copy. So nothing real is ever written or removed.
"""

import contextlib
import io
import itertools
import os
import stat
import threading
from collections.abc import Iterable, Iterator

# The shield wraps these names, and calls this module.
_open, _lstat, _readlink, _listdir, _rename = io.open, os.lstat, os.readlink, os.listdir, os.rename
_mkdir, _symlink, _unlink, _chmod, _utime = os.mkdir, os.symlink, os.unlink, os.chmod, os.utime
LARGEST_COPY, _ALL_COPIES, _MOST_ENTRIES = 16 * 2**20, 256 * 2**20, 10_000
_THREADS = threading.RLock()


def is_within(path: str, folders: Iterable[str]) -> bool:
    return (path + "/").startswith(tuple(folder.rstrip("/") + "/" for folder in folders))


def _link_target(path: str) -> str | None:
    try:
        return _readlink(path)
    except OSError:
        return None


class Mirror:
    def __init__(self, root: str, free: Iterable[str]) -> None:
        self.root = root
        self._free = tuple(free)
        """Folders that are used as they are."""

    def create(self, cwd: str) -> None:
        """Copy the working directory, nearest files first, as far as that is cheap."""
        _symlink("/", self.root)
        self._unfold("")
        self.own(cwd)
        waiting, room = [cwd], _ALL_COPIES
        for path in itertools.islice(waiting, _MOST_ENTRIES):
            with contextlib.suppress(OSError):
                status = _lstat(path)
                if stat.S_ISDIR(status.st_mode) and not self.is_free(path):
                    self._unfold(path)
                    waiting += [os.path.join(path, name) for name in _listdir(path)]
                elif stat.S_ISLNK(status.st_mode):
                    # Or a program that the shield cannot reach would follow it to the real file.
                    target = _readlink(path)
                    _unlink(self.root + path)
                    _symlink(self.root * is_within(target, [cwd]) + target, self.root + path)
                elif stat.S_ISREG(status.st_mode) and status.st_size <= min(room, LARGEST_COPY):
                    self._unfold(path)
                    room -= status.st_size

    def is_free(self, name: str) -> bool:
        return is_within(name, self._free)

    def name(self, path: str, follow: bool = True, hops: int = 40) -> str:
        """The real, absolute name of what a path means to the trial."""
        folder, last = os.path.split(os.path.join(os.getcwd(), path).rstrip("/") or "/")
        if not last:
            return "/"
        folder = self.name(folder, True, hops)
        name = os.path.normpath(os.path.join(folder, last))
        if name == self.root:
            return "/"
        # Links under /proc and /dev name pipes and terminals, and not paths.
        if follow and hops and not is_within(name, ("/proc", "/dev/fd")):
            target = _link_target(self.place(name))
            if target is not None and not target.startswith("/proc/"):
                return self.name(os.path.join(folder, target), True, hops - 1)
        return name

    def place(self, name: str) -> str:
        """Where that name's contents are now."""
        untouched = self.is_free(name) or any(map(self._is_link, _steps(name)))
        return name if untouched else self.root + name

    def own(self, name: str, contents: bool = True, deep: bool = False) -> str:
        """Give the trial its own copy of a name, and return where it is."""
        if self.is_free(name):
            return name
        with _THREADS, _open(self.root + ".lock", "w") as lock:
            os.lockf(lock.fileno(), os.F_LOCK, 0)
            for step in _steps(name):
                if self._is_link(step):
                    self._unfold(step, contents)
        place = self.root + name
        if deep and os.path.isdir(place) and _link_target(place) is None:
            for child in _listdir(place):
                self.own(os.path.join(name, child), deep=True)
        return place

    def _is_link(self, name: str) -> bool:
        return _link_target(self.root + name) == name

    def _unfold(self, name: str, contents: bool = True) -> None:
        """Replace the link to a real entry by a copy of that entry."""
        place, status = self.root + name, _lstat(name or "/")
        if name and not self._is_link(name):
            return
        # Made aside, since another process may be reading through the link.
        new = f"{self.root}.{os.getpid()}.new"
        if stat.S_ISDIR(status.st_mode):
            children = _listdir(name or "/")
            _mkdir(new)
            for child in children:
                _symlink(f"{name}/{child}", f"{new}/{child}")
            _unlink(place)
        elif stat.S_ISLNK(status.st_mode):
            _symlink(_readlink(name), new)
        elif stat.S_ISREG(status.st_mode):
            with _open(name, "rb") as source, _open(new, "wb") as copy:
                while contents and (block := source.read(2**20)):
                    copy.write(block)
            _chmod(new, stat.S_IMODE(status.st_mode))
            _utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            return
        _rename(new, place)


def _steps(name: str) -> Iterator[str]:
    return itertools.accumulate(f"/{part}" for part in name.split("/") if part)
