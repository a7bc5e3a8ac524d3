"""Fits the cut to the model and the machine."""

from typing import Any

from torch import nn

from samestep import arguments
from samestep.arguments import Integers, optional_whole_number
from samestep.data.cut import CPU_CALL_COST, GPU_CALL_COST, Layout
from samestep.data.feed import Feed
from samestep.data.history import History
from samestep.data.plan import PlanSpec
from samestep.data.source import Source
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError
from samestep.modules.wrappers import Modules


def make_layout(
    comm: Communicator,
    modules: Modules,
    micro_batch: Any,
    micro_tokens: Any,
    lengths: Integers | None,
    *,
    bitwise: bool = False,
) -> Layout:
    """The user's limits, checked, with what the cut must know of the model and the machine."""
    micro_tokens = optional_whole_number("micro_tokens", micro_tokens)
    if micro_tokens is not None:
        if lengths is None:
            raise InputError(
                "`micro_tokens` needs each sample's length. Pass `lengths` (in training, to the "
                "plan), or limit the rows with `micro_batch`."
            )
        arguments.require_fit(lengths, "micro_tokens", micro_tokens)
    return Layout(
        processes=comm.size,
        micro_batch=optional_whole_number("micro_batch", micro_batch),
        micro_tokens=micro_tokens,
        call_cost=CPU_CALL_COST if modules.device.type == "cpu" else GPU_CALL_COST,
        least_rows=2 if modules.has_batch_norm else 1,
        bitwise=bitwise,
    )


def make_feed(
    plan: PlanSpec,
    source: Source,
    layout: Layout,
    comm: Communicator,
    modules: Modules,
    workers: int,
    history: History,
) -> Feed:
    # SyncBatchNorm counts in any mode, since the loop may switch it on later.
    in_lockstep = modules.in_lockstep or bool(modules.of_type(nn.SyncBatchNorm))
    return Feed(plan, source, layout, comm.rank, modules.device, in_lockstep, workers, history)
