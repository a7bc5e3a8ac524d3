"""`config=` and `resume_from=`: which experiment a run is, and which checkpoint it begins at.

`Run` and the adapters differ only in how they find a checkpoint.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from samestep.config import (
    config_changes,
    flat_config,
    ranks_in,
    without_credentials,
    without_places,
)
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, InputError, SamestepError, raised_on_all_ranks

Latest = Callable[[str], str | None]
"""The checkpoint that a path stands for: itself, or a directory's latest. None if it has none."""

_END_BYTES = 1 << 20


class Lineage:
    """Every rank makes the same calls. After `choose` comes `load`, if there is a checkpoint."""

    def __init__(self, config: Any, resume_from: Any) -> None:
        is_path = isinstance(resume_from, str | os.PathLike) and resume_from
        if resume_from is not None and not is_path:
            raise InputError(
                f"`resume_from` is {resume_from!r:.60}. Pass the path of a checkpoint, or of a "
                "run's directory."
            )
        self._given: str = os.fspath(resume_from or "")
        self.is_branch = bool(self._given)
        self.config = without_places(flat_config(config), loads=resume_from)
        self.parent: str | None = None
        """The checkpoint of another run, if this call of training begins there."""
        self.origin: dict[str, Any] | None = None
        """What checkpoints hold as `branched_from`."""
        self._after_choice: Callable[[Any, int], dict[str, Any]] | None = None

    def leave_out(self, **places: Any) -> None:
        """Take from the config what names these; see `without_places`."""
        self.config = without_places(self.config, **places)

    def leave_out_ranks(self, comm: Communicator) -> None:
        """A `rank` is the process's if it is 0, or unset, on the first."""
        if self.config and (ranks := ranks_in(self.config)):
            first = comm.from_main("the config's `rank`", lambda: ranks)
            own = [key for key, value in first.items() if value in (0, -1, None)]
            self.config = {key: value for key, value in self.config.items() if key not in own}

    def refuse_parents(self, own: Iterable[Any], homes: Callable[[Path], Iterable[Path]]) -> None:
        """`own` are folders that this run writes to. `homes` gives those that a path belongs to."""
        given = _resolved(self._given)
        for folder in own if self.is_branch else ():
            if (found := _resolved(folder)).is_relative_to(given) or found in homes(given):
                problem = (
                    f"This run would write to {folder}, which belongs to the run of `resume_from`, "
                    f"{self._given}. Give the branch a new directory, beside that run's. To resume "
                    "that run itself, remove `resume_from`."
                )
                raise raised_on_all_ranks(InputError(problem))

    def choose(
        self, comm: Communicator, asked: Any, own: Callable[[], str | None], latest: Latest
    ) -> Any:
        """What to load: the checkpoint that was `asked` for, this run's `own`, or the parent's."""
        self.leave_out(loads=asked)
        self.leave_out_ranks(comm)
        self.parent = self.origin = self._after_choice = None
        if not self.is_branch:
            return asked

        def find() -> tuple[Any, str | None]:
            is_asked = asked is not None and _resolved(asked) != _resolved(self._given)
            if found := asked if is_asked else own():
                return found, None
            if found := latest(self._given):
                return found, found
            raise CheckpointError(
                f"`resume_from` is {self._given}, which has no checkpoint that is whole. Pass one "
                "that was saved with its optimizer, or the directory of its run."
            )

        chosen, self.parent = _on_main(comm, find)
        check = partial(self._checked_origin, chosen, latest)
        self._after_choice = lambda saved, done: _on_main(comm, partial(check, saved, done))
        return chosen

    def load(self, saved: Mapping[str, Any], done: int) -> None:
        """`saved` holds what `dump` gave after step `done`, if samestep wrote the checkpoint."""
        after_choice, self._after_choice = self._after_choice, None
        self.origin = saved.get("branched_from")
        if after_choice:
            self.origin = after_choice(self.origin, done)
        else:
            self.parent = None
        if self.origin:  # A script may still name it, though no longer as `resume_from`.
            self.leave_out(loads=self.origin["path"])
        if not self.parent and (changed := config_changes(saved.get("config"), self.config)):
            problem = (
                f"The checkpoint is of another experiment: {'; '.join(changed)}. Restore the "
                "config. To go on with this one, pass the checkpoint as `resume_from=`, with a new "
                "directory. Do so too if a key is no part of the experiment, and leave it out of "
                "`config` from then on."
            )
            raise raised_on_all_ranks(CheckpointError(problem))

    def dump(self) -> dict[str, Any]:
        """What a checkpoint is to hold. JSON-ready."""
        facts = {"config": self.config, "branched_from": self.origin}
        return {name: value for name, value in facts.items() if value is not None}

    def _checked_origin(self, chosen: Any, latest: Latest, saved: Any, done: int) -> Any:
        path = relative = without_credentials(self._given)
        if "://" not in path:
            # `last.ckpt` may be a link that follows its run.
            given = Path(path).expanduser()
            place = _resolved(given.parent) / given.name if given.is_file() else _resolved(given)
            path, relative = str(place), os.path.relpath(place)
        if self.parent:
            checksum = _checksum(self.parent)
            return {"path": path, "relative_path": relative, "step": done, "checksum": checksum}
        # The same place may hold a later checkpoint by now, or none. Another may hold a copy.
        if saved and (path == saved["path"] or relative == saved["relative_path"]):
            return saved
        if saved and saved["checksum"] and saved["checksum"] == _checksum(latest(self._given)):
            return saved
        holds = "a run that began at step 1"
        if saved:
            holds = f"a branch from step {saved['step']} of {saved['path']}"
        raise CheckpointError(
            f"This run would go on from {chosen}, but that belongs to {holds}, and `resume_from` "
            f"is {self._given}. Give the branch a new directory, or remove `resume_from` to resume "
            "what is there."
        )


def require_steps_left(done: int, steps: float) -> None:
    """Every rank must call, as a branch begins."""
    if done >= steps:
        problem = (
            f"The checkpoint of `resume_from` is after step {done}, but the run has {steps}, so no "
            "step is left. A run's length counts the steps before the branch too; make it longer."
        )
        raise raised_on_all_ranks(CheckpointError(problem))


def _checksum(checkpoint: str | None) -> str | None:
    """Of each file's two ends. Manifests, and the ends of torch's files, hold sums of the rest."""
    if not (checkpoint and (path := Path(checkpoint)).exists()):
        return None
    digest = hashlib.sha256()
    for each in filter(Path.is_file, sorted(path.glob("[!.]*")) if path.is_dir() else [path]):
        with each.open("rb") as file:
            digest.update(file.read(_END_BYTES))
            file.seek(max(file.tell(), each.stat().st_size - _END_BYTES))
            digest.update(file.read())
    return digest.hexdigest()


def _on_main(comm: Communicator, compute: Callable[[], Any]) -> Any:
    """What rank 0 finds, or its error, on every rank."""

    def caught() -> Any:
        try:
            return compute()
        except SamestepError as error:
            return error
        except OSError as error:
            return CheckpointError(f"`resume_from` cannot be read: {error}.")

    if isinstance(found := comm.from_main("finding `resume_from`", caught), SamestepError):
        raise raised_on_all_ranks(found)
    return found


def _resolved(path: Any) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
