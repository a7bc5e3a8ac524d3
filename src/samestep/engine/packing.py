"""Finds out how a run's `collate` packs, and what its model makes of packed rows."""

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
from torch import nn

from samestep.arguments import Integers
from samestep.data.batches import copied
from samestep.data.pack import Packer, pack
from samestep.data.packing import Fixed, Packing
from samestep.data.plan import PlanSpec, StepSamples
from samestep.data.prefetch import Workers
from samestep.data.source import Source, evaluation_request
from samestep.engine.audit.samples import read_samples
from samestep.errors import InputError
from samestep.modules.wrappers import Modules
from samestep.rng.generators import preserved

# A transformer spends 24 d² on a token, and 4 d on each token that it attends to.
_SPAN_BY_WIDTH = 6
_USUAL_SHARE = 0.99


class Collation(Enum):
    PACK = auto()
    BOUNDARIES = auto()
    """`pack`, which was asked for them."""
    FLAT = auto()
    """Another function's single row, with `position_ids`."""
    PADDED = auto()
    UNKNOWN = auto()


def collation_of(source: Source, workers: Workers) -> Collation:
    if source.collate is pack or source.collate is None:
        return Collation.PACK if source.collate else Collation.UNKNOWN
    indices = np.arange(2) % len(source.dataset)
    with preserved(), Packer(None, 2) as packer:
        request = evaluation_request(0, indices, keys_by_sample=False)
        batch = source.collate(copied(read_samples(source, workers, request)))
    if packer.placements:
        return Collation.BOUNDARIES if packer.has_boundaries else Collation.PACK
    if isinstance(batch, Mapping) and len(batch.get("position_ids", ())) == 1:
        return Collation.FLAT
    is_padded = isinstance(batch, Mapping) and len(batch.get("attention_mask", ())) == 2
    return Collation.PADDED if is_padded else Collation.UNKNOWN


def packing_for(plan: PlanSpec, source: Source, workers: Workers, modules: Modules) -> Packing:
    if plan.lengths is None:
        raise InputError("`packed=True` balances samples by their lengths. Pass `lengths`.")
    collation = collation_of(source, workers)
    if collation is Collation.PADDED or source.collate is None:
        raise InputError(
            "`packed=True` counts real tokens, but the collate function does not pack its "
            "samples, so a micro-batch could be far larger than its limit. Pass `samestep.pack` "
            "in its place, and if it makes the labels, put those in the samples. Or remove "
            "`packed`."
        )
    configs = [config for each in modules.all if (config := vars(each).get("config")) is not None]
    kernels = " ".join(str(getattr(config, "_attn_implementation", "")) for config in configs)
    has_boundaries = collation is Collation.BOUNDARIES or "flash" in kernels or "flex" in kernels
    known = [getattr(config, "max_position_embeddings", None) for config in configs]
    positions = min((each for each in known if isinstance(each, int)), default=0)
    return Packing(
        span=_span(modules),
        widest=max(int(plan.lengths.max()), positions),
        has_rows=collation is Collation.PACK and not has_boundaries,
        is_ours=collation in (Collation.PACK, Collation.BOUNDARIES),
        has_boundaries=has_boundaries,
    )


def fixed_for(plan: PlanSpec, processes: int) -> Fixed:
    lengths: Integers | Any = plan.lengths
    tokens = np.cumsum(np.bincount(lengths, lengths))
    usual = int(np.searchsorted(tokens, _USUAL_SHARE * tokens[-1]))
    first: Integers | Any = StepSamples(plan, 1).lengths
    return Fixed(usual, len(tokens) - 1, max(usual, -(-int(first.sum()) // processes)))


def evaluates_alone(source: Source, workers: Workers, modules: Modules, *, packed: bool) -> bool:
    """Whether each sample needs a micro-batch, since no audit covers an evaluation.

    `pack` gives each a row there, which keeps them apart in any model.
    """
    has_experts = bool(modules.balance_homes)
    if not (packed or has_experts):
        return False
    collation = collation_of(source, workers)
    if collation is Collation.PACK:
        return has_experts
    return packed and collation in (Collation.FLAT, Collation.BOUNDARIES)


def _span(modules: Modules) -> float:
    widths = [each.embedding_dim for each in modules.of_type(nn.Embedding)]
    widths += [each.embed_dim for each in modules.of_type(nn.MultiheadAttention)]
    return _SPAN_BY_WIDTH * max(widths) if widths else math.inf
