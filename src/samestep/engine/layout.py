"""Fits the cut to the model and the machine."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep import arguments
from samestep.arguments import Integers, optional_whole_number
from samestep.data.feed import Feed
from samestep.data.history import History
from samestep.data.layout import CPU_CALL_COST, GPU_CALL_COST, Layout
from samestep.data.plan import PlanSpec
from samestep.data.prefetch import Workers
from samestep.data.source import Source
from samestep.data.streams.feed import StreamFeed
from samestep.data.streams.reader import Reader
from samestep.distributed.communicator import Communicator
from samestep.engine.packing import fixed_for, packing_for
from samestep.engine.tuning.tuner import Tuner
from samestep.errors import InputError
from samestep.modules.wrappers import Modules, is_compiled

_NAMES = ("micro_batch", "micro_tokens")


class Limits(NamedTuple):
    """What the user has said of the layout, unchecked."""

    micro_batch: Any = None
    micro_tokens: Any = None
    packed: bool = False
    bitwise: bool = False

    def like_batches_of(self, rows: int, lengths: Integers | None) -> "Limits":
        """Those that take no more memory than a padded batch of so many may."""
        if self.packed and lengths is not None:
            return self._replace(micro_tokens=rows * int(lengths.max()))
        return self._replace(micro_batch=rows)


def make_layout(
    comm: Communicator, modules: Modules, limits: Limits, lengths: Integers | None
) -> Layout:
    """The user's limits, checked, with what the cut must know of the model and the machine."""
    micro_tokens = optional_whole_number("micro_tokens", limits.micro_tokens)
    if micro_tokens is not None:
        lengths = _required(lengths)
        if not limits.packed:  # There a longer sample goes alone.
            arguments.require_fit(lengths, "micro_tokens", micro_tokens)
    return Layout(
        processes=comm.size,
        micro_batch=optional_whole_number("micro_batch", limits.micro_batch),
        micro_tokens=micro_tokens,
        call_cost=CPU_CALL_COST if modules.device.type == "cpu" else GPU_CALL_COST,
        least_rows=2 if modules.has_batch_norm else 1,
        bitwise=limits.bitwise,
    )


def make_feed(
    plan: PlanSpec,
    source: Source,
    limits: Limits,
    comm: Communicator,
    modules: Modules,
    workers: Workers,
    history: History,
    shards_later_on: torch.device | None = None,
    reader: Reader | None = None,
) -> Feed:
    """With a `reader`, the plan and the source's dataset are those that it has made."""
    auto = _auto_among(limits, plan)
    given = limits._replace(**{auto: None}) if auto else limits  # type: ignore[arg-type]
    layout, fixed = make_layout(comm, modules, given, plan.lengths), None
    if limits.packed:
        packing = replace(packing_for(plan, source, workers, modules), limit=layout.micro_tokens)
        # With no mask, filling would enter a balance loss or a BatchNorm.
        if modules.has_batch_norm or plan.norm_group or modules.balance_homes:
            packing = replace(packing, has_rows=False, may_fill=False)
        elif packing.is_ours and not limits.bitwise:
            fixed = fixed_for(plan, comm.size)
        if any(map(is_compiled, modules.all)):
            packing, fixed = replace(packing, fixed=fixed), None
        layout = replace(layout, packing=packing)
    is_sharded, device = bool(modules.sharded or shards_later_on), shards_later_on or modules.device
    # SyncBatchNorm counts in any mode, since the loop may switch it on later.
    in_lockstep = is_sharded or bool(modules.of_type(nn.SyncBatchNorm))
    if plan.norm_group:
        _require_whole_groups(plan, min(plan.norm_group, plan.most_rows), layout, modules)
        apart = limits.bitwise or limits.packed or layout.most_rows(1) < 2 * plan.norm_group
        layout = replace(layout, norm_group=plan.norm_group, groups_apart=apart)
        in_lockstep = is_sharded  # Within a group, SyncBatchNorm is a plain one.
    parts = plan, source, layout, comm.rank, device, in_lockstep, workers, history
    feed = Feed(*parts) if reader is None else StreamFeed(reader, *parts)
    if auto or fixed:
        feed.tuner = Tuner(feed, comm, auto, fixed)
        feed.tuner.resume()  # Lightning makes a feed for each loader that it reloads.
    return feed


def _required(lengths: Integers | None) -> Integers:
    if lengths is None:
        raise InputError(
            "`micro_tokens` needs each sample's length. Pass `lengths` (in training, to the "
            "plan), or limit the rows with `micro_batch`."
        )
    return lengths


def _auto_among(limits: Limits, plan: PlanSpec) -> str | None:
    """The name of the limit that is "auto"."""
    found = [name for name in _NAMES if arguments.limit(name, getattr(limits, name)) == "auto"]
    if len(found) > 1:
        raise InputError(
            'Both limits are "auto", but one is enough. Keep `micro_tokens` if there are `lengths`.'
        )
    if found and limits.bitwise:
        raise InputError(
            f'`bitwise=True` cannot keep its promise with `{found[0]}="auto"`: the bits depend on '
            "the limit, which would follow the machine's timing. Run a few dozen steps with "
            "`bitwise=False`, and pass the number that it prints."
        )
    if found == ["micro_tokens"]:
        _required(plan.lengths)
    return found[0] if found else None


def _require_whole_groups(plan: PlanSpec, rows: int, layout: Layout, modules: Modules) -> None:
    group = f"`norm_group={plan.norm_group}`"
    if modules.scatters:
        raise InputError(
            f"DataParallel would split each group of {group} over its devices. Start one process "
            "for each device."
        )
    if plan.tail != "carry" and plan.mix is None and not plan.is_streamed:
        rows = min(rows, plan.epoch_size)
    # A packed group that is too long goes alone, as a sample does.
    tokens = None if layout.packing else layout.micro_tokens
    longest = 1 if plan.lengths is None else int(plan.lengths.max())
    for name, limit, needed in (
        ("micro_batch", layout.micro_batch, rows),
        ("micro_tokens", tokens, rows * longest),
    ):
        if limit is not None and limit < needed:
            raise InputError(
                f"A group of {group} does not fit in `{name}={limit}`, and BatchNorm needs each "
                f"group whole. Pass `{name}={needed}` or more. A smaller `norm_group` would fit "
                "too, but is another experiment."
            )
