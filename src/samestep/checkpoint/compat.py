"""The private names of torch that checkpoints need."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

from samestep.versions import require_attributes


def version_of(tensor: Tensor) -> int:
    """A number that rises with each change in place."""
    return tensor._version


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """The parts of a `SequentialLR` or a `ChainedScheduler`."""
    if isinstance(scheduler, SequentialLR | ChainedScheduler):
        require_attributes("torch", scheduler, "_schedulers")
    return getattr(scheduler, "_schedulers", ())


def with_inner(schedulers: Any) -> list[Any]:
    """These, and the parts of each `SequentialLR` or `ChainedScheduler`."""
    return [part for each in schedulers for part in (each, *with_inner(inner_schedulers(each)))]


def state_without_rates(scheduler: Any) -> dict[str, Any]:
    """Its state dict, less its copy of the optimizer's rates."""
    return {name: value for name, value in scheduler.state_dict().items() if name != "_last_lr"}


def shard_offsets(sharded: Any) -> list[int]:
    """Where this rank's part of a DTensor begins in the whole."""
    [chunk] = sharded.__create_chunk_list__()
    return list(chunk.offsets)


def with_layer_versions(state: Mapping[str, Any], like: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without its version numbers, a layer takes a state dict for an old one and converts it."""
    marked: Any = OrderedDict(state)
    marked._metadata = getattr(like, "_metadata", None)
    return marked  # type: ignore[no-any-return]
