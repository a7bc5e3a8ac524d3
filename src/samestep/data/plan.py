"""Which samples form each step. The plan knows nothing of the layout and needs no torch."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from samestep import arguments
from samestep.arguments import Integers, optional_whole_number, whole_number
from samestep.data.arranged import ArrangedSchedule, Arrangement
from samestep.data.mixer import WHOLE, read_mix
from samestep.data.mixture import SampleMixture, Sources, TokenMixture
from samestep.data.order import Order
from samestep.data.plan_arguments import (
    read_sizes,
    refuse_beside_mix,
    refuse_beside_stream,
    require_one,
)
from samestep.data.ramp import Ramp
from samestep.data.sample_mixer import SampleMixer
from samestep.data.schedule import SampleSchedule, TokenSchedule
from samestep.data.seen import Schedule, Seen
from samestep.data.streams.schedule import StreamSchedule
from samestep.errors import InputError
from samestep.rng import seeds
from samestep.rng.keys import Keys

_SOURCES_SPELLED_OUT = 16


class Plan:
    """The experiment: the samples of every step, the same on any layout.

    Args:
        size: The number of samples in the dataset; with `mix`, a list of each source's. None
            stands for a stream, whose steps are all full. It needs `steps`.
        batch_size: Samples in a step, over all processes. Give this or `batch_tokens`. In a
            ramp, such as `{1: 32, 501: 128}`, each key is the first step of its size.
        batch_tokens: The most real tokens in a step, or a ramp of them; needs `lengths`.
        lengths: Each sample's length. With `batch_size` it changes only the cut. With a stream,
            a function of a record.
        epochs: Passes over the data. Give this or `steps`.
        steps: The total number of steps.
        tail: What happens to an epoch's leftover samples. `"flush"` makes a short step,
            `"carry"` fills it from the next epoch, and `"drop"` lets a fair choice sit out.
        shuffle: Whether each epoch has a new random order.
        shuffle_buffer: How many records of a stream are shuffled at a time, from shards that are
            shuffled too. Without it, a stream keeps its order.
        seed: Keys the order and every random draw of a run.
        sampling_weights: Draw each epoch's samples with replacement, by these weights.
        epoch_size: How many samples an epoch draws by `sampling_weights`. By default `size`.
        mix: Each source's weight: its share of the samples, or of the tokens under `batch_tokens`.
            It may be staged like a ramp. Indices are those of `ConcatDataset(sources)`, each
            source makes passes of its own, and every step is full. It needs `steps`.
        norm_group: BatchNorm takes its statistics from each run of this many samples of a step.
            A single sample that is left over joins the run before it.
    """

    def __init__(
        self,
        size: int | Sequence[int | None] | None,
        *,
        batch_size: int | Mapping[int, int] | None = None,
        batch_tokens: int | Mapping[int, int] | None = None,
        lengths: Any = None,
        epochs: int | None = None,
        steps: int | None = None,
        tail: Literal["flush", "carry", "drop"] = "flush",
        shuffle: bool = True,
        shuffle_buffer: int | None = None,
        seed: int = 0,
        sampling_weights: Any = None,
        epoch_size: int | None = None,
        mix: Any = None,
        norm_group: int | None = None,
    ) -> None:
        self._spec = PlanSpec(
            size,
            batch_size=batch_size,
            batch_tokens=batch_tokens,
            lengths=lengths,
            epochs=epochs,
            steps=steps,
            tail=tail,
            shuffle=shuffle,
            shuffle_buffer=shuffle_buffer,
            seed=seed,
            sampling_weights=sampling_weights,
            epoch_size=epoch_size,
            mix=mix,
            norm_group=norm_group,
        )

    @property
    def steps(self) -> int:
        """The total number of steps: a scheduler's `total_steps` on any layout."""
        return self._spec.steps

    def samples(self, number: int) -> list[int]:
        """The dataset indices of a step. The same on every rank and layout; needs no data."""
        if self._spec.is_streamed:
            raise InputError(
                "A stream's records have no indices, so the plan cannot list them. To see a "
                "step's records, look at what `collate` is given."
            )
        return self._spec.samples(number)

    def samples_seen(self, number: int) -> int:
        """The samples in steps 1 to `number`, which may be 0."""
        return self._spec.seen.samples(number)

    def tokens_seen(self, number: int) -> int:
        """The real tokens in steps 1 to `number`, which may be 0. It needs `lengths`.

        Of a stream, it knows the steps that a run has begun.
        """
        return self._spec.seen.tokens(number)

    def __repr__(self) -> str:
        spec, stored = self._spec, membership(self._spec)
        budget = "batch_size" if spec.batch_size else "batch_tokens"
        names = "shuffle_buffer", "epoch_size", "mix", "norm_group"
        more = (f", {n}={stored[n]}" for n in names if stored.get(n))
        return (
            f"Plan({stored['size']}, {budget}={spec.ramp.plain}, steps={spec.steps}, "
            f"tail={spec.tail!r}, shuffle={spec.shuffle}, seed={spec.seed}{''.join(more)})"
        )


def spec_of(plan: Plan) -> "PlanSpec":
    return plan._spec


def arranged(plan: Plan, arrangement: Arrangement, epochs: float | None) -> Plan:
    """The plan with its steps dealt by `arrangement`: for so many epochs, or else as many steps."""
    plan = copy.copy(plan)
    spec = plan._spec = copy.copy(plan._spec)
    rules = " and ".join(dict.fromkeys(dealer.rule for dealer in arrangement.dealers))
    if len(arrangement.dealers) > 1:
        rules += f", of one dataset {'in turn' if arrangement.in_turns else 'at random'}"
    for name, is_set in {
        "`batch_tokens`": spec.batch_size is None,
        '`tail="carry"`': spec.tail == "carry",
        "`sampling_weights`": spec.weights is not None,
        "`mix`": spec.mix is not None,
        "A ramp of `batch_size`": not spec.ramp.is_constant,
    }.items():
        if is_set:
            raise InputError(f"{name} does not go with steps of {rules}. Remove one of the two.")
    assert spec.batch_size is not None
    spec.schedule = ArrangedSchedule(
        arrangement, spec.batch_size, spec.seed, shuffle=spec.shuffle, drops=spec.tail == "drop"
    )
    if epochs is not None:
        spec.steps = math.ceil(epochs * spec.schedule.steps_before(1))
    spec.seen = Seen(spec.schedule, spec.steps, spec.sizes, spec.lengths)
    data = [digest(dealer.data) or str(dealer.size) for dealer in arrangement.dealers]
    spec.order = (
        f"{'' if spec.shuffle else 'unshuffled '}steps of {rules}, from data {' '.join(data)}"
    )
    return plan


class PlanSpec:
    """A plan's checked settings, as the rest of samestep reads them."""

    def __init__(
        self,
        size: int | Sequence[int | None] | None,
        *,
        batch_size: int | Mapping[int, int] | None,
        batch_tokens: int | Mapping[int, int] | None,
        lengths: Any,
        epochs: int | None,
        steps: int | None,
        tail: Literal["flush", "carry", "drop"],
        shuffle: bool,
        shuffle_buffer: int | None,
        seed: int,
        sampling_weights: Any,
        epoch_size: int | None,
        mix: Any,
        norm_group: int | None,
    ) -> None:
        self.sizes = read_sizes(size, is_mixed=mix is not None)
        """0 for a stream."""
        self.size = sum(self.sizes)
        self.is_streamed = not all(self.sizes)
        self.shuffle_buffer = optional_whole_number("shuffle_buffer", shuffle_buffer)
        self.measure = lengths if self.is_streamed else None
        """Gives the length of a record."""
        if self.is_streamed:
            refuse_beside_stream(epochs, steps, sampling_weights, lengths)
            lengths = None
        if self.shuffle_buffer and not (self.is_streamed and shuffle):
            raise InputError(
                "`shuffle_buffer` shuffles a stream, so it goes with neither a dataset's size nor "
                "`shuffle=False`. Remove it, or use `Plan(None, ...)`."
            )
        self.mix = None if mix is None else read_mix(mix, len(self.sizes))
        if mix is not None:
            refuse_beside_mix(epochs, steps, sampling_weights)
        require_one(batch_size=batch_size, batch_tokens=batch_tokens)
        require_one(epochs=epochs, steps=steps)
        arguments.one_of("tail", tail, ("flush", "carry", "drop"))
        if shuffle not in (True, False):
            raise InputError(f"`shuffle` is {shuffle!r}. Pass True or False.")
        if batch_tokens is None:
            self.ramp = Ramp.of("batch_size", batch_size)
        else:
            self.ramp = Ramp.of("batch_tokens", batch_tokens)
        self.batch_size = None if batch_size is None else self.ramp.largest
        self.batch_tokens = None if batch_tokens is None else self.ramp.largest
        """Like `batch_size`, the largest of a ramp."""
        self.lengths = None if lengths is None else arguments.sample_lengths(lengths, self.size)
        self.epochs = optional_whole_number("epochs", epochs)
        self.tail = tail if mix is None and not self.is_streamed else "flush"
        """Mixtures and streams leave nothing over."""
        self.shuffle = bool(shuffle)
        self.order: bool | str = self.shuffle
        """What checkpoints hold as `shuffle`; an arrangement is described there."""
        self.seed = whole_number("seed", seed, least=None)
        self.weights = self._read_weights(sampling_weights)
        if epoch_size is not None and self.weights is None:
            raise InputError(
                "`epoch_size` is how many samples an epoch draws by `sampling_weights`, but there "
                "are none. Pass those too, or give the run's length with `steps`."
            )
        self.epoch_size = optional_whole_number("epoch_size", epoch_size) or self.size
        self.norm_group = optional_whole_number("norm_group", norm_group)
        self._require_budget()
        if self.epochs is None:
            self.steps = whole_number("steps", steps)
        self.mixer = SampleMixer(self.mix, self.ramp) if self.mix and self.batch_size else None
        self.schedule = self._make_schedule(self.ramp)
        if self.epochs is not None:
            self.steps = self.schedule.steps_before(self.epochs)
        self.seen = Seen(self.schedule, self.steps, self.sizes, self.lengths)

    def samples(self, number: int) -> list[int]:
        indices: list[int] = StepSamples(self, number).indices.tolist()
        return indices

    def lengths_of(self, indices: Any) -> Integers | None:
        if self.lengths is not None and isinstance(self.schedule, StreamSchedule):
            return self.schedule.lengths_of(indices)
        return None if self.lengths is None else self.lengths[indices]

    def sources_used(self, number: int) -> list[int]:
        """Those that have a share in any of steps 1 to `number`."""
        stages = self.mix.values[: self.mix.stage(number) + 1] if self.mix else [(WHOLE,)]
        return [nth for nth, shares in enumerate(zip(*stages, strict=True)) if any(shares)]

    def dropping(self, ramp: Ramp, number: int) -> Any:
        """What the later stages of a ramp decide about steps 1 to `number`, through the tail."""
        if self.tail != "drop":
            return None
        schedule = self.schedule if ramp is self.ramp else self._make_schedule(ramp)
        if isinstance(schedule, SampleSchedule | TokenSchedule):
            return schedule.dropping(number - 1)
        return None

    @property
    def epoch_holds(self) -> int:
        """In the budget's unit. Of the tokens that weighted draws hold, it is an estimate."""
        if self.batch_tokens is None or self.lengths is None:
            return self.epoch_size
        return int(self.lengths.sum()) * self.epoch_size // self.size

    @property
    def most_rows(self) -> int:
        """No step holds more samples."""
        if self.batch_size is not None:
            return self.batch_size
        assert self.batch_tokens is not None
        if self.is_streamed:
            return self.batch_tokens
        assert self.lengths is not None
        return self.batch_tokens // int(self.lengths.min())

    def _read_weights(self, values: Any) -> NDArray[np.float64] | None:
        if values is None:
            return None
        if not self.shuffle:
            raise InputError(
                "`sampling_weights` draws samples at random, so it cannot keep the order that "
                "`shuffle=False` asks for. Remove one of the two."
            )
        weights = arguments.per_sample_numbers("sampling_weights", values, self.size)
        arguments.refuse_first(
            "sampling_weights", weights, weights < 0, "Use weights of 0 or more."
        )
        if not weights.any():
            raise InputError("Every sampling weight is 0. Give at least one a positive weight.")
        return weights.astype(np.float64)

    def _require_budget(self) -> None:
        name = "batch_size" if self.batch_size else "batch_tokens"
        if self.batch_tokens and self.is_streamed:
            if self.measure is None:
                raise InputError(
                    "`batch_tokens` needs each record's length. Pass a function of a record, as "
                    'in `lengths=lambda record: len(record["input_ids"])`.'
                )
        elif self.batch_tokens:
            if self.lengths is None:
                raise InputError(
                    "`batch_tokens` needs each sample's length. "
                    "Pass `lengths=[len(sample) for sample in dataset]`."
                )
            arguments.require_fit(self.lengths, name, min(self.ramp.values))
        if self.tail == "drop" and (held := self.epoch_holds) < (budget := self.ramp.largest):
            raise InputError(
                f'An epoch holds {held:,}, less than `{name}={budget}`, so `tail="drop"` '
                f'would drop all of it. Lower `{name}`, or use `tail="flush"` or `"carry"`.'
            )

    def _make_schedule(self, ramp: Ramp) -> Schedule:
        if self.is_streamed:
            return StreamSchedule(
                ramp,
                self.steps,
                counts_samples=bool(self.batch_size),
                has_lengths=bool(self.measure),
            )
        lengths = self.lengths if self.batch_tokens else None
        if self.mix is not None:
            sources = Sources(self.sizes, self.seed, shuffle=self.shuffle)
            if self.mixer:
                return SampleMixture(sources, self.mix, ramp, self.mixer)
            assert lengths is not None
            return TokenMixture(sources, self.mix, ramp, lengths)
        order = Order(self.epoch_size, self.seed, self.shuffle, self.weights)
        if lengths is None:
            return SampleSchedule(order, ramp, self.tail, self.epochs)
        return TokenSchedule(order, lengths, ramp, self.tail, self.epochs)


class StepSamples:
    """What the engine knows of one step of a plan."""

    def __init__(self, plan: PlanSpec, number: int) -> None:
        self.number = whole_number("number", number, least=None)
        if not 1 <= self.number <= plan.steps:
            raise InputError(f"There is no step {number}: steps count from 1 to {plan.steps:,}.")
        self._seed, self._by_epoch = plan.seed, not plan.is_streamed
        self.spans = spans = plan.schedule.spans(self.number - 1)
        self.indices: Integers = np.concatenate([span.indices for span in spans])
        self.lengths = plan.lengths_of(self.indices)
        self.epoch = spans[0].epoch + 1
        self.ends_epoch = any(span.ends_epoch for span in spans)

    def sample_keys(self) -> Keys:
        """The key of each sample's own randomness, from (seed, epoch, position).

        A stream's positions count through the whole run, as a framework knows of no passes.
        """
        return np.concatenate(
            [
                seeds.samples(self._seed, epoch * self._by_epoch, start + np.arange(len(indices)))
                for epoch, start, indices, _ in self.spans
            ]
        )


def membership(plan: PlanSpec, sources: int | None = None) -> dict[str, Any]:
    """All that decides a step's samples and groups, but for the plan's length. JSON-ready.

    With `sources`, a mixture's later ones are left out.
    """
    ramp, sizes = _stored(plan.ramp.as_dict()), plan.sizes[:sources]
    lengths = plan.lengths if plan.batch_tokens and not plan.is_streamed else None
    stored = {
        "size": plan.size or None,
        "batch_size": ramp if plan.batch_size else None,
        "batch_tokens": ramp if plan.batch_tokens else None,
        "lengths": digest(lengths if lengths is None else lengths[: sum(sizes)]),
        "tail": plan.tail,
        "shuffle": plan.order,
        "seed": plan.seed,
        "sampling_weights": digest(plan.weights),
        "norm_group": plan.norm_group,
    }
    if plan.epoch_size != plan.size:
        stored["epoch_size"] = plan.epoch_size
    if plan.shuffle_buffer:
        stored["shuffle_buffer"] = plan.shuffle_buffer
    if plan.mix is not None:
        stages = plan.mix.as_dict().items()
        stored["size"] = _of_sources([size or None for size in sizes])
        stored["mix"] = _stored(
            {n: _of_sources([share / WHOLE for share in each[:sources]]) for n, each in stages}
        )
        if lengths is not None and len(sizes) <= _SOURCES_SPELLED_OUT:
            stored["lengths"] = list(map(digest, np.split(lengths, np.cumsum(sizes))[:-1]))
        if plan.mixer and (quotas := plan.mixer.quotas):
            first, counts = plan.mix.firsts[min(quotas)], np.stack(list(quotas.values()))
            stored["looks_ahead"] = [first, digest(counts)]
    return stored


def _stored(stages: Mapping[int, Any]) -> Any:
    return stages[1] if len(stages) == 1 else {str(n): value for n, value in stages.items()}


def _of_sources(numbers: list[Any]) -> Any:
    if len(numbers) <= _SOURCES_SPELLED_OUT:
        return list(numbers)
    known = np.array([0 if number is None else number for number in numbers])
    return f"{len(numbers)} numbers with the digest {digest(known)}"


def digest(array: NDArray[Any] | None) -> str | None:
    if array is None:
        return None
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return hashlib.sha256(little_endian.data).hexdigest()[:16]
