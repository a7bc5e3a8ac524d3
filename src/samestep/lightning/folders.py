"""Where a fit keeps its record: in a folder that Lightning writes for this run alone."""

from pathlib import Path
from typing import Any

from samestep.lightning import compat


def savers(trainer: Any) -> list[Any]:
    kind = compat.module_of(trainer, "callbacks").ModelCheckpoint
    return [each for each in trainer.callbacks if isinstance(each, kind)]


def log_folders(trainer: Any) -> list[str]:
    """Call on rank 0, since another rank might number the version otherwise."""
    loggers = compat.module_of(trainer, "loggers")
    kinds = loggers.CSVLogger, loggers.TensorBoardLogger
    return [each.log_dir for each in trainer.loggers if isinstance(each, kinds)]


def record_folder(trainer: Any) -> str | None:
    """Call on rank 0. Not a `dirpath` itself, whose entries scripts take for checkpoints."""
    paths = (str(each.dirpath) for each in savers(trainer))
    above = [path.removesuffix("checkpoints") for path in paths if Path(path).name == "checkpoints"]
    local = (each for each in log_folders(trainer) + above if "://" not in each)
    return next((str(Path(each).absolute()) for each in local), None)
