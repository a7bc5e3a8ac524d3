"""`resume_from=`: which of Trainer's checkpoints a call of `train` loads."""

import os
import re
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from samestep.distributed.communicator import Communicator
from samestep.errors import warn
from samestep.integrations.recording import has_record
from samestep.lineage import Lineage

_NAME = re.compile(r"checkpoint-(\d+)")


def checkpoint_to_load(
    lineage: Lineage, comm: Communicator, asked: Any, folder: str, *, is_trial: bool
) -> Any:
    """`asked` is `resume_from_checkpoint`, and `folder` where this run saves. All ranks call."""
    lineage.refuse_parents([folder], _homes)
    if lineage.is_branch and isinstance(asked, bool):
        asked = None  # A branch takes its own latest anyway, and at first it has none.
    if asked is True and comm.from_main("`output_dir`", lambda: _has_only_a_record(folder)):
        # Scripts resume if the directory holds anything, and Trainer would find no checkpoint.
        warn(f"The earlier run in {folder} saved no checkpoint, so this one begins at step 1.")
        asked = None
    # A trial's folder may hold an earlier search's trial of the same number.
    return lineage.choose(comm, asked, lambda: None if is_trial else _latest_in(folder), _latest)


def run_of(checkpoint: str) -> Path:
    return Path(os.path.abspath(checkpoint)).parent


def _has_only_a_record(folder: str) -> bool:
    return has_record(folder) and len(os.listdir(folder)) == 1


def _homes(given: Path) -> list[Path]:
    is_checkpoint = _is_whole(given) and not _latest_in(given)
    return [given.parent] if is_checkpoint or _NAME.fullmatch(given.name) else []


def _latest(given: str) -> str | None:
    # `save_state` also writes that file into a run's directory.
    path = Path(given).expanduser()
    return _latest_in(path) or (str(path) if _is_whole(path) else None)


def _latest_in(folder: str | Path) -> str | None:
    named = ((_NAME.fullmatch(path.name), path) for path in Path(folder).glob("checkpoint-*"))
    found = [(int(name[1]), str(path)) for name, path in named if name and _is_whole(path)]
    return max(found)[1] if found else None


def _is_whole(folder: Path) -> bool:
    """Trainer writes its state last."""
    return (folder / TRAINER_STATE_NAME).is_file()
