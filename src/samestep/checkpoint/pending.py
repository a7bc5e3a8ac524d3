"""Checkpoints that a step has asked for. They are written when it ends, but may be loaded now."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class Pending(NamedTuple):
    kinds: Mapping[str, str]
    """The kind of each entry of the state."""
    dump: Callable[[str], Any]
    """An entry's state, as the checkpoint would hold it."""
    step: int = 0
    folder: Path = Path()


Finder = Callable[[str | None], Pending | None]
"""Takes a checkpoint's name, or None for the newest."""

_finders: dict[Path, Finder] = {}


@contextmanager
def offered(directory: Path, finder: Finder) -> Iterator[None]:
    _finders[resolved := directory.resolve()] = finder
    try:
        yield
    finally:
        _finders.pop(resolved, None)


def wait(directory: Path) -> None:
    """Until what this process is writing there is in its place."""
    find(directory, "")  # A finder waits before it answers, and no checkpoint has this name.


def find(directory: Path, name: str | None) -> Pending | None:
    """`directory` is a run's, or one checkpoint's own folder."""
    directory = directory.resolve()
    if name is None and directory not in _finders and directory.parent.name == "checkpoints":
        directory, name = directory.parent.parent, directory.name
    return _finders[directory](name) if directory in _finders else None
