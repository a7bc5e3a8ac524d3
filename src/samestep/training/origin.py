"""`resume_from=`: the checkpoint that a branch begins at."""

import json
from pathlib import Path
from typing import Any

from samestep.checkpoint import files
from samestep.checkpoint.finding import find_checkpoint
from samestep.checkpoint.store import Checkpoint
from samestep.errors import CheckpointError, InputError


class Origin:
    def __init__(self, given: Path, directory: Path) -> None:
        self._given, self._directory = given.resolve(), directory
        own = directory.resolve()
        if self._given == own or self._given.is_relative_to(own / "checkpoints"):
            raise InputError(
                f"`resume_from` lies in the run's own `directory`, {directory}, whose later steps "
                "a branch would overwrite. Give the branch a new `directory`. To resume a run, "
                "`directory` alone is enough."
            )

    def find(self) -> tuple[Checkpoint, dict[str, Any]]:
        """The checkpoint, and what the branch's manifests are to say of it."""
        checkpoint = find_checkpoint(self._given)
        checksum = json.loads((checkpoint.folder / files.MANIFEST).read_bytes())["checksum"]
        step = checkpoint.manifest["step"]
        return checkpoint, {"path": str(self._given), "step": step, "checksum": checksum}

    def require_same(self, recorded: dict[str, Any] | None) -> None:
        """Raise unless the run in the directory is a branch from here."""
        # The same path may hold a later checkpoint by now, or none. Another path may be a copy.
        if recorded and (
            recorded["path"] == str(self._given)
            or recorded["checksum"] == self.find()[1]["checksum"]
        ):
            return
        holds = "a run that began at step 1"
        if recorded:
            holds = f"a branch from step {recorded['step']} of {recorded['path']}"
        raise CheckpointError(
            f"{self._directory} already holds {holds}, so it cannot branch from {self._given}. "
            "Use a new `directory`, or leave out `resume_from` to go on with what is there."
        )


def run_of(checkpoint: Checkpoint) -> Path | None:
    """The run's directory, unless the checkpoint was copied out of it."""
    folder = checkpoint.folder.parent
    return folder.parent if folder.name == "checkpoints" else None
