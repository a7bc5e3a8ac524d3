"""Which saved weights fit a model that may have changed, and why the others do not."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.checkpoint.weights import load_module_state, module_state
from samestep.distributed.tensors import is_sharded
from samestep.modules.wrappers import plain_name


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """Tied ones under each of their names."""
    return {plain_name(model, n): p for n, p in model.named_parameters(remove_duplicate=False)}


def tied_names(model: nn.Module) -> list[list[str]]:
    names: dict[int, list[str]] = {}
    for name, parameter in parameters_of(model).items():
        names.setdefault(id(parameter), []).append(name)
    return [each for each in names.values() if len(each) > 1]


def misfits(model: nn.Module, saved: Mapping[str, Any], whole: Mapping[str, Any]) -> dict[str, str]:
    """Each name that cannot be loaded, with the reason. `whole` has tied shards' whole values."""
    current = module_state(model)
    found = {name: "is not in the checkpoint" for name in current if name not in saved}
    reshaped = _reshaped(current, saved)
    if buffers := {name: saved[name] for name in reshaped.keys() - parameters_of(model).keys()}:
        # Some modules resize a buffer as they load, as quantization's observers do.
        with suppress(RuntimeError):
            load_module_state(model, current | buffers)
        reshaped = _reshaped(module_state(model), saved)
    found |= reshaped
    for names in tied_names(model):
        values = {n: whole.get(n, saved[n]) for n in names if n in saved and n not in found}
        first = next(iter(values), "")
        for name, value in values.items():
            if not (value is values[first] or is_sharded(value) or _equal(value, values[first])):
                found[name] = f"is `{first}` now, but they differed"
    ordered = {name: found[name] for name in current if name in found}
    return ordered | {name: "is only in the checkpoint" for name in saved if name not in current}


def likely_prefix(model: nn.Module, saved: Mapping[str, Any], key: str) -> str:
    """Advice, if the names on one side are those of a part of the other."""
    current = module_state(model)
    advice = Counter(
        [
            f"The checkpoint's names begin with `{prefix}.`; to load that part, pass `key=\"{key}."
            f'{prefix}"`.'
            for prefix in _prefixes(saved, current)
        ]
        + [
            f"The model's names begin with `{prefix}.`; to load into that part, pass "
            f'`model.get_submodule("{prefix}")`.'
            for prefix in _prefixes(current, saved)
        ]
    )
    return max(advice, key=advice.__getitem__, default="")


def _prefixes(longer: Mapping[str, Any], shorter: Mapping[str, Any]) -> Iterator[str]:
    for name, value in longer.items():
        parts = str(name).split(".")
        for cut in range(1, len(parts)):
            rest = ".".join(parts[cut:])
            if rest in shorter and not _reshaped({rest: value}, shorter):
                yield ".".join(parts[:cut])


def _reshaped(current: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"had shape {tuple(old.shape)}, now {tuple(new.shape)}"
        for name, new in current.items()
        if all(isinstance(each, Tensor) and not is_lazy(each) for each in (new, saved.get(name)))
        and (old := saved[name]).shape != new.shape
    }


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.to(second.device).equal(second)
