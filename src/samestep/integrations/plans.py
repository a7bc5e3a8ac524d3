"""Holds a framework's loader, scheduler and checkpoint against a plan."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from samestep.arguments import differences
from samestep.data.changes import plan_changes
from samestep.data.plan import PlanSpec, StepSamples, membership
from samestep.errors import CheckpointError, InputError, raised_on_all_ranks, warn

FORMAT = 1
"""Of what the adapters add to a framework's checkpoint."""


def is_shuffled(batch_sampler: Any, size: int) -> bool | None:
    """Whether a loader's batch sampler shuffles; None if it does more than a plan would keep."""
    if type(batch_sampler) is not BatchSampler:
        return None
    sampler: Any = batch_sampler.sampler
    if type(sampler) is DistributedSampler:
        return bool(sampler.shuffle)
    if type(sampler) is SequentialSampler and len(sampler) == size:
        return False
    is_plain = type(sampler) is RandomSampler or type(sampler).__name__ == "SeedableRandomSampler"
    return True if is_plain and not sampler.replacement and len(sampler) == size else None


def weighted_draws(batch_sampler: Any) -> dict[str, Any] | None:
    """`Plan`'s keywords for a WeightedRandomSampler that draws with replacement."""
    sampler: Any = batch_sampler.sampler if type(batch_sampler) is BatchSampler else None
    if type(sampler) is not WeightedRandomSampler or not sampler.replacement:
        return None
    return {"sampling_weights": sampler.weights, "epoch_size": len(sampler)}


def source_sizes(dataset: Any) -> list[int]:
    """What `Plan` takes as `size` beside `mix`."""
    if not isinstance(dataset, ConcatDataset):
        raise InputError(
            f"`mix` weighs the parts of a ConcatDataset, but the training dataset is a "
            f"{type(dataset).__name__}. Pass `torch.utils.data.ConcatDataset([a, b])`."
        )
    return [stop - start for start, stop in pairwise([0, *dataset.cumulative_sizes])]


def require_same_plan(
    saved: Mapping[str, Any], current: Mapping[str, Any], plan: PlanSpec, done: int | None
) -> None:
    """Refuse to continue a checkpoint whose steps held other samples. Every rank must call.

    `saved` is all that the adapter added to it. The plan's steps after `done` may differ; with
    None, none may.
    """
    if saved["format"] > FORMAT:
        problem = f"The checkpoint has samestep's format {saved['format']}, newer than {FORMAT}."
        raise raised_on_all_ranks(
            CheckpointError(f"{problem} Upgrade samestep, or load only its weights.")
        )
    adapters = {name: current[name] for name in current.keys() - membership(plan).keys()}
    changed = plan_changes(saved["plan"], plan, done, "") + differences(saved["plan"], adapters, "")
    if changed:
        effect = "repeat some samples and skip others"
        if all(line.startswith("norm_group") for line in changed):
            effect = "give BatchNorm other groups"
        problem = (
            f"The checkpoint was trained on another plan ({'; '.join(changed)}), so going on from "
            f"its step would {effect}."
        )
        fix = "Restore those settings, or load only its weights and start a new run."
        raise raised_on_all_ranks(CheckpointError(f"{problem} {fix}"))


def require_no_gap(plan: PlanSpec, done: int, epochs: int | None) -> None:
    """Refuse to extend a run of `epochs` past a last step that the longer plan would have filled.

    Every rank must call.
    """
    if epochs is None or plan.tail != "carry" or not 0 < done < plan.steps:
        return
    spans = StepSamples(plan, done).spans
    if skipped := sum(len(span.indices) for span in spans if span.epoch >= epochs):
        raise raised_on_all_ranks(
            CheckpointError(
                f'With `tail="carry"`, step {done} was cut short because the run ended after '
                f"{epochs} epoch(s). The longer run fills that step with {skipped} more sample(s), "
                f"which would be skipped. Resume from a checkpoint before step {done}. A run whose "
                "length is given in steps can always be extended."
            )
        )


def warn_of_long_schedule(scheduler: Any, steps: float, source: str) -> None:
    """`len(loader)` counts micro-batches, so a schedule sized by it follows the layout."""
    totals = [getattr(scheduler, name, 0) for name in ("total_steps", "T_max")]
    for function in getattr(scheduler, "lr_lambdas", ()):  # transformers' warm-up schedules
        totals.append(getattr(function, "keywords", {}).get("num_training_steps", 0))
    if (total := max(totals)) > steps + 1:
        warn(
            f"The {type(scheduler).__name__} is made for {total:,} steps, but the run has "
            f"{steps:,}, so it will not finish. A total from `len(loader)` counts micro-batches "
            f"and follows the layout; take it from `{source}`."
        )
