"""`config=` and `resume_from=`: which experiment a run is, and which checkpoint it begins at."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from samestep.arguments import in_brief
from samestep.config import config_changes, flat_config
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, InputError, SamestepError, raised_on_all_ranks, warn

Latest = Callable[[str], str | None]
"""The checkpoint that a path stands for: itself, or a directory's latest. None if it has none."""


class Lineage:
    """It outlasts a call of training. Every rank makes the same calls."""

    def __init__(self, config: Any, resume_from: Any) -> None:
        if resume_from is not None and not (isinstance(resume_from, str | Path) and resume_from):
            raise InputError(
                f"`resume_from` is {resume_from!r:.60}. Pass the path of a checkpoint, or of a "
                "run's directory."
            )
        self._given = None if resume_from is None else os.fspath(resume_from)
        self.config = flat_config(config)
        self.parent: str | None = None
        """The checkpoint of another run, if this call of training begins there."""
        self._origin: dict[str, Any] | None = None
        self._is_chosen = False
        """Whether `choose` has named a checkpoint that is yet to be loaded."""

    @property
    def is_branch(self) -> bool:
        return self._given is not None

    def leave_out(self, directory: str) -> None:
        """A config's value that only names the run's directory may change with it."""
        self.config = flat_config(self.config, Path(directory))

    def refuse_parents(self, own: Iterable[Any], homes: Callable[[str], list[str]]) -> None:
        """`own` are folders that this run writes to. `homes` gives those that a path belongs to."""
        if self._given is None:
            return
        given = _resolved(self._given)
        for folder in own:
            found = _resolved(folder)
            if found.is_relative_to(given) or found in map(_resolved, homes(self._given)):
                raise raised_on_all_ranks(
                    InputError(
                        f"This run would write to {folder}, which belongs to the run of "
                        f"`resume_from`, {self._given}, and would overwrite or delete its files. "
                        "Give the branch a new directory. To resume that run itself, remove "
                        "`resume_from` and pass its checkpoint to `fit` or `train`."
                    )
                )

    def choose(
        self, comm: Communicator, asked: Any, own: Callable[[], str | None], latest: Latest
    ) -> Any:
        """What to load: the checkpoint that was `asked` for, this run's `own`, or the parent's."""
        self.parent, self._origin, self._is_chosen = None, None, False
        if (given := self._given) is None:
            return asked

        def on_main() -> Any:
            try:
                is_asked = asked is not None and _resolved(asked) != _resolved(given)
                if found := asked if is_asked else own():
                    return found, None
                if found := latest(given):
                    return found, found
                raise CheckpointError(
                    f"`resume_from` is {given}, which neither is nor holds a whole checkpoint. "
                    "Pass one that was saved with its optimizer, or the directory of its run."
                )
            except SamestepError as error:
                return error

        chosen = comm.from_main("finding `resume_from`", on_main)
        if isinstance(chosen, SamestepError):
            raise raised_on_all_ranks(chosen)
        self._loaded, self.parent = chosen
        self._is_chosen = True
        return self._loaded

    def dump(self) -> dict[str, Any]:
        """What a checkpoint is to hold. JSON-ready."""
        facts = {"config": self.config, "branched_from": self._origin}
        return {name: value for name, value in facts.items() if value is not None}

    def load(self, saved: Mapping[str, Any], done: int) -> None:
        """`saved` holds what `dump` gave, if samestep wrote the checkpoint."""
        is_chosen, self._is_chosen = self._is_chosen, False
        if is_chosen and self.parent:
            assert self._given is not None
            paths = [self._given, *map(str, map(_resolved, (self._given, self.parent)))]
            self._origin = {"paths": paths, "step": done}
            return
        self.parent, self._origin = None, saved.get("branched_from")
        if is_chosen:
            self._require_same_origin()
        if changed := config_changes(saved.get("config"), self.config):
            shown = in_brief(changed)
            raise raised_on_all_ranks(
                CheckpointError(
                    f"The checkpoint is of another experiment: {shown}. Restore the config. To "
                    "go on with this one, pass the checkpoint as `resume_from=`, with a new "
                    "directory."
                )
            )

    def _require_same_origin(self) -> None:
        """By its path, since the parent may have gone on by now, or be gone."""
        assert self._given is not None
        origin = self._origin
        if origin and {self._given, str(_resolved(self._given))} & {*origin["paths"]}:
            return
        holds = "a run that began at step 1"
        if origin:
            holds = f"a branch from step {origin['step']} of {origin['paths'][-1]}"
        raise raised_on_all_ranks(
            CheckpointError(
                f"This run would go on from {self._loaded}, but that belongs to {holds}, and "
                f"`resume_from` is {self._given}. Give the branch a new directory, or remove "
                "`resume_from` to resume what is there."
            )
        )


def require_steps_left(done: int, steps: float) -> None:
    """Every rank must call, as a branch begins."""
    fix = "A run's length counts from step 1, with the steps before the branch; make it longer."
    if done > steps:
        problem = f"The checkpoint of `resume_from` is after step {done}, but the run has {steps}."
        raise raised_on_all_ranks(CheckpointError(f"{problem} {fix}"))
    if done == steps:
        warn(f"The branch begins after step {done}, its last, so it trains nothing. {fix}")


def _resolved(path: Any) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
