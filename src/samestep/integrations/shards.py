"""FSDP2 in the adapters. A checkpoint holds whole tensors, so any layout can resume from it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from samestep.data.batches import map_leaves
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import held_by, is_sharded, local
from samestep.errors import InputError
from samestep.modules.mesh import copy_first_replica, data_parallel
from samestep.modules.wrappers import Modules, plain_name


def start_alike(comm: Communicator, modules: Modules) -> None:
    """Give all ranks rank 0's parameters. Every rank must call."""
    modules.reshard()
    require_data_parallel(comm, modules)
    copy_first_replica(comm, [parameter.detach() for parameter in modules.parameters()])


def require_data_parallel(comm: Communicator, modules: Modules) -> None:
    if data_parallel(comm, modules) is not comm:
        raise InputError(
            "The model is split by tensor parallelism, which the adapters do not support. Shard it "
            "with `fully_shard` alone, or use `samestep.Run`."
        )


def gathered(comm: Communicator, state: Any) -> Any:
    """`state` with whole tensors on rank 0's host, and empty ones elsewhere. All must call."""

    def whole(leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        # Offloaded shards are on the CPU, which the mesh's group may not reach.
        found = leaf.detach().to(leaf.device_mesh.device_type).full_tensor()
        return found.cpu() if comm.is_main else found.new_empty(0, device="cpu")

    comm.exchange("gathering a checkpoint", None)
    return map_leaves(state, whole)


def module_shards(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's parts of the entries that the module holds in shards."""
    Modules([module]).reshard()
    named = module.named_parameters(remove_duplicate=False)
    own = {each: p for name, p in named for each in (name, plain_name(module, name))}
    return {name: _part(value, own.get(name)) for name, value in state.items()}


def optimizer_shards(optimizer: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    own = dict(enumerate(held_by(optimizer)))
    parts = {
        index: {name: v if name == "step" else _part(v, own.get(index)) for name, v in each.items()}
        for index, each in state["state"].items()
    }
    return {**state, "state": parts}


def _part(value: Any, parameter: Any) -> Any:
    is_whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (is_whole and is_sharded(parameter) and value.shape == parameter.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    mesh, places = parameter.device_mesh, parameter.placements
    part = distribute_tensor(value, mesh, places, src_data_rank=None)
    return part.to(local(parameter).device, copy=True)  # Not a view, which would keep the whole.
