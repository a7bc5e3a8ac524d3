"""Checkpoints that a step has asked for. They are written when it ends, but may be loaded now."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class Pending(NamedTuple):
    kinds: Mapping[str, str]
    """The kind of each entry of the state."""
    dump: Callable[[str], Any]
    """An entry's state, as the checkpoint would hold it."""
    step: int
    folder: Path


Finder = Callable[[str | None], Pending | None]
"""Takes a checkpoint's name, or None for the newest."""

Guard = Callable[[], AbstractContextManager[None]]
"""Encloses each change that `load_weights` makes to a model from another step's files."""

_finders: dict[Path, Finder] = {}
_guards: list[Guard] = []


@contextmanager
def offered(directory: Path, finder: Finder, guard: Guard) -> Iterator[None]:
    _finders[resolved := directory.resolve()] = finder
    _guards.append(guard)
    try:
        yield
    finally:
        _finders.pop(resolved, None)
        _guards.remove(guard)


@contextmanager
def guarded() -> Iterator[None]:
    with ExitStack() as stack:
        for guard in _guards:
            stack.enter_context(guard())
        yield


def wait(directory: Path) -> None:
    """Until what this process is writing there is in its place."""
    find(directory, "")  # A finder waits before it answers, and no checkpoint has this name.


def find(directory: Path, name: str | None) -> Pending | None:
    """`directory` is a run's, or one checkpoint's own folder."""
    directory = directory.resolve()
    if name is None and directory not in _finders and directory.parent.name == "checkpoints":
        directory, name = directory.parent.parent, directory.name
    return _finders[directory](name) if directory in _finders else None
