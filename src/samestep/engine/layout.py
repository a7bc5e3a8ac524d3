"""Fits the cut to the model and the machine."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from samestep import arguments
from samestep.arguments import Integers, optional_whole_number
from samestep.data.cut import CPU_CALL_COST, GPU_CALL_COST, Layout
from samestep.data.feed import Feed
from samestep.data.history import History
from samestep.data.plan import PlanSpec
from samestep.data.prefetch import Workers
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
    workers: Workers,
    history: History,
    shards_later_on: torch.device | None = None,
) -> Feed:
    is_sharded, device = bool(modules.sharded or shards_later_on), shards_later_on or modules.device
    # SyncBatchNorm counts in any mode, since the loop may switch it on later.
    in_lockstep = is_sharded or bool(modules.of_type(nn.SyncBatchNorm))
    if plan.norm_group:
        _require_whole_groups(plan, min(plan.norm_group, plan.most_rows), layout, modules)
        apart = layout.bitwise or layout.most_rows(1) < 2 * plan.norm_group
        layout = replace(layout, norm_group=plan.norm_group, groups_apart=apart)
        in_lockstep = is_sharded  # Within a group, SyncBatchNorm is a plain one.
    return Feed(plan, source, layout, comm.rank, device, in_lockstep, workers, history)


def _require_whole_groups(plan: PlanSpec, rows: int, layout: Layout, modules: Modules) -> None:
    group = f"`norm_group={plan.norm_group}`"
    if modules.scatters:
        raise InputError(
            f"DataParallel would split each group of {group} over its devices. Start one process "
            "for each device."
        )
    if plan.tail != "carry":
        rows = min(rows, plan.size)
    longest = 1 if plan.lengths is None else int(plan.lengths.max())
    for name, limit, needed in (
        ("micro_batch", layout.micro_batch, rows),
        ("micro_tokens", layout.micro_tokens, rows * longest),
    ):
        if limit is not None and limit < needed:
            raise InputError(
                f"A group of {group} does not fit in `{name}={limit}`, and BatchNorm needs each "
                f"group whole. Pass `{name}={needed}` or more. A smaller `norm_group` would fit "
                "too, but is another experiment."
            )
