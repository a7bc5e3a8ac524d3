"""Reads what a DataLoader asks for, and turns it into a plan and micro-batch limits."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, get_worker_info

from samestep.arguments import Integers, Limit, sample_lengths
from samestep.data.plan import Plan, PlanSpec, spec_of
from samestep.data.ramp import Ramp
from samestep.data.source import Request, Source, dataset_size
from samestep.data.streams.stream import is_stream
from samestep.engine.layout import Limits
from samestep.errors import InputError
from samestep.integrations.plans import is_shuffled, source_sizes, weighted_draws
from samestep.integrations.streams import require_steps, streamed_size

Notify = Callable[[str], None]

_ENDLESS = 1 << 62
_BATCHES_MEASURED = 1000


@dataclass
class Options:
    """The strategy's arguments. None leaves the choice to the loader."""

    batch_size: Ramp | None
    batch_tokens: Ramp | None
    lengths: Any
    micro_batch: Limit
    micro_tokens: Limit
    tail: Any
    shuffle: bool | None
    seed: int | None
    sampling_weights: Any
    epoch_size: int | None
    mix: Any
    norm_group: int | None
    packed: bool
    shuffle_buffer: int | None

    @property
    def run_seed(self) -> int:
        """By default that of `seed_everything`, as with Lightning's own samplers."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    @property
    def step_samples(self) -> int:
        """The samples in the largest step; with a token budget, in one of average lengths."""
        if self.batch_size is not None:
            return self.batch_size.largest
        if self.lengths is None or self.batch_tokens is None:
            raise InputError("`batch_tokens` needs each training sample's length. Pass `lengths`.")
        if callable(self.lengths):
            raise InputError(
                "A `Joint`'s groups and a whole-number limit of an evaluation count a step's "
                "samples, which a stream under `batch_tokens` does not fix. Use `batch_size`, or "
                "limit the evaluation by a fraction."
            )
        lengths = sample_lengths(self.lengths, len(self.lengths))
        return max(1, self.batch_tokens.largest * len(lengths) // max(1, int(lengths.sum())))

    @property
    def has_even_epochs(self) -> bool:
        return self.batch_size is not None and self.batch_size.is_constant and self.tail != "carry"


class LoaderSource(Source):
    """A loader's dataset, collate function and `worker_init_fn`."""

    def __init__(self, loader: Any, stage: str) -> None:
        _require_plain(loader, stage)
        super().__init__(loader.dataset, loader.collate_fn)
        self.is_streamed = is_stream(loader.dataset)
        self.size = 0 if self.is_streamed else dataset_size(loader.dataset)
        self._given = loader.dataset
        self._start_worker = loader.worker_init_fn

    def load(self, request: Request) -> Any:
        if self._start_worker and (worker := get_worker_info()):
            start, self._start_worker = self._start_worker, None
            object.__setattr__(worker, "dataset", self._given)  # It holds a wrapper of ours.
            start(worker.id)
        if (batch := super().load(request)) is None:
            raise InputError(
                f"The loader's `collate_fn` returned None for samples {request.indices.tolist()}, "
                "and Lightning would skip more than those. Filter them out of the dataset."
            )
        return batch


class StandIn:
    """Takes a loader's place, and answers for it when asked for `dataset` and the like."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _require_plain(loader: Any, stage: str) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"The {stage} loader is a {type(loader).__name__} that forms batches in its own way, "
            "which samestep cannot share out. Pass a `torch.utils.data.DataLoader`, and move that "
            "work to its dataset or `collate_fn`."
        )
    if loader.batch_sampler is None:
        raise InputError(
            f"The {stage} loader has `batch_size=None`, so its items are batches already and "
            "cannot be cut. Let the dataset return single samples, and give the loader a size."
        )


def has_own_batches(loader: Any) -> bool:
    return type(loader.batch_sampler) is not BatchSampler


def make_plan(loader: Any, size: int, options: Options, epochs: int, notify: Notify) -> PlanSpec:
    """The plan that the options and the loader describe. `epochs` is -1 for no limit."""
    found = _wishes(loader, size, options, notify)
    for name in ("tail", "shuffle", "sampling_weights", "epoch_size", "mix"):
        if getattr(options, name) is not None:
            found[name] = getattr(options, name)
    # Only a carried last step depends on where the plan ends. The Trainer does the stopping.
    carries = found.get("tail") == "carry" and options.mix is None
    found |= {"epochs": max(1, epochs)} if carries and epochs >= 0 else {"steps": _ENDLESS}
    plan = spec_of(
        Plan(
            size if options.mix is None else source_sizes(loader.dataset),
            batch_size=options.batch_size.plain if options.batch_size else None,
            batch_tokens=options.batch_tokens.plain if options.batch_tokens else None,
            lengths=options.lengths,
            seed=options.run_seed,
            norm_group=options.norm_group,
            shuffle_buffer=options.shuffle_buffer,
            **found,
        )
    )
    if carries and plan.epoch_holds < plan.ramp.largest:
        raise InputError(
            'An epoch holds less than one step, so with `tail="carry"` some of Lightning\'s epochs '
            'would have no step. Use a smaller batch, or `tail="flush"`.'
        )
    return plan


def make_stream_plan(loader: Any, options: Options, trainer: Any) -> PlanSpec:
    """All its steps are one of Lightning's epochs."""
    steps, limit = require_steps(trainer.max_steps), trainer.limit_train_batches
    if limit < (steps if isinstance(limit, int) else 1):
        raise InputError(
            f"`limit_train_batches={limit}` shortens epochs, but a stream is one epoch of "
            "`max_steps`. Remove it; `val_check_interval` says how often to validate."
        )
    plan = Plan(
        streamed_size(loader.dataset, is_mixed=options.mix is not None),
        batch_size=options.batch_size.plain if options.batch_size else None,
        batch_tokens=options.batch_tokens.plain if options.batch_tokens else None,
        lengths=options.lengths,
        steps=steps,
        shuffle=options.shuffle is not False,
        shuffle_buffer=options.shuffle_buffer,
        seed=options.run_seed,
        sampling_weights=options.sampling_weights,
        epoch_size=options.epoch_size,
        mix=options.mix,
        norm_group=options.norm_group,
    )
    return spec_of(plan)


def _wishes(loader: Any, size: int, options: Options, notify: Notify) -> dict[str, Any]:
    batches = loader.batch_sampler
    if has_own_batches(loader):
        if options.batch_tokens is None:
            raise InputError(
                f"The training loader's batch sampler, a {type(batches).__name__}, would be "
                "dropped, since the plan forms the steps. If it fills a token budget, pass "
                "`batch_tokens` and `lengths`. If it groups by length, remove it and pass "
                "`lengths`."
            )
        return {"shuffle": getattr(batches, "shuffle", True) is not False}
    sampler = batches.sampler
    wishes: dict[str, Any] = {"tail": "drop"} if batches.drop_last else {}
    own_seed = any(getattr(sampler, name, None) for name in ("generator", "seed"))
    if own_seed and options.seed is None:
        notify(
            f"The training loader's own seed or generator is replaced by `seed={options.run_seed}`."
            " Pass `seed` to SameStepStrategy to choose the order."
        )
    if (shuffles := is_shuffled(batches, size)) is not None:
        return wishes | {"shuffle": shuffles}
    if (draws := weighted_draws(batches)) and options.sampling_weights is None:
        return wishes | draws
    raise InputError(
        f"The training loader's sampler, a {type(sampler).__name__}, would be dropped, since the "
        "plan chooses each step's samples. Remove it, and use `shuffle`, `sampling_weights` (with "
        "replacement), `mix` or a `Subset` of the dataset."
    )


def limits(loader: Any, options: Options, lengths: Integers | None) -> Limits:
    """`micro_batch` and `micro_tokens`: the options', or else what the loader's batches hold."""
    batches = loader.batch_sampler
    given = Limits(options.micro_batch, options.micro_tokens, options.packed)
    if options.micro_batch is not None or options.micro_tokens is not None:
        return given
    if not has_own_batches(loader):
        return given.like_batches_of(batches.batch_size, lengths)
    assert lengths is not None
    padded = getattr(batches, "max_tokens", None)
    if not isinstance(padded, int):
        seen = (lengths[list(batch)] for batch in islice(batches, _BATCHES_MEASURED))
        padded = max((len(batch) * int(batch.max()) for batch in seen), default=0)
    return given._replace(micro_tokens=max(padded, int(lengths.max())))
