"""Turns sentence-transformers' samplers into plans, which know nothing of the layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from samestep.arguments import Integers
from samestep.data.arranged import Arrangement, Dealer, Distinct, Paired
from samestep.data.layout import Layout
from samestep.data.order import Order
from samestep.data.plan import Plan, spec_of
from samestep.data.ramp import Ramp
from samestep.errors import InputError, warn
from samestep.sentence_transformers import columns, compat, kinds

_SAMPLERS = {
    "batch_sampler": ("batch_sampler", "no_duplicates", "no_duplicates_hashed", "group_by_label"),
    "multi_dataset_batch_sampler": ("proportional", "round_robin"),
}
_SITTING_OUT_UNSAID = 0.02


def sampler_of(args: Any, name: str = "batch_sampler") -> str:
    sampler = getattr(args, name)
    if (value := getattr(sampler, "value", None)) not in _SAMPLERS[name]:
        raise InputError(
            f"`{name}` is {getattr(sampler, '__name__', sampler)}, but the plan chooses each "
            f"step's samples, and does not know that one ({compat.VERSION}). Choose one of "
            f"{list(_SAMPLERS[name])}."
        )
    return str(value)


def sources_of(dataset: Any) -> list[Any]:
    return list(dataset.datasets) if isinstance(dataset, ConcatDataset) else [dataset]


def lengths_of(trainer: Any, dataset: Any, *, adds_up: bool, is_exact: bool) -> Integers | None:
    """Each sample's tokens in all its texts, or else in the longest, which sets its padding."""
    lengths = []
    for source in sources_of(dataset):
        if (counts := columns.token_counts(trainer, source, is_exact=is_exact)) is None:
            return None
        lengths.append(counts.sum(1) if adds_up else counts.max(1))
    return np.concatenate(lengths)


def within_mini_batches(
    trainer: Any, layout: Layout, dataset: Any, lengths: Integers | None
) -> Layout:
    """A cached loss's limits are for one column, and a micro-batch holds all of them."""
    width = max(len(columns.input_names(trainer, source)) for source in sources_of(dataset))
    parts = (part for loss in kinds.losses_of(trainer).values() for part in kinds.parts_of(loss))
    cached: Any
    for cached in filter(kinds.is_cached, parts):
        if (tokens := getattr(cached, "mini_batch_num_tokens", None)) and lengths is not None:
            tokens = max(tokens // width, int(lengths.max()))
            layout = replace(layout, micro_tokens=min(tokens, layout.micro_tokens or tokens))
        else:
            rows = max(1, cached.mini_batch_size // width)
            layout = replace(layout, micro_batch=min(rows, layout.micro_batch or rows))
    return layout


def arrangement_of(trainer: Any, dataset: Any) -> Arrangement | None:
    """None where any samples may share a step."""
    sampler, sources = sampler_of(trainer.args), sources_of(dataset)
    if sampler == "batch_sampler" and len(sources) == 1:
        return None
    in_turns = sampler_of(trainer.args, "multi_dataset_batch_sampler") == "round_robin"
    return Arrangement([_dealer(trainer, sampler, source) for source in sources], in_turns)


def _dealer(trainer: Any, sampler: str, source: Any) -> Dealer:
    if sampler == "batch_sampler":
        return Dealer(len(source))
    if sampler == "group_by_label":
        return Paired(columns.hashed_labels(trainer, source))
    return Distinct(columns.hashed_inputs(trainer, source))


def evaluation_groups(
    trainer: Any, dataset: Any, lengths: Integers | None, keywords: Mapping[str, Any]
) -> list[Integers]:
    """Steps like those of a first epoch, since a coupled loss depends on a step's size and mix."""
    size, args = len(dataset), trainer.args
    budget: dict[str, Any] = {
        name: Ramp.of(name, keywords[name]).largest
        for name in ("batch_size", "batch_tokens")
        if name in keywords
    }
    if not budget:
        raise InputError(
            "This loss couples the samples of a step, so its value depends on their number. Pass "
            "`batch_size` to the trainer."
        )
    seed = keywords.get("seed", args.seed if args.data_seed is None else args.data_seed)
    plan = Plan(size, lengths=lengths, epochs=1, seed=seed, **budget)
    if sampler_of(args) == "batch_sampler" or "batch_size" not in budget:
        return [np.array(plan.samples(number + 1)) for number in range(plan.steps)]
    dealer, rows = _dealer(trainer, sampler_of(args), dataset), budget["batch_size"]
    # With as many steps as it may take, no sample sits out for a duplicate.
    steps = size if isinstance(dealer, Distinct) else dealer.steps(rows, drops=False)
    return dealer.deal(Order(size, seed, True, None).indices(0, 0, size), rows, steps, seed)


def warn_of_short_steps(plan: Plan) -> None:
    spec = spec_of(plan)
    assert spec.batch_size is not None
    steps = spec.schedule.steps_before(1)
    dealt = sum(len(span.indices) for step in range(steps) for span in spec.schedule.spans(step))
    room = min(spec.size, steps * spec.batch_size)
    if dealt < (1 - _SITTING_OUT_UNSAID) * room:
        warn(
            f"The first epoch's {steps:,} steps of {spec.batch_size} hold only {dealt:,} of "
            f"{spec.size:,} samples, because the others would repeat a text in any of them. A "
            "smaller `batch_size` leaves fewer out."
        )
