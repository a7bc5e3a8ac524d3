"""An optimizer's state in and out of a checkpoint.

torch's `get_state_dict` is avoided: on a fresh optimizer it takes a step, which changes the run.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samestep.checkpoint.settings import MACHINE_SETTINGS
from samestep.distributed.tensors import held_by


def optimizer_template(optimizer: Optimizer) -> dict[str, Any]:
    """Shows the loader that state of a parameter's shape is laid out, and sharded, as it is."""

    def like(parameter: Tensor) -> dict[str, Tensor | None]:
        return defaultdict(lambda: parameter, step=None)

    return {"state": dict(enumerate(map(like, held_by(optimizer))))}


def load_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for old, current in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for name in MACHINE_SETTINGS:
            old.pop(name, None)
        old.update({name: value for name, value in current.items() if name not in old})
    groups = optimizer.param_groups
    optimizer.load_state_dict(saved)
    _keep_groups(optimizer, groups)
    # torch casts all state to the parameter's type, which changes, say, NAdam's float32 products.
    for index, parameter in enumerate(held_by(optimizer)):
        for name, value in saved["state"].get(index, {}).items():
            loaded = optimizer.state[parameter][name]
            if isinstance(value, Tensor) and value.dtype != loaded.dtype:
                optimizer.state[parameter][name] = value.to(loaded.device)


@torch.no_grad()
def _keep_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """torch replaces the groups, but the loop may set the rate through one, or its tensor."""
    filled: dict[int, Tensor] = {}
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        values = dict(loaded)
        for name, value in values.items():
            own: Any = group.get(name)
            is_like = isinstance(own, Tensor) and isinstance(value, Tensor)
            if is_like and own.shape == value.shape and filled.setdefault(id(own), value) is value:
                values[name] = own.copy_(value)
        group.clear()
        group.update(values)
    optimizer.param_groups = groups
