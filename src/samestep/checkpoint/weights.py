"""A module's state under names that no wrapper changes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from samestep.checkpoint.compat import with_layer_versions
from samestep.distributed.tensors import is_sharded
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
