"""A module's state under names that no wrapper changes, and `load_weights`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.arguments import whole_number
from samestep.checkpoint import files, pending
from samestep.checkpoint.compat import with_layer_versions
from samestep.checkpoint.store import (
    Checkpoint,
    CheckpointStore,
    is_checkpoint,
    numbered,
    open_checkpoint,
)
from samestep.checkpoint.structure import tied_differences
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded, local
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
    renamed = {name: saved[plain_name(module, name)] for name in current}
    module.load_state_dict(with_layer_versions(renamed, current))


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
    path = Path(directory).expanduser()
    if checkpoint is not None and not isinstance(checkpoint, str):
        checkpoint = numbered(whole_number("checkpoint", checkpoint))
    if unwritten := pending.find(path, checkpoint):
        key = _entry(unwritten.kinds, key, path)
        saved = _weights_in(unwritten.dump(key), unwritten.kinds[key], model)
        if _are_the_same(saved, module_state(model)):
            return
        if shards_of(model) or any(map(is_sharded, saved.values())):
            raise CheckpointError(
                "This step's checkpoint is not written until the step ends, and FSDP2's shards can "
                "only be loaded from its files. Call `load_weights` in the next step, or below "
                "the `with` block."
            )
    else:
        path, manifest = _find(path, checkpoint)
        kinds = {name: entry["kind"] for name, entry in manifest["state"].items()}
        key = _entry(kinds, key, path)
        node = _weights_in(files.read_tree(path)[key], kinds[key], model)
        saved = files.load(path, manifest, {key: node}, {key: shards_of(model)})[key]
    differences = module_differences(model, saved, dtypes=False)
    if differences := differences or tied_differences([(model, saved)]):
        raise CheckpointError(
            f'The model does not match "{key}" in {path}:{bullet_list(differences)}'
            "Build the model as it was built for training."
        )
    load_module_state(model, saved)


def _entry(kinds: Mapping[str, str], key: str | None, path: Path) -> str:
    if key is None:
        learners = [name for name, kind in kinds.items() if kind == "learner"]
        choices = learners or [name for name, kind in kinds.items() if kind == "module"]
        key = choices[0] if len(choices) == 1 else None
    if key is None or key not in kinds:
        raise InputError(f"{path} holds {list(kinds)}. Pass one of them as `key`.")
    return key


def _weights_in(entry: Any, kind: str, model: nn.Module) -> Any:
    found = entry if kind == "object" else entry["model"]
    if "n_averaged" in found and "n_averaged" not in module_state(model):
        # An AveragedModel's weights, wanted in the model that it averaged.
        return {k.removeprefix("module."): v for k, v in found.items() if k != "n_averaged"}
    return found


def _are_the_same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    def addresses(state: Mapping[str, Any]) -> dict[str, int]:
        return {k: local(v).data_ptr() for k, v in state.items() if isinstance(v, Tensor)}

    return addresses(first) == addresses(second)


def _find(directory: Path, name: str | None) -> Checkpoint:
    alone = Communicator()
    store = CheckpointStore(directory, alone)
    if name is None and not is_checkpoint(directory):
        if newest := store.newest():
            return newest
        raise CheckpointError(f"There is no checkpoint in {directory}. Pass a run's `directory`.")
    folder = directory
    if name is not None:
        folder = store.locate(name)
        if not is_checkpoint(folder):
            raise CheckpointError(f"{directory} has no checkpoint {name}, only {store.names()}.")
    try:
        return open_checkpoint(folder, alone)
    except files.Damaged as damage:
        raise CheckpointError(f"{folder} is damaged: {damage}. Load another checkpoint.") from None
