"""Finds which ranks hold the parts of one replica, and so must get the same samples."""

from typing import Any

import torch

from samestep.distributed.communicator import Communicator
from samestep.distributed.replicas import Replicas, replicas_of
from samestep.distributed.tensors import broadcast, is_sharded, local, ranks_of, spans_replicas
from samestep.errors import InputError, raised_on_all_ranks
from samestep.modules.compat import root_mesh
from samestep.modules.wrappers import Modules, fsdp_groups

_PART_NAMES = {"tp", "tensor", "tensor_parallel", "mp", "model"}
_REFUSED_NAMES = {
    "pipeline": {"pp", "pipe", "pipeline", "pipeline_parallel"},
    "context": {"cp", "context", "context_parallel"},
    "expert": {"ep", "expert", "expert_parallel"},
}
_SUPPORTED = "Use a mesh of replication, `fully_shard` and tensor parallelism over all processes."


def data_parallel(job: Communicator, modules: Modules, mesh: Any = None) -> Communicator:
    """The ranks that share out a step's samples. Every rank must call."""
    if mesh is None and not modules.has_shards:
        return job
    found = set(_parts_named(mesh)) if mesh is not None else set()
    over_replicas = {
        ranks_of(group.mesh_info.mesh)
        for module in modules.sharded
        for group in fsdp_groups(module)
    }
    shards: list[Any] = list(filter(is_sharded, modules.parameters()))
    for own in {each.device_mesh for each in shards}:
        _refuse_other_kinds(own)
        shared = [
            n for n in range(own.ndim) if not any(_is_within(own, n, o) for o in over_replicas)
        ]
        if shared:
            found.add(_slice(own, shared))
    found = {parts for parts in found if len(parts) > 1}
    if len(found) > 1:
        raise InputError(
            f"The model is split over different sets of ranks, {sorted(found)}. {_SUPPORTED}"
        )
    own_parts = found.pop() if found else (job.rank,)
    answers = job.exchange("the model's mesh", (own_parts, {len(each) for each in over_replicas}))
    replicas = tuple(sorted({parts for parts, _ in answers}))
    is_even = len(replicas) * len(own_parts) == job.size and len(set(map(len, replicas))) == 1
    if not is_even or any(sizes - {len(replicas)} for _, sizes in answers):
        raise raised_on_all_ranks(
            InputError(
                f"The model's shards do not cover the {job.size} processes evenly, as happens with "
                f"pipeline stages or `fully_shard` over some of them. {_SUPPORTED}"
            )
        )
    return replicas_of(job, replicas)


@torch.no_grad()
def copy_first_replica(comm: Communicator, parameters: list[Any]) -> None:
    """Give all ranks rank 0's parameters, or its replica's. Every rank must call."""
    broadcast(comm.job, [each for each in parameters if not is_sharded(each)], 0)
    shards = list(filter(is_sharded, parameters))
    copies: dict[tuple[Any, str], list[Any]] = {}
    for each in shards:
        mesh = each.device_mesh
        groups = [mesh.get_group(n) for n, at in enumerate(each.placements) if at.is_replicate()]
        if isinstance(comm, Replicas) and not ranks_of(mesh).issuperset(comm.parts[comm.rank]):
            groups.append(comm.within)
        for group in groups:
            copies.setdefault((group, mesh.device_type), []).append(local(each))
    for (group, device), own in copies.items():
        # Offloaded shards are on the CPU, which the mesh's group may not reach.
        broadcast(comm, moved := [shard.to(device) for shard in own], 0, group)
        for shard, copy in zip(own, moved, strict=True):
            shard.copy_(copy)
    broadcast(comm, [local(each) for each in shards if not spans_replicas(comm, each)], 0)


def _parts_named(mesh: Any) -> list[tuple[int, ...]]:
    if not hasattr(mesh, "mesh_dim_names"):
        raise InputError(f"`mesh` is a {type(mesh).__name__}. Pass the model's `DeviceMesh`.")
    _refuse_other_kinds(mesh)
    names = mesh.mesh_dim_names or ()
    axes = [axis for axis, name in enumerate(names) if name.lower() in _PART_NAMES]
    return [_slice(mesh, axes)] if axes else []


def _refuse_other_kinds(mesh: Any) -> None:
    whole = root_mesh(mesh)
    for name, size in zip(whole.mesh_dim_names or (), whole.shape, strict=False):
        for kind, names in _REFUSED_NAMES.items():
            if size > 1 and name.lower() in names:
                raise InputError(
                    f'The mesh has the dimension "{name}", but {kind} parallelism is not '
                    "supported: every rank must run the whole loss on whole samples. " + _SUPPORTED
                )


def _slice(mesh: Any, axes: list[int]) -> tuple[int, ...]:
    """The ranks that differ from this one only along those axes."""
    place = [slice(None) if n in axes else at for n, at in enumerate(mesh.get_coordinate())]
    return tuple(mesh.mesh[tuple(place)].flatten().tolist())


def _is_within(mesh: Any, axis: int, ranks: frozenset[int]) -> bool:
    return set(_slice(mesh, [axis])) <= ranks
