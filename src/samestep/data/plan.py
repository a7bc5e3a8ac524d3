"""Which samples form each step. The plan knows nothing of the layout and needs no torch."""

import copy
import hashlib
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from samestep import arguments
from samestep.arguments import Integers, optional_whole_number, whole_number
from samestep.data.arranged import ArrangedSchedule, Arrangement
from samestep.data.order import Order
from samestep.data.schedule import SampleSchedule, TokenSchedule
from samestep.errors import InputError
from samestep.rng import seeds
from samestep.rng.keys import Keys


class Plan:
    """The experiment: the samples of every step, the same on any layout.

    Args:
        size: The number of samples in the dataset.
        batch_size: Samples in a step, over all processes. Give this or `batch_tokens`.
        batch_tokens: The most real tokens in a step; needs `lengths`.
        lengths: Each sample's length. With `batch_size` it changes only the cut.
        epochs: Passes over the data. Give this or `steps`.
        steps: The total number of steps.
        tail: What happens to an epoch's leftover samples. `"flush"` makes a short step,
            `"carry"` fills it from the next epoch, and `"drop"` lets a fair choice sit out.
        shuffle: Whether each epoch has a new random order.
        seed: Keys the order and every random draw of a run.
        sampling_weights: Draw `size` samples an epoch, with replacement, by these weights.
        norm_group: BatchNorm takes its statistics from each run of this many samples of a step.
            A single sample that is left over joins the run before it.
    """

    def __init__(
        self,
        size: int,
        *,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        lengths: Any = None,
        epochs: int | None = None,
        steps: int | None = None,
        tail: Literal["flush", "carry", "drop"] = "flush",
        shuffle: bool = True,
        seed: int = 0,
        sampling_weights: Any = None,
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
            seed=seed,
            sampling_weights=sampling_weights,
            norm_group=norm_group,
        )

    @property
    def steps(self) -> int:
        """The total number of steps: a scheduler's `total_steps` on any layout."""
        return self._spec.steps

    def samples(self, number: int) -> list[int]:
        """The dataset indices of a step. The same on every rank and layout; needs no data."""
        return self._spec.samples(number)

    def __repr__(self) -> str:
        spec = self._spec
        budget = "batch_size" if spec.batch_size else "batch_tokens"
        groups = f", norm_group={spec.norm_group}" if spec.norm_group else ""
        return (
            f"Plan({spec.size}, {budget}={spec.batch_size or spec.batch_tokens}, "
            f"steps={spec.steps}, tail={spec.tail!r}, shuffle={spec.shuffle}, seed={spec.seed}"
            f"{groups})"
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
    }.items():
        if is_set:
            raise InputError(f"{name} does not go with steps of {rules}. Remove one of the two.")
    assert spec.batch_size is not None
    spec.schedule = ArrangedSchedule(
        arrangement, spec.batch_size, spec.seed, shuffle=spec.shuffle, drops=spec.tail == "drop"
    )
    if epochs is not None:
        spec.steps = math.ceil(epochs * spec.schedule.steps_before(1))
    data = [digest(dealer.data) or str(dealer.size) for dealer in arrangement.dealers]
    spec.order = (
        f"{'' if spec.shuffle else 'unshuffled '}steps of {rules}, from data {' '.join(data)}"
    )
    return plan


class PlanSpec:
    """A plan's checked settings, as the rest of samestep reads them."""

    def __init__(
        self,
        size: int,
        *,
        batch_size: int | None,
        batch_tokens: int | None,
        lengths: Any,
        epochs: int | None,
        steps: int | None,
        tail: Literal["flush", "carry", "drop"],
        shuffle: bool,
        seed: int,
        sampling_weights: Any,
        norm_group: int | None,
    ) -> None:
        self.size = whole_number("size", size, least=None)
        if self.size < 1:
            raise InputError(
                f"`size` is {size}, so the dataset is empty and there is nothing to train on. "
                "Pass `len(dataset)` of a dataset with at least one sample."
            )
        _require_one(batch_size=batch_size, batch_tokens=batch_tokens)
        _require_one(epochs=epochs, steps=steps)
        arguments.one_of("tail", tail, ("flush", "carry", "drop"))
        if shuffle not in (True, False):
            raise InputError(f"`shuffle` is {shuffle!r}. Pass True or False.")
        self.batch_size = optional_whole_number("batch_size", batch_size)
        self.batch_tokens = optional_whole_number("batch_tokens", batch_tokens)
        self.lengths = None if lengths is None else arguments.sample_lengths(lengths, self.size)
        self.epochs = optional_whole_number("epochs", epochs)
        self.tail = tail
        self.shuffle = bool(shuffle)
        self.order: bool | str = self.shuffle
        """What checkpoints hold as `shuffle`; an arrangement is described there."""
        self.seed = whole_number("seed", seed, least=None)
        self.weights = self._read_weights(sampling_weights)
        self.norm_group = optional_whole_number("norm_group", norm_group)
        self.schedule: SampleSchedule | TokenSchedule | ArrangedSchedule = self._make_schedule()
        if self.epochs is None:
            self.steps = whole_number("steps", steps)
        else:
            self.steps = self.schedule.steps_before(self.epochs)

    def samples(self, number: int) -> list[int]:
        indices: list[int] = StepSamples(self, number).indices.tolist()
        return indices

    @property
    def most_rows(self) -> int:
        """No step holds more samples."""
        if self.batch_size is not None:
            return self.batch_size
        assert self.batch_tokens is not None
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

    def _make_schedule(self) -> SampleSchedule | TokenSchedule:
        order = Order(self.size, self.seed, self.shuffle, self.weights)
        if self.batch_size is not None:
            self._require_full_step(self.size, "batch_size", self.batch_size)
            return SampleSchedule(order, self.batch_size, self.tail, self.epochs)
        assert self.batch_tokens is not None
        if self.lengths is None:
            raise InputError(
                "`batch_tokens` needs each sample's length. "
                "Pass `lengths=[len(sample) for sample in dataset]`."
            )
        arguments.require_fit(self.lengths, "batch_tokens", self.batch_tokens)
        self._require_full_step(int(self.lengths.sum()), "batch_tokens", self.batch_tokens)
        return TokenSchedule(order, self.lengths, self.batch_tokens, self.tail, self.epochs)

    def _require_full_step(self, available: int, name: str, budget: int) -> None:
        if self.tail == "drop" and available < budget:
            raise InputError(
                f'An epoch holds {available:,}, less than `{name}={budget}`, so `tail="drop"` '
                f'would drop all of it. Lower `{name}`, or use `tail="flush"` or `"carry"`.'
            )


class StepSamples:
    """What the engine knows of one step of a plan."""

    def __init__(self, plan: PlanSpec, number: int) -> None:
        self.number = whole_number("number", number, least=None)
        if not 1 <= self.number <= plan.steps:
            raise InputError(f"There is no step {number}: steps count from 1 to {plan.steps:,}.")
        self._seed = plan.seed
        self.spans = spans = plan.schedule.spans(self.number - 1)
        self.indices: Integers = np.concatenate([span.indices for span in spans])
        self.lengths = None if plan.lengths is None else plan.lengths[self.indices]
        self.epoch = spans[0].epoch + 1
        self.ends_epoch = any(span.ends_epoch for span in spans)

    def sample_keys(self) -> Keys:
        """The key of each sample's own randomness, from (seed, epoch, position)."""
        return np.concatenate(
            [
                seeds.samples(self._seed, epoch, start + np.arange(len(indices)))
                for epoch, start, indices, _ in self.spans
            ]
        )


def membership(plan: PlanSpec) -> dict[str, Any]:
    """All that decides a step's samples and groups, but for the plan's length. JSON-ready."""
    return {
        "size": plan.size,
        "batch_size": plan.batch_size,
        "batch_tokens": plan.batch_tokens,
        "lengths": digest(plan.lengths if plan.batch_tokens else None),
        "tail": plan.tail,
        "shuffle": plan.order,
        "seed": plan.seed,
        "sampling_weights": digest(plan.weights),
        "norm_group": plan.norm_group,
    }


def comparable(saved: Mapping[str, Any], plan: PlanSpec) -> dict[str, Any]:
    """A checkpoint's `membership`. A group that holds any step is as good as none."""
    groups = saved.get("norm_group"), plan.norm_group
    is_whole = all(group is None or group >= plan.most_rows for group in groups)
    return {name: value for name, value in saved.items() if name != "norm_group" or not is_whole}


def digest(array: NDArray[Any] | None) -> str | None:
    if array is None:
        return None
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return hashlib.sha256(little_endian.data).hexdigest()[:16]


def _require_one(**pair: Any) -> None:
    given = [value for value in pair.values() if value is not None]
    if len(given) != 1:
        first, second = pair
        problem = "Both were given" if given else "Neither was given"
        raise InputError(f"A plan takes exactly one of `{first}` and `{second}`. {problem}.")
