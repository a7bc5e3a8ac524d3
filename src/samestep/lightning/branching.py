"""`resume_from=`: which of Lightning's checkpoints a fit loads, and what a branch leaves of it."""

import math
import pickletools
import zipfile
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, InputError, raised_on_all_ranks
from samestep.lightning.clock import Clock
from samestep.lightning.folders import log_folders, savers
from samestep.lineage import Lineage


def refuse_parents_logs(trainer: Any, lineage: Lineage, comm: Communicator) -> None:
    """Call on every rank before the loggers start, since CSVLogger then deletes its old file."""
    own = comm.from_main("the loggers' folders", lambda: log_folders(trainer))
    lineage.refuse_parents(own, _homes)


def restore(
    trainer: Any,
    lineage: Lineage,
    comm: Communicator,
    stock: Callable[..., None],
    asked: Any = None,
    *more: Any,
    **named: Any,
) -> None:
    """Stands where a fit loads its checkpoint. By then each ModelCheckpoint knows its folder."""
    if asked is not None or not trainer.global_step:  # Or it is a second `fit`, which goes on.
        own = [each.dirpath for each in savers(trainer) if each.dirpath]
        lineage.refuse_parents(own, _homes)
        lineage.leave_out(own=own)
        files = (file for folder in own for file in Path(folder).glob("*.ckpt"))
        asked = lineage.choose(comm, asked, lambda: _newest(files), _latest)
    stock(asked, *more, **named)


def forget_parents_files(trainer: Any, states: MutableMapping[str, Any]) -> None:
    """A ModelCheckpoint would name them as its best, and delete them when it has better ones."""
    for callback in savers(trainer):
        states.pop(callback.state_key, None)


def require_same_groups(optimizers: Iterable[Any], saved: Iterable[Any]) -> None:
    old = [[len(group["params"]) for group in each["param_groups"]] for each in saved]
    new = [[len(group["params"]) for group in each.param_groups] for each in optimizers]
    if old != new:
        raise raised_on_all_ranks(
            CheckpointError(
                f"A branch keeps the optimizers' state, but their groups held {old} parameters, "
                f"and now hold {new}. Make the groups, and keep the callbacks that add any, as in "
                "the parent's run. Or load only the weights and start a new run."
            )
        )


def schedule_counts(
    trainer: Any, clock: Clock, skipped: int, parents: list[int | None]
) -> tuple[list[int | None], int]:
    """How often each scheduler would have been stepped by now, and the first is yet to be.

    `skipped` steps made no update. Under manual optimization only the count of the `parents`
    scheduler in the same place can tell; None stands for one that is not known.
    """
    (epoch, place), configs = clock.position(), trainer.lr_scheduler_configs
    if not trainer.lightning_module.automatic_optimization:
        return [*parents, *[None] * len(configs)][: len(configs)], 0
    lengths = [clock.start(each + 1) - clock.start(each) for each in range(epoch)] + [place]
    taken: list[int | None] = []
    for config in configs:
        if config.interval == "step":  # Lightning counts `frequency` anew in each epoch.
            count = sum(length // config.frequency for length in lengths)
            taken.append(count - skipped // config.frequency)
        else:
            taken.append(epoch // config.frequency)
    if not configs or configs[0].frequency != 1:
        return taken, 0
    if configs[0].interval == "step":
        left = length_of(trainer) - trainer.global_step
        return taken, int(left) if math.isfinite(left) else 0
    return taken, max(0, trainer.max_epochs - epoch)


def length_of(trainer: Any) -> float:
    """The run's steps. Every rank must call."""
    steps: float = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps


def _homes(given: Path) -> list[Path]:
    """A checkpoint's folder, and the log directory that Lightning made that folder in."""
    folder = given if given.is_dir() else given.parent
    return [folder, folder.parent] if folder.name == "checkpoints" else [folder]


def _latest(given: str) -> str | None:
    path = Path(given).expanduser()
    if "://" in given:
        return given
    if not path.is_dir():
        return str(path) if path.exists() else None
    files = sorted(path.rglob("*.ckpt"))
    versions = {p for f in files for p in f.relative_to(path).parts if p.startswith("version_")}
    if len(versions) > 1:
        raise InputError(
            f"`resume_from` is {given}, which holds the checkpoints of several fits: "
            f"{', '.join(sorted(versions)[:6])}. Pass the folder of one, or a checkpoint."
        )
    return _newest(files)


def _newest(files: Iterable[Path]) -> str | None:
    steps = ((_step_of(file), file) for file in files)
    whole = [(step, file.stat().st_mtime, str(file)) for step, file in steps if step is not None]
    return max(whole)[2] if whole else None


def _step_of(file: Path) -> int | None:
    """None unless it holds optimizers. It loads no tensor, and runs none of the file's code."""
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        for name in filter(lambda name: name.endswith("/data.pkl"), archive.namelist()):
            codes = pickletools.genops(archive.read(name))
            values = [value for code, value, _ in codes if not code.name.endswith("PUT")]
            step = values[values.index("global_step") + 1]
            return step if isinstance(step, int) and "optimizer_states" in values else None
    return None
