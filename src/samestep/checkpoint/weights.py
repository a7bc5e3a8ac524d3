"""A module's state under names that no wrapper changes, and `load_weights`."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.arguments import whole_number
from samestep.checkpoint import files
from samestep.checkpoint.store import (
    Checkpoint,
    CheckpointStore,
    is_checkpoint,
    numbered,
    open_checkpoint,
)
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded
from samestep.errors import CheckpointError, InputError
from samestep.modules.wrappers import Modules, plain_name


def module_state(module: nn.Module) -> dict[str, Any]:
    Modules([module]).reshard()
    return {plain_name(module, name): value for name, value in module.state_dict().items()}


def shards_of(module: nn.Module) -> dict[str, Any]:
    """The entries that must be loaded as shards; the others go through the CPU."""
    return {name: value for name, value in module_state(module).items() if is_sharded(value)}


def module_differences(module: nn.Module, saved: Mapping[str, Any], *, dtypes: bool) -> list[str]:
    current = module_state(module)
    found = [f"`{name}` is not in the checkpoint" for name in current if name not in saved]
    found += [f"`{name}` is only in the checkpoint" for name in saved if name not in current]
    # Buffers are left to the module, since some resize theirs as they load.
    for name, parameter in module.named_parameters(remove_duplicate=False):
        name = plain_name(module, name)
        if isinstance(old := saved.get(name), Tensor):
            if old.shape != parameter.shape:
                found.append(f"`{name}` had shape {tuple(old.shape)}, now {tuple(parameter.shape)}")
            elif dtypes and old.dtype != parameter.dtype:
                found.append(f"`{name}` was {old.dtype}, now {parameter.dtype}")
    return found


def load_module_state(module: nn.Module, saved: Mapping[str, Any]) -> None:
    current = module.state_dict()
    renamed = OrderedDict((name, saved[plain_name(module, name)]) for name in current)
    # Without its version numbers, a layer takes the state for an old one and converts it.
    renamed._metadata = getattr(current, "_metadata", None)  # type: ignore[attr-defined]
    module.load_state_dict(renamed)


def bullet_list(lines: list[str], most: int = 12) -> str:
    shown = lines[:most] + [f"and {len(lines) - most} more"] * (len(lines) > most)
    return "".join(f"\n  - {line}" for line in shown) + "\n"


def load_weights(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    key: str | None = None,
    checkpoint: int | str | None = None,
) -> None:
    """Load a run's weights into `model`, for inference or a new run. Any rank may call alone.

    Args:
        model: A module with the saved one's parameters, in any wrapper or precision.
        directory: A run's `directory`, or one checkpoint's own folder.
        key: The entry of the run's `state`. By default its only learner, or only module.
        checkpoint: A step number or a name. By default the newest.
    """
    folder, manifest = _find(Path(directory).expanduser(), checkpoint)
    kinds = {name: entry["kind"] for name, entry in manifest["state"].items()}
    if key is None:
        learners = [name for name, kind in kinds.items() if kind == "learner"]
        choices = learners or [name for name, kind in kinds.items() if kind == "module"]
        key = choices[0] if len(choices) == 1 else None
    if key is None or key not in kinds:
        raise InputError(f"{folder} holds {list(kinds)}. Pass one of them as `key`.")
    node = files.read_tree(folder)[key]
    node = node if kinds[key] == "object" else node["model"]
    if "n_averaged" in node and "n_averaged" not in module_state(model):
        # An AveragedModel's weights, wanted in the model that it averaged.
        node = {k.removeprefix("module."): v for k, v in node.items() if k != "n_averaged"}
    saved = files.load(folder, manifest, node, shards_of(model))
    if differences := module_differences(model, saved, dtypes=False):
        raise CheckpointError(
            f'The model does not match "{key}" in {folder}:{bullet_list(differences)}'
            "Build the model as it was built for training."
        )
    load_module_state(model, saved)


def _find(directory: Path, wanted: int | str | None) -> Checkpoint:
    alone = Communicator()
    store = CheckpointStore(directory, alone)
    if wanted is None and not is_checkpoint(directory):
        if newest := store.newest():
            return newest
        raise CheckpointError(f"There is no checkpoint in {directory}. Pass a run's `directory`.")
    folder = directory
    if wanted is not None:
        name = wanted if isinstance(wanted, str) else numbered(whole_number("checkpoint", wanted))
        folder = store.locate(name)
        if not is_checkpoint(folder):
            raise CheckpointError(f"{directory} has no checkpoint {name}, only {store.names()}.")
    try:
        return open_checkpoint(folder, alone)
    except files.Damaged as damage:
        raise CheckpointError(f"{folder} is damaged: {damage}. Load another checkpoint.") from None
