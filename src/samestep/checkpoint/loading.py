"""`load_weights`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.checkpoint import files, pending
from samestep.checkpoint.finding import as_name, as_path, find_checkpoint
from samestep.checkpoint.fitting import likely_prefix, misfits, parameters_of, tied_names
from samestep.checkpoint.store import Checkpoint, CheckpointStore
from samestep.checkpoint.weights import bullet_list, load_module_state, module_state, shards_of
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded, local
from samestep.errors import CheckpointError, InputError


class Loaded(list[str]):
    """The names that did not fit, and the `step` and `path` of the checkpoint that was loaded."""

    def __init__(self, names: Iterable[str], step: int, path: Path) -> None:
        super().__init__(names)
        self.step = step
        self.path = path


def load_weights(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    key: str | None = None,
    checkpoint: int | str | None = None,
    strict: bool = True,
) -> Loaded:
    """Load a run's weights into `model`, for inference or a new run. Any rank may call alone.

    Args:
        model: A module with the saved one's parameters, in any wrapper or precision.
        directory: A run's `directory`, or one checkpoint's own folder.
        key: The entry of the run's `state`, or a submodule of it, as in `"net.encoder"`. By
            default its only learner, or only module.
        checkpoint: A step number or a name. By default the newest.
        strict: Whether to raise if a weight is missing on either side, or has another shape.
            Otherwise the others are loaded.

    Returns:
        A list of the names that did not fit. Its `step` and `path` are the checkpoint's.
    """
    path, name = as_path(directory), as_name(checkpoint)
    if name and name.isdecimal() and not (pending.find(path, name) or _has(path, name)):
        name = as_name(int(name))  # A step, as a command line gives it.
    whole: dict[str, Any] = {}
    if unwritten := pending.find(path, name):
        key, entry = _entry(unwritten.kinds, key, path)
        saved = _weights_in(unwritten.dump(entry), unwritten.kinds[entry], entry, key, model)
        step, path = unwritten.step, unwritten.folder
        if _are_the_same(saved, module_state(model)):
            return Loaded([], step, path)
        if shards_of(model) or any(map(is_sharded, saved.values())):
            raise CheckpointError(
                "This step's checkpoint is not written until the step ends, and FSDP2's shards can "
                "only be loaded from its files. Call `load_weights` in the next step, or below "
                "the `with` block."
            )
    else:
        path, manifest = found = find_checkpoint(path, name)
        step, kinds = manifest["step"], {n: each["kind"] for n, each in manifest["state"].items()}
        key, entry = _entry(kinds, key, path)
        nodes = _weights_in(files.read_tree(path)[entry], kinds[entry], entry, key, model)
        saved, whole = _read(found, nodes, model)
    with nullcontext() if unwritten else pending.guarded():
        return Loaded(_load(model, saved, whole, key, path, strict=strict), step, path)


def _has(directory: Path, name: str) -> bool:
    return bool(CheckpointStore(directory, Communicator()).matching(name))


def _load(
    model: nn.Module,
    saved: Mapping[str, Any],
    whole: Mapping[str, Any],
    key: str,
    path: Path,
    *,
    strict: bool,
) -> list[str]:
    for name, value in module_state(model).items():
        if name in saved and isinstance(value, Tensor) and value.is_meta:
            raise InputError(
                f"`{name}` is on the meta device, where loading does nothing. Call "
                "`model.to_empty(device=...)` first, and initialize what the checkpoint lacks."
            )
    unfit, current = misfits(model, saved, whole), module_state(model)
    fitting = {name: saved[name] for name in current if name not in unfit}
    any_fits = bool(fitting.keys() & (parameters_of(model) or current).keys())
    if unfit and (strict or not any_fits):
        lines = bullet_list([f"`{name}` {reason}" for name, reason in unfit.items()])
        fix = "Build the model as it was built for training"
        if any_fits:
            fix += ", or pass `strict=False` to load the weights that fit."
        else:
            advice = likely_prefix(model, saved, key) or f"{fix}."
            fix = f"No weight fits, so `strict=False` cannot help. {advice}"
        raise CheckpointError(f'The model does not match "{key}" in {path}:{lines}{fix}')
    for names in tied_names(model):
        if source := next((name for name in names if name in fitting), None):
            fitting |= dict.fromkeys(names, fitting[source])
    load_module_state(model, current | fitting)
    # A name that the checkpoint lacks has its weights all the same if it is tied to one that fits.
    return [name for name in unfit if name in saved or name not in fitting]


def _read(
    checkpoint: Checkpoint, nodes: Mapping[str, Any], model: nn.Module
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights, and the whole values of tied shards, which all ranks must judge alike."""
    shards = {
        name: shard
        for name, shard in shards_of(model).items()
        if name in nodes and nodes[name].get("shape") == list(shard.shape)
    }
    # What is stored once takes the form of its first name.
    ordered = {name: nodes[name] for name in [*shards, *nodes]}
    saved = files.load(*checkpoint, {"": ordered}, {"": shards})[""]
    tied = [[name for name in names if name in shards] for names in tied_names(model)]
    doubtful = {n: nodes[n] for ns in tied if any(nodes[n] != nodes[ns[0]] for n in ns) for n in ns}
    return saved, files.load(*checkpoint, {"": doubtful}, {"": None})[""] if doubtful else {}


def _entry(kinds: Mapping[str, str], key: str | None, path: Path) -> tuple[str, str]:
    """The key, and the entry that it begins with."""
    if key is None:
        learners = [name for name, kind in kinds.items() if kind == "learner"]
        choices = learners or [name for name, kind in kinds.items() if kind == "module"]
        key = choices[0] if len(choices) == 1 else None
    entries = [name for name in kinds if isinstance(key, str) and f"{key}.".startswith(f"{name}.")]
    if key is None or not entries:
        raise InputError(f"{path} holds {list(kinds)}. Pass one of them as `key`.")
    return key, max(entries, key=len)


def _weights_in(state: Any, kind: str, entry: str, key: str, model: nn.Module) -> dict[str, Any]:
    found = state if kind == "object" else state["model"]
    found = dict(found.get("$ordered", found))
    if key != entry:
        prefix = f"{key.removeprefix(f'{entry}.')}."
        if not (part := _below(found, prefix) or _below(found, f"module.{prefix}")):
            names = list(dict.fromkeys(str(name).partition(".")[0] for name in found))
            raise InputError(
                f'"{entry}" has no part `{prefix[:-1]}`. Its names begin with {names}.'
            )
        return part
    if "n_averaged" in found and "n_averaged" not in module_state(model):
        # An AveragedModel's weights, wanted in the model that it averaged.
        return {k.removeprefix("module."): v for k, v in found.items() if k != "n_averaged"}
    return found


def _below(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in weights.items() if str(k).startswith(prefix)}


def _are_the_same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    def addresses(state: Mapping[str, Any]) -> dict[str, int]:
        return {k: local(v).data_ptr() for k, v in state.items() if isinstance(v, Tensor)}

    return addresses(first) == addresses(second)
