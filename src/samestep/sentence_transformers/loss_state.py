"""A loss's own weights, such as a classifier, which the stock trainer neither saves nor shares."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import broadcast
from samestep.errors import CheckpointError, raised_on_all_ranks, warn
from samestep.sentence_transformers import kinds

_FILE = "samestep_loss.safetensors"


def start_alike(trainer: Any, comm: Communicator) -> None:
    """Take rank 0's, as DDP does for the model. Every rank must call."""
    tensors = tensors_of(trainer)
    shapes = {"loss's weights": _shapes(tensors)}
    comm.require_same("the start of training", shapes, "Give every rank the same loss.")
    if comm.size > 1:
        with torch.no_grad():
            broadcast(comm, list(tensors.values()), 0)


def save(trainer: Any, folder: str) -> None:
    if tensors := tensors_of(trainer):
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, Path(folder, _FILE))


def load(trainer: Any, folder: str) -> None:
    tensors, path = tensors_of(trainer), Path(folder, _FILE)
    if not path.exists():
        if tensors:
            warn(f"{folder} lacks the loss's own weights, {list(tensors)[:3]}, so they start anew.")
        return
    saved = load_file(path)
    if _shapes(saved) != _shapes(tensors):
        raise raised_on_all_ranks(
            CheckpointError(
                f"The checkpoint's loss had the weights {_shapes(saved)[:3]}, but this one has "
                f"{_shapes(tensors)[:3]}. Restore that loss, or load the model and start a new run."
            )
        )
    for name, tensor in tensors.items():
        tensor.copy_(saved[name])


def tensors_of(trainer: Any) -> dict[str, Tensor]:
    losses = kinds.losses_of(trainer)
    parts = [part for loss in losses.values() for part in kinds.parts_of(loss)]
    apart = [trainer.model, *(part.guide for part in parts if isinstance(part, kinds.GUIDED))]
    known = {id(each) for model in apart for each in model.state_dict(keep_vars=True).values()}
    return {
        f"{dataset}.{name}": tensor.detach()
        for dataset, loss in losses.items()
        for name, tensor in loss.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and id(tensor) not in known
    }


def _shapes(tensors: dict[str, Tensor]) -> list[tuple[str, tuple[int, ...]]]:
    return sorted((name, tuple(tensor.shape)) for name, tensor in tensors.items())
