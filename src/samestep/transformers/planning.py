"""The plan and its feed, read from `TrainingArguments` and the training loader."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer, TrainingArguments

from samestep.arguments import Integers
from samestep.data.feed import Feed
from samestep.data.history import History
from samestep.data.plan import Plan, PlanSpec, digest, membership, spec_of
from samestep.data.prefetch import Workers
from samestep.data.source import Source
from samestep.data.streams.stream import is_stream
from samestep.distributed.joining import is_main
from samestep.engine.layout import Limits, make_feed
from samestep.errors import InputError, warn
from samestep.integrations.plans import is_shuffled, weighted_draws
from samestep.integrations.streams import open_streams, require_steps, streamed_size
from samestep.modules.wrappers import Modules
from samestep.transformers.settings import batching_of, joined_communicator, sampler_name


def training_data(trainer: Any, loader: Any) -> Any:
    """The loader's dataset, as it was before Accelerate shared a stream out."""
    if not is_stream(loader.dataset):
        return loader.dataset
    if getattr(trainer.get_train_dataloader, "__func__", None) is Trainer.get_train_dataloader:
        return trainer.train_dataset
    is_wrapped = type(loader.dataset).__name__ == "IterableDatasetShard"
    return loader.dataset.dataset if is_wrapped else loader.dataset


def micro_limits(loader: Any, given: Limits, lengths: Integers | None) -> Limits:
    """The given limits; with none, what the loader's batches may hold."""
    batching = loader if is_stream(loader.dataset) else batching_of(loader)
    rows, micro_batch = batching.batch_size or loader.batch_sampler.batch_size, given.micro_batch
    if micro_batch is None and given.micro_tokens is None:
        return given.like_batches_of(rows, lengths)
    if rows not in (micro_batch, TrainingArguments.per_device_train_batch_size) and is_main():
        warn(
            f"`per_device_train_batch_size={rows}` is not used, because `micro_batch` or "
            "`micro_tokens` limits the micro-batches. Remove it, or pass it as `micro_batch`."
        )
    return given


def make_stream_plan(args: Any, dataset: Any, keywords: Mapping[str, Any]) -> Plan:
    options = {"seed": args.seed if args.data_seed is None else args.data_seed, **keywords}
    options.setdefault("steps", require_steps(args.max_steps))
    for setting, conflicts in {
        "`data_seed`": args.data_seed not in (None, options["seed"]),
        "`max_steps`": options["steps"] != args.max_steps,
    }.items():
        if conflicts:
            raise InputError(f"The trainer's keywords contradict {setting}. Remove one of the two.")
    return Plan(streamed_size(dataset, is_mixed="mix" in options), **options)


def make_plan(
    args: Any, loader: Any, keywords: Mapping[str, Any], sizes: Callable[[Any], list[int]]
) -> Plan:
    """The plan of the given keywords; what they leave open is taken from Trainer's settings.

    `sizes` gives those of a mixture's sources.
    """
    batching = batching_of(loader)
    draws = None if "sampling_weights" in keywords else weighted_draws(batching)
    shuffles = True if draws else is_shuffled(batching, len(loader.dataset))
    if shuffles is None:
        raise InputError(
            f"The training loader's {sampler_name(batching)} would be dropped, because the plan "
            "chooses each step's samples. Remove it (or `train_sampling_strategy`). Pass `lengths` "
            "to avoid padding, or `sampling_weights` to draw by weight."
        )
    if "batch_size" not in keywords and "batch_tokens" not in keywords:
        raise InputError(
            "SameStepTrainer needs the size of a whole step, which must not follow the number of "
            f"processes. Pass `batch_size` ({batching.batch_size * args.world_size} is what "
            "Trainer would use here) or `batch_tokens`."
        )
    options = {
        "shuffle": shuffles,
        "tail": "drop" if batching.drop_last else "flush",
        "seed": args.seed if args.data_seed is None else args.data_seed,
        **(draws or {}),
        **keywords,
    }
    conflicts = {
        "`dataloader_drop_last`": batching.drop_last and options["tail"] != "drop",
        "a sequential sampler": not shuffles and options["shuffle"],
        "`data_seed`": args.data_seed not in (None, options["seed"]),
        "`num_train_epochs`": ("epochs" in options or "steps" in options)
        and args.num_train_epochs
        not in (options.get("epochs"), TrainingArguments.num_train_epochs),
        "`max_steps`": args.max_steps > 0
        and ("epochs" in options or options.get("steps", args.max_steps) != args.max_steps),
    }
    for setting, conflicts_with_keywords in conflicts.items():
        if conflicts_with_keywords:
            raise InputError(f"The trainer's keywords contradict {setting}. Remove one of the two.")
    size = sizes(loader.dataset) if "mix" in options else len(loader.dataset)
    if "epochs" in options or "steps" in options:
        return Plan(size, **options)
    if args.max_steps > 0:
        return Plan(size, steps=args.max_steps, **options)
    if "mix" in options:
        raise InputError(
            "The sources of a `mix` make passes at rates of their own, so `num_train_epochs` "
            "cannot say how long the run is. Set `max_steps`."
        )
    whole, fraction = divmod(args.num_train_epochs, 1)
    plan = Plan(size, epochs=math.ceil(args.num_train_epochs), **options)
    if not fraction:
        return plan
    before = spec_of(plan).schedule.steps_before(int(whole))
    return Plan(size, steps=before + math.ceil(fraction * (plan.steps - before)), **options)


def open_feed(
    trainer: Any, loader: Any, given: Plan, source: Source, limits: Limits, noise: str
) -> Feed:
    """Every rank must call."""
    comm, modules = joined_communicator(trainer.args), Modules([trainer.model])
    plan, reader = open_streams(spec_of(given), source, comm)
    limits = micro_limits(loader, limits, plan.lengths)
    own = (membership(plan), plan.steps, digest(plan.lengths), limits, noise)
    if any(other != own for other in comm.exchange("the start of training", own)):
        raise InputError(
            "The ranks differ in their dataset, plan, micro-batch limits or `noise`. Give "
            "every rank the whole dataset, which samestep shares out, and the same arguments."
        )
    # Trainer's own FSDP shards the model later.
    later = trainer.args.device if trainer.is_fsdp_enabled else None
    workers, history = Workers.of(loader), History(noise)
    return make_feed(plan, source, limits, comm, modules, workers, history, later, reader)


def loop_sizes(plan: PlanSpec, batch_size: int) -> tuple[int, ...]:
    """What `set_initial_training_values` returns."""
    epochs, before = 1, plan.schedule.steps_before
    while before(epochs) < plan.steps:
        epochs += 1
    # Only a bound: with token budgets, ramps or a carried tail, epochs differ in their steps.
    per_epoch = max(before(epoch + 1) - before(epoch) for epoch in range(epochs))
    if plan.batch_tokens and plan.is_streamed:
        samples = batch_size * plan.steps
    elif plan.batch_tokens:
        most = plan.epoch_size * (epochs + (plan.tail == "carry"))
        samples = min(batch_size * plan.steps, most)
    else:
        samples = plan.seen.samples(plan.steps)
    return epochs, per_epoch, plan.size or samples, samples, batch_size, per_epoch, plan.steps
