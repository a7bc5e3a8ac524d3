"""Send Python's file operations to the mirror, where the system allows no overlay.

The working directory is in the mirror already. This covers absolute paths, and what was too large
to copy.
"""

import builtins
import contextlib
import fcntl
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..sandbox.mirror import Mirror
from .patching import Call, argument, when_imported, wrap

# How each function treats its paths: `r` reads, `l` reads a link itself, `w` overwrites, `a`
# changes, `e` adds or removes a folder's entry, `m` moves, and `-` is not a path to open.
_OS = {
    "stat": "r",
    "access": "r",
    "listdir": "r",
    "chdir": "a",
    "lstat": "l",
    "readlink": "l",
    "truncate": "a",
    "chmod": "a",
    "chown": "a",
    "utime": "a",
    "setxattr": "a",
    "mkdir": "e",
    "mkfifo": "e",
    "remove": "e",
    "unlink": "e",
    "rmdir": "a",
    "symlink": "-e",
    "link": "ae",
    "rename": "me",
    "replace": "me",
}
# Functions that open a file in compiled code: the path's position and keyword, and its use.
_COMPILED = (
    ("torch", "save", 1, "f", "w"),
    ("torch", "load", 0, "f", "r"),
    ("torch.jit", "save", 1, "f", "w"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f", "w"),
    ("torch.jit", "load", 0, "f", "r"),
    ("safetensors", "serialize_file", 1, "filename", "w"),
    ("safetensors", "safe_open", 0, "filename", "r"),
    ("tokenizers", "Tokenizer.save", 1, "path", "w"),
    ("pyarrow", "memory_map", 0, "path", "r"),
    ("sqlite3", "connect", 0, "database", "a"),
)
_readlink = os.readlink


def _folder_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return _readlink(f"/proc/self/fd/{descriptor}")


class _Entry(os.PathLike[Any]):
    """What `os.scandir` yields, but seeing through the mirror's own links."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry], contextlib.closing[Any]):
    def __init__(self, folder: Any) -> None:
        names = os.listdir(folder)
        self.thing = (_Entry(folder, name) for name in names)
        self.close = self.thing.close

    def __next__(self) -> Any:
        return next(self.thing)


class Shield:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def install(self) -> None:
        wrap(builtins, "open", self._open, always=True)
        vars(io)["open"] = builtins.open
        when_imported("bz2", lambda module: vars(module).update(_builtin_open=builtins.open))
        when_imported("tokenize", lambda module: vars(module).update(_builtin_open=builtins.open))
        arounds: dict[str, Call] = {"open": self._os_open, "scandir": self._scandir}
        arounds |= {name: functools.partial(self._os, uses) for name, uses in _OS.items()}
        for name, around in arounds.items():
            original = getattr(os, name, None)
            wrap(os, name, around, always=True)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(getattr(os, name))
        for module, name, position, keyword, use in _COMPILED:
            when_imported(module, functools.partial(self._cover, name, position, keyword, use))

    def _cover(self, name: str, position: int, keyword: str, use: str, module: Any) -> None:
        def around(original: Call, *args: Any, **kwargs: Any) -> Any:
            path = argument(args, kwargs, position, keyword)
            path = path if str(path).startswith((":memory:", "file:")) else self._route(path, use)
            if position < len(args):
                return original(*args[:position], path, *args[position + 1 :], **kwargs)
            return original(*args, **{**kwargs, keyword: path})

        *owners, function = name.split(".")
        wrap(functools.reduce(getattr, owners, module), function, around, always=True)

    def _route(self, path: Any, use: str, dir_fd: int | None = None) -> Any:
        if use == "-" or not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return path
        mirror, given = self._mirror, os.fsdecode(path)
        given = given if dir_fd is None else os.path.join(_folder_of(dir_fd), given)
        name = mirror.name(given, follow=use in "rwa")
        if use in "rl" or mirror.is_free(name):
            place = mirror.place(name)
        elif use == "e":
            place = os.path.join(mirror.own(os.path.dirname(name)), os.path.basename(name))
        else:
            place = mirror.own(name, contents=use != "w", deep=use == "m")
        if place == given:
            return path
        return os.fsencode(place) if isinstance(path, bytes) else place

    def _os(self, uses: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        keywords = ("path",) if len(uses) == 1 else ("src", "dst")
        paths = [*args[: len(uses)], *(kwargs.pop(key) for key in keywords if key in kwargs)]
        uses = "l" if uses == "r" and kwargs.get("follow_symlinks") is False else uses
        routed = [
            self._route(path, use, kwargs.get(f"{keyword}_dir_fd", kwargs.get("dir_fd")))
            for path, use, keyword in zip(paths, uses, keywords, strict=False)
        ]
        return original(*routed, *args[len(uses) :], **kwargs)

    def _open(self, original: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if argument(args, kwargs, 5, "opener") is None:
            file = self._route(file, "w" if "w" in mode else "a" if set(mode) & set("ax+") else "r")
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Call, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        use = "w" if flags & os.O_TRUNC else "a" if writes else "r"
        return original(self._route(path, use, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _scandir(self, original: Call, path: Any = ".") -> Any:
        return original(path) if isinstance(path, int) else _Entries(os.fspath(path or "."))
