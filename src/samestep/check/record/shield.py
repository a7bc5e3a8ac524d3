"""Keep a trial run from changing files that were there before it.

A file that existed is copied on write into the run's folder, and deleting it only hides it. A
new file is made where the script asks, so that native code can read it, and is noted for
`remove_created`. The notes are files, because all processes of a run must agree.
"""

import builtins
import contextlib
import errno
import hashlib
import io
import os
import shutil
from functools import reduce
from pathlib import Path
from typing import Any

from .patching import Call, argument, when_imported, wrap

_stat, _lstat, _open, _unlink = os.stat, os.lstat, io.open, os.unlink
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")


def _exists(path: str) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def remove_created(directory: Path) -> None:
    """Remove what the run in `directory` created outside it."""
    for note in (directory / "shield").glob("*.created"):
        path = Path(os.fsdecode(note.read_bytes()))
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        elif os.path.lexists(path):
            path.unlink()
    shutil.rmtree(directory / "shield", ignore_errors=True)


class _Entries:
    """What `os.scandir` returns, less the hidden entries."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class Shield:
    def __init__(self, directory: Path) -> None:
        self._notes = str(directory / "shield")
        caches = [os.environ[name] for name in _CACHES if os.environ.get(name)]
        free = ["/dev", "/proc", "/sys", str(directory.parent), "~/.cache", "~/.triton", *caches]
        self._free = tuple(os.path.realpath(os.path.expanduser(path)) + os.sep for path in free)

    def install(self) -> None:
        wrap(builtins, "open", self._open)
        vars(io)["open"] = builtins.open
        when_imported("bz2", lambda module: vars(module).update(_builtin_open=builtins.open))
        wrap(os, "open", self._os_open)
        for name in ("stat", "lstat", "access"):
            self._wrap_os(name, self._inspect)
        for name in ("remove", "unlink", "rmdir"):
            self._wrap_os(name, self._remove)
        for name in ("rename", "replace"):
            self._wrap_os(name, self._rename)
        for name in ("symlink", "link"):
            self._wrap_os(name, self._link)
        for name in ("truncate", "chmod", "utime"):
            self._wrap_os(name, self._modify)
        self._wrap_os("mkdir", self._mkdir)
        self._wrap_os("listdir", self._listdir)
        self._wrap_os("scandir", self._scandir)
        wrap(shutil, "rmtree", self._rmtree)

    def cover_native_writers(self) -> None:
        """Functions that open their file in compiled code, out of sight of `open`."""

        def redirect(module: str, name: str, position: int, keyword: str, mode: str) -> None:
            def around(original: Call, *args: Any, **kwargs: Any) -> Any:
                path = self._route(argument(args, kwargs, position, keyword), mode)
                if position < len(args):
                    return original(*args[:position], path, *args[position + 1 :], **kwargs)
                return original(*args, **{**kwargs, keyword: path})

            *owners, function = name.split(".")
            when_imported(module, lambda m: wrap(reduce(getattr, owners, m), function, around))

        redirect("torch", "save", 1, "f", "w")
        redirect("torch", "load", 0, "f", "r")
        redirect("torch.jit", "save", 1, "f", "w")
        redirect("torch.jit", "RecursiveScriptModule.save", 1, "f", "w")
        redirect("torch.jit", "load", 0, "f", "r")
        for module in ("safetensors.torch", "safetensors.numpy"):
            redirect(module, "save_file", 1, "filename", "w")
            redirect(module, "load_file", 0, "filename", "r")
        redirect("tokenizers", "Tokenizer.save", 1, "path", "w")
        redirect("sqlite3", "connect", 0, "database", "a")

    def _wrap_os(self, name: str, around: Call) -> None:
        original = getattr(os, name)
        wrap(os, name, around)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(getattr(os, name))

    def _key(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
        """The one absolute name of a path, or None if it needs no shield."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(path)
        if not name or "\0" in name:
            return None
        if dir_fd is not None:
            name = os.path.join(f"/proc/self/fd/{dir_fd}", name)
        name = _resolve(name, follow)
        return None if (name + os.sep).startswith(self._free) or "__pycache__" in name else name

    def _note(self, key: str, kind: str) -> str:
        return f"{self._notes}/{hashlib.sha1(os.fsencode(key)).hexdigest()}.{kind}"

    def _mark(self, key: str, kind: str) -> None:
        with _open(self._note(key, kind), "wb") as note:
            note.write(os.fsencode(key))

    def _hidden(self, key: str) -> bool:
        return _exists(self._note(key, "hidden"))

    def _unhide(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _unlink(self._note(key, "hidden"))

    def _is_old(self, key: str) -> bool:
        """Whether the path was there before the run. A missing one is noted as the run's own."""
        # In this order, since another rank notes a path before it creates it.
        present = _exists(key)
        if any(_exists(self._note(str(p), "created")) for p in (key, *Path(key).parents)):
            return False
        if not present:
            self._mark(key, "created")
        return present

    def _route(self, path: Any, mode: str, dir_fd: int | None = None, follow: bool = True) -> Any:
        """Where to read (`r`), overwrite (`w`) or change (`a`) a path."""
        if mode == "r" and not _exists(self._notes + "/touched"):
            return path
        key = self._key(path, dir_fd, follow)
        if key is None:
            return path
        copy = self._note(key, "copy")
        if mode == "r":
            return copy if _exists(copy) or self._hidden(key) else path
        if not self._is_old(key) or _stat(key).st_mode & 0o170000 != 0o100000:
            return path
        self._touch()
        if mode == "a" and not _exists(copy) and not self._hidden(key):
            with _open(key, "rb") as old, _open(copy, "wb") as new:
                shutil.copyfileobj(old, new)
        self._unhide(key)
        return copy

    def _touch(self) -> None:
        """Reads pay for routing only once something old has been changed."""
        _open(self._notes + "/touched", "wb").close()

    def _open(self, original: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if argument(args, kwargs, 5, "opener") is None:
            how = "w" if "w" in mode else "a" if set(mode) & set("ax+") else "r"
            file = self._route(file, how)
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Call, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        how = "w" if flags & os.O_TRUNC else "a" if writes else "r"
        return original(self._route(path, how, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _inspect(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = original is not _lstat and kwargs.get("follow_symlinks", True)
        return original(self._route(path, "r", kwargs.get("dir_fd"), follow), *args, **kwargs)

    def _modify(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._route(path, "a", kwargs.get("dir_fd")), *args, **kwargs)

    def _remove(self, original: Call, path: Any, *, dir_fd: int | None = None) -> None:
        key = self._key(path, dir_fd, follow=False)
        if key is None or not _exists(key) or not self._is_old(key):
            original(path, dir_fd=dir_fd)
            return
        if self._hidden(key):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if original.__name__ == "rmdir" and os.listdir(key):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._touch()
        self._mark(key, "hidden")
        with contextlib.suppress(FileNotFoundError):
            _unlink(self._note(key, "copy"))

    def _rmtree(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        key = self._key(path, kwargs.get("dir_fd"), follow=False)
        if key is None or os.path.islink(key) or not os.path.isdir(key) or not self._is_old(key):
            original(path, *args, **kwargs)
            return
        for name in os.listdir(key):
            entry = os.path.join(key, name)
            is_folder = os.path.isdir(entry) and not os.path.islink(entry)
            (shutil.rmtree if is_folder else os.remove)(entry)
        os.rmdir(key)

    def _mkdir(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        key = self._key(path, kwargs.get("dir_fd"), follow=False)
        if key is not None and self._is_old(key) and self._hidden(key):
            self._unhide(key)
        else:
            original(path, *args, **kwargs)

    def _rename(self, original: Call, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._key(src, kwargs.get("src_dir_fd"), follow=False)
        target = self._key(dst, kwargs.get("dst_dir_fd"), follow=False)
        old_target = target is not None and self._is_old(target)
        if not old_target and not (source and _exists(source) and self._is_old(source)):
            original(src, dst, **kwargs)
        elif os.path.islink(source or src):
            link = os.readlink(source or src)
            if os.path.lexists(target or dst):
                os.remove(target or dst)
            os.symlink(link, target or dst)
            os.remove(source or src)
        elif os.path.isdir(source or src):
            shutil.copytree(source or src, target or dst, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source or src)
        else:
            shutil.copyfile(source or src, target or dst)
            os.remove(source or src)

    def _link(self, original: Call, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        key = self._key(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")), follow=False)
        if key is not None and self._is_old(key) and self._hidden(key):
            self._unhide(key)
            if original.__name__ == "symlink":
                src = os.path.join(os.path.dirname(key), os.fsdecode(src))
            dst = self._note(key, "copy")
        original(src, dst, *args, **kwargs)

    def _visible(self, folder: Any, name: Any) -> bool:
        if isinstance(folder, int) or not _exists(self._notes + "/touched"):
            return True
        key = self._key(os.path.join(os.fsdecode(folder or "."), os.fsdecode(name)), follow=False)
        return key is None or not self._hidden(key)

    def _listdir(self, original: Call, path: Any = ".") -> list[Any]:
        return [name for name in original(path) if self._visible(path, name)]

    def _scandir(self, original: Call, path: Any = ".") -> Any:
        if not _exists(self._notes + "/touched"):
            return original(path)
        with original(path) as entries:
            return _Entries([entry for entry in entries if self._visible(path, entry.name)])


def _resolve(path: str, follow: bool, hops: int = 40) -> str:
    """`os.path.realpath`, which cannot be used because it calls the wrapped `os.lstat`."""
    folder, name = os.path.split(os.path.join(os.getcwd(), path).rstrip(os.sep) or os.sep)
    if not name:
        return folder
    folder = _resolve(folder, True, hops)
    joined = os.path.normpath(os.path.join(folder, name))
    if follow and hops:
        with contextlib.suppress(OSError):
            return _resolve(os.path.join(folder, os.readlink(joined)), True, hops - 1)
    return joined
