"""Trainer's side of FSDP2: its own `fsdp` setting, sharding at load time, or `fully_shard`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from samestep.integrations import shards
from samestep.modules.wrappers import Modules
from samestep.transformers import compat
from samestep.transformers.settings import joined_communicator
from samestep.transformers.versions import require_room_for_shards


def is_sharded_by_user(trainer: Any) -> bool:
    """Trainer knows nothing of such a model, so its checkpoints are ours to gather."""
    is_known = trainer.is_fsdp_enabled or compat.is_sharded_at_load(trainer.model)
    return not is_known and Modules([trainer.model]).has_shards


@contextmanager
def training(trainer: Any) -> Iterator[None]:
    """Keep Trainer from wrapping a sharded model in DDP, or averaging any of its gradients."""

    def prepared(model: nn.Module) -> nn.Module:
        modules = Modules([model])
        if modules.has_shards and not trainer.is_fsdp_enabled:
            require_room_for_shards()
            shards.start_alike(joined_communicator(trainer.args), modules)
            undo.enter_context(compat.as_sharded_at_load(trainer))
            undo.enter_context(model.register_load_state_dict_pre_hook(_take_shards))
        return model

    make = trainer.call_model_init
    with ExitStack() as undo:
        if trainer.model_init is None:
            prepared(trainer.model)
        with compat.replaced(trainer, "call_model_init", lambda trial=None: prepared(make(trial))):
            yield


def _take_shards(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    state.update(shards.module_shards(model, state))


def save_model(trainer: Any, save: Any, folder: str | None) -> None:
    state = shards.gathered(joined_communicator(trainer.args), trainer.model.state_dict())
    if trainer.args.should_save:
        save(folder, state)


def save_optimizer(trainer: Any, save: Any, folder: str) -> None:
    state = shards.gathered(joined_communicator(trainer.args), trainer.optimizer.state_dict())
    with compat.replaced(trainer.optimizer, "state_dict", lambda: state):
        save(folder)


def load_optimizer(trainer: Any, folder: str) -> None:
    """Trainer would put the whole state on every device."""
    load = partial(torch.load, map_location="cpu", weights_only=True)
    if Path(folder, OPTIMIZER_NAME).exists():
        state = load(Path(folder, OPTIMIZER_NAME), mmap=True)
        trainer.optimizer.load_state_dict(shards.optimizer_shards(trainer.optimizer, state))
        trainer.lr_scheduler.load_state_dict(load(Path(folder, SCHEDULER_NAME)))
