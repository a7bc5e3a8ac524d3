"""This process's event file, and the user's line that an event belongs to."""

import functools
import hashlib
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from inspect import CO_VARARGS
from pathlib import Path
from types import CodeType, FrameType

from ..events import EVENTS_CAP, Event, Fact, Settings, Update, encode
from .flow import Place, enclosing_loop, remainder_test

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_SAMESTEP = str(Path(__file__).parents[2]) + os.sep
_OBSERVER = str(Path(__file__).parents[1]) + os.sep
_FRAMEWORKS = {
    "samestep": "samestep",
    "transformers.trainer": "trainer",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "lightning.fabric": "fabric",
    "lightning_fabric": "fabric",
    "accelerate": "accelerate",
}
_LIBRARIES = "torch torchvision accelerate transformers diffusers trl peft lightning"


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _in_framework(path: str) -> bool:
    """These are often installed from a clone, and are still not the user's code."""
    files = (vars(sys.modules.get(name) or sys).get("__file__") for name in _LIBRARIES.split())
    return any(file and path.startswith(os.path.dirname(file) + os.sep) for file in files)


def stack() -> list[Place]:
    return [(frame.f_code, frame.f_lasti) for frame in frames()][::-1]


def framework() -> str:
    """The outermost training framework on the stack."""
    modules = {str(frame.f_globals.get("__name__")) + "." for frame in frames()}
    for package, name in _FRAMEWORKS.items():
        if any(module.startswith(package + ".") for module in modules):
            return name
    return "torch"


class Journal:
    def __init__(self, directory: Path, settings: Settings) -> None:
        self.directory = directory
        self.settings = settings
        self.store = Path(settings.store)
        self.collectives = 0
        self.updates = 0
        self.training_thread = threading.get_ident()
        self.failed = False
        self._cwd = settings.cwd
        self.last_update: list[Place] = []
        self._files: dict[int, int] = {}
        self._said: set[tuple[str, str]] = set()
        self._written = 0
        self._rank: int | None = None
        self._shown = functools.cache(self._show)
        os.register_at_fork(after_in_child=self._said.clear)  # A forked rank has its own file.

    @property
    def rank(self) -> int:
        distributed = sys.modules.get("torch.distributed")
        if hasattr(distributed, "is_initialized") and distributed and distributed.is_initialized():
            self._rank = int(distributed.get_rank())
        return int(os.environ.get("RANK", "0")) if self._rank is None else self._rank

    @property
    def full(self) -> bool:
        """Whether this process has used its share of one run's recording."""
        return self._written > EVENTS_CAP // self.settings.processes

    def emit(self, event: Event) -> None:
        pid = os.getpid()
        if pid not in self._files:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._files[pid] = os.open(self.directory / f"{pid}.events", flags, 0o600)
        event.rank = self.rank
        if isinstance(event, Update):
            self.updates, self.training_thread = self.updates + 1, threading.get_ident()
        self._written += os.write(self._files[pid], encode(event))

    def fact(self, name: str, value: str = "", where: str | None = None) -> None:
        if (name, value) not in self._said:
            self._said.add((name, value))
            self.emit(Fact(name, value, where or self.line()))

    def line(self) -> str | None:
        """The innermost line on the stack that the user wrote."""
        for frame in frames():
            if shown := self._shown(frame.f_code.co_filename):
                return f"{shown}:{frame.f_lineno}"
        return None

    def author_of(self, text: str) -> str | None:
        """The user's line that put a text together, and not a helper that was handed it."""
        for frame in frames():
            code = frame.f_code
            if shown := self._shown(code.co_filename):
                count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
                given = [frame.f_locals.get(name) for name in code.co_varnames[:count]]
                given += [each for value in given if type(value) is tuple for each in value]
                if not any(type(g) is str and 2 * len(g) > len(text) and g in text for g in given):
                    return f"{shown}:{frame.f_lineno}"
        return None

    def line_of(self, function: object) -> str | None:
        """Where a function is defined, if the user wrote it."""
        code = getattr(function, "__code__", None)
        shown = code and self._shown(code.co_filename)
        return f"{shown}:{code.co_firstlineno}" if code and shown else None

    def is_users(self, frame: FrameType) -> bool:
        return self._shown(frame.f_code.co_filename) is not None

    def caller(self) -> str | None:
        """The line that made this very call, if the user wrote it."""
        frame = next(f for f in frames() if not f.f_code.co_filename.startswith(_OBSERVER))
        shown = self._shown(frame.f_code.co_filename)
        return f"{shown}:{frame.f_lineno}" if shown else None

    def guard(self) -> str | None:
        """The user's innermost test of a remainder that led to this call."""
        return self._innermost(remainder_test)

    def loop(self) -> str | None:
        return self._innermost(enclosing_loop)

    def _innermost(self, find: Callable[[CodeType, int], int | None]) -> str | None:
        for frame in frames():
            shown = self._shown(frame.f_code.co_filename)
            if shown and (line := find(frame.f_code, frame.f_lasti)):
                return f"{shown}:{line}"
        return None

    def site(self) -> str:
        """The instruction that made this call, in whichever library; the same in every run."""
        for frame in frames():
            if not frame.f_code.co_filename.startswith(_OBSERVER):
                return f"{self._real(frame.f_code.co_filename)}:{frame.f_lineno}:{frame.f_lasti}"
        return ""

    def _real(self, filename: str) -> str:
        """The user's own name for a file in the scratch copy."""
        return filename.removeprefix(f"{self.directory}/root")

    def _show(self, filename: str) -> str | None:
        if filename.startswith(("<", _OBSERVER)):
            return None
        path = os.path.join(self._cwd, self._real(filename))
        installed = "site-packages" in path or "dist-packages" in path or _in_framework(path)
        if installed or path.startswith((_STANDARD_LIBRARY, _SAMESTEP)):
            # What `-m` names is the user's code even when it is installed.
            package = self.settings.target.split(".")[0]
            named = installed and package in (Path(path).stem, *Path(path).parts[-4:-1])
            if not named and path != os.path.join(self._cwd, self.settings.target):
                return None
        relative = os.path.relpath(path, self._cwd)
        if not relative.startswith(os.pardir):
            return relative
        script = os.path.dirname(os.path.join(self._cwd, self.settings.target))
        relative = os.path.relpath(path, script)
        ambiguous = os.path.exists(os.path.join(self._cwd, relative))
        return path if ambiguous or relative.startswith(os.pardir) else relative
