"""Keeps the parts of a tensor-parallel replica computing what one process would."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from samestep.distributed.tensors import is_sharded, local, ranks_of
from samestep.engine.job import Job
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.totals import RankTotals, Totals
from samestep.noise.draws import Draws
from samestep.noise.splits import Split

# The parts compute the loss from equal values, though not always with the same kernels.
_TOLERANCE = 1e-4
# An accelerator's backward kernels add in no fixed order, and often in 16 bits.
_GRADIENT_TOLERANCE = {True: 1e-5, False: 1e-2}
_STYLES = "torch.distributed.tensor"


@contextmanager
def following_splits(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Tell the draws how torch's parallel styles have last split the activations."""
    parameters: list[Any] = [p for module in modules for p in module.parameters(recurse=False)]
    meshes = (each.device_mesh for each in parameters if is_sharded(each))
    if (mesh := max(meshes, key=lambda each: each.ndim, default=None)) is None:
        yield
        return
    # The styles take a mesh of one dimension, which FSDP puts last.
    part, parts, before = mesh.get_coordinate()[-1], mesh.shape[-1], list[Any]([None])

    def remember(_: nn.Module, *values: Any) -> None:
        before[0] = _first_tensor(values[-1])

    def compare(_: nn.Module, *values: Any) -> None:
        old, new, draws, before[0] = before[0], _first_tensor(values[-1]), Draws.current(), None
        if draws is None or old is None or new is None:
            return
        if is_sharded(new):
            draws.split = Split.of(new.shape, local(new.detach()).shape, part, parts)
        elif is_sharded(old) or old.shape != new.shape:
            draws.split = Split.of(old.shape, new.shape, part, parts)

    first, last = torch.compiler.disable(remember), torch.compiler.disable(compare)
    with ExitStack() as undo:
        for module in modules:
            register: Callable[..., Any]
            for hooks, register in (
                (module._forward_pre_hooks, module.register_forward_pre_hook),
                (module._forward_hooks, module.register_forward_hook),
            ):
                if any(
                    getattr(hook, "__module__", "").startswith(_STYLES) for hook in hooks.values()
                ):
                    undo.enter_context(register(first, prepend=True))
                    undo.enter_context(register(last))
        yield


def _first_tensor(value: Any) -> Tensor | None:
    value = value[0] if isinstance(value, tuple) and value else value
    return value if isinstance(value, Tensor) else None


def require_equal_losses(replicas: Any, title: str, ranks: Sequence[RankTotals]) -> None:
    """Parts that have drifted apart would add up the gradients of different computations."""
    terms = [Totals([own]).terms.get("loss") for own in ranks]
    losses = [term.value if term and math.isfinite(term.value) else 0.0 for term in terms]
    for first, *others in replicas.parts:
        for rank in others:
            if not math.isclose(losses[first], losses[rank], rel_tol=_TOLERANCE, abs_tol=1e-12):
                raise raised_on_all_ranks(
                    InputError(
                        f"{title}: ranks {first} and {rank} hold parts of one replica, but their "
                        f"losses are {losses[first]:.6g} and {losses[rank]:.6g}. Compute the loss "
                        "from the replicated output, and draw noise alike on every part. With "
                        "`backward`, give the parts the same micro-batches."
                    )
                )


def require_equal_copies(replicas: Any, job: Job, norms: dict[int, float]) -> None:
    """A parameter that every part holds whole must get the whole gradient on each."""
    parameters: list[Any] = job.parameters
    parts = set(replicas.parts[replicas.rank])
    own = {
        index: norm
        for index, norm in norms.items()
        if not (is_sharded(each := parameters[index]) and parts <= ranks_of(each.device_mesh))
    }
    ranks = replicas.job.exchange(f"{job.step.label} (its copies)", own)
    tolerance = _GRADIENT_TOLERANCE[job.modules.device.type == "cpu"]
    pairs = ((ranks[first], ranks[rank]) for first, *others in replicas.parts for rank in others)
    differing = {
        index
        for one, other in pairs
        for index in one.keys() & other.keys()
        # A gradient that is zero but for rounding has no digits to compare.
        if abs(one[index] - other[index])
        > tolerance * max(one[index], other[index], 1e-4 * max(one.values()))
    }
    if differing:
        names = {p: name for root in job.modules.roots for name, p in root.named_parameters()}
        found = [f"`{names.get(parameters[n], f'parameter {n}')}`" for n in sorted(differing)]
        raise raised_on_all_ranks(
            InputError(
                f"{job.title}: the parts of a replica each hold a copy of {', '.join(found[:4])}, "
                "but computed different gradients for it. It is used where the activations are "
                "split, as a norm for each attention head is, so each has only a part of the sum. "
                "Add its module to the plan, as `SequenceParallel(sequence_dim=the split axis, "
                "use_local_output=True)`. No weight was changed."
            )
        )
