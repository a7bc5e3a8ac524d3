"""Which code a run is. It holds no path, remote, argument or variable, where secrets may be."""

import hashlib
import inspect
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<")
_INSTALLED = re.compile("(site|dist)-packages")
_AUTOCAST = re.compile(rb"^[^#\n]*\bautocast\((?!.*enabled=False)", re.MULTILINE)
_MOST_MODULES = 500
_GIT_SECONDS = 5


def code_facts() -> dict[str, Any]:
    """The commit, and a digest of each of the user's files that is loaded."""
    # The outermost is the main one, unless that is a tool's.
    script, files = next(reversed(_running()), None), {}
    for name, module in sorted(sys.modules.copy().items()):
        # Not `getattr`, which would wake a lazy module.
        space = object.__getattribute__(module, "__dict__") if type(module) is ModuleType else {}
        if is_users_file(file := space.get("__file__")) and file != script:
            files[f"module {name}"] = file
    files = ({"script": script} if script else {}) | dict(list(files.items())[:_MOST_MODULES])
    read = {name: found for name, file in files.items() if (found := _read(file))}
    facts = _git(Path(script).parent if script else Path.cwd())
    return facts | {name: digest for name, (digest, _) in read.items()}


def may_autocast(classes: Iterable[type]) -> bool:
    """Whether the loop's files, or those of these classes, call `autocast` themselves."""
    homes = (getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in classes)
    files = {*_running(), *filter(is_users_file, homes)}
    return any(found[1] for found in map(_read, files) if found)


def _running() -> list[str]:
    """The user's files on the stack, from the innermost."""
    frame, found = inspect.currentframe(), []
    while frame:
        if is_users_file(file := frame.f_code.co_filename) and Path(file).is_file():
            found.append(file)
        frame = frame.f_back
    return found


def is_users_file(file: Any) -> bool:
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and not file.startswith(_NOT_THE_USERS)
        and not _INSTALLED.search(file)
    )


@cache
def _read(file: str) -> tuple[str, bool] | None:
    """Once, since what runs is the file as it was first read."""
    try:
        source = Path(file).read_bytes().replace(b"\r\n", b"\n")
    except OSError:
        return None
    return _digest(source), b"autocast(" in source and bool(_AUTOCAST.search(source))


@cache
def _git(folder: Path) -> dict[str, Any]:
    def ask(*arguments: str) -> bytes:
        return subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_GIT_SECONDS,
        ).stdout

    facts: dict[str, Any] = {}
    with suppress(OSError, subprocess.SubprocessError):
        facts["commit"] = ask("rev-parse", "HEAD").decode().strip()
        facts["uncommitted changes"] = bool(ask("status", "--porcelain", "--untracked-files=no"))
    return facts


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
