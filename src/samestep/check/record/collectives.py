"""The order in which each rank communicates."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..events import Collective, End
from .journal import Journal
from .marks import unmark
from .patching import Call, wrap
from .updates import Optimizers

_COLLECTIVES = (
    "all_reduce reduce broadcast barrier all_gather all_gather_into_tensor all_gather_single "
    "all_gather_object gather gather_object scatter broadcast_object_list reduce_scatter "
    "reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single"
)


def watch_collectives(journal: Journal, optimizers: Optimizers) -> None:
    def collective(name: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        first: Any = args[0] if args else None
        on_weights = type(first) in (torch.Tensor, torch.nn.Parameter) and optimizers.owns(first)
        dense = isinstance(first, torch.Tensor) and first.layout == torch.strided
        journal.collectives += 1
        size = first.nbytes if dense and "to_all" not in name else None
        if isinstance(first, torch.Tensor):
            unmark(first)  # A statistic that is pooled over the ranks is no longer one rank's.
        groups = [a for a in (*args, *kwargs.values()) if isinstance(a, dist.ProcessGroup)]
        # Ranks in different groups rightly make different calls.
        if on_weights or not groups or groups[0].size() == dist.get_world_size():
            journal.emit(Collective(name, journal.line(), on_weights, size))
        return original(*args, **kwargs)

    def wrapped(original: Call, model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if model.static_graph:
            optimizers.can_probe = False  # DDP would take a probe for the first backward pass.
        journal.emit(Collective("DistributedDataParallel", journal.line(), on_weights=True))

    def forward(original: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if model.will_sync_module_buffers():
            journal.emit(Collective("DDP's buffer broadcast", journal.line()))
        output = original(model, *args, **kwargs)
        if torch.is_grad_enabled() and model.require_backward_grad_sync:
            journal.emit(Collective("DDP's gradient reduction", journal.line()))
        return output

    def leave(original: Call, *args: Any, **kwargs: Any) -> Any:
        journal.emit(End("leaving"))
        return original(*args, **kwargs)

    if dist.is_available():
        for name in _COLLECTIVES.split():
            wrap(dist, name, functools.partial(collective, name))
        wrap(dist, "destroy_process_group", leave)
        wrap(DistributedDataParallel, "__init__", wrapped)
        wrap(DistributedDataParallel, "forward", forward)
