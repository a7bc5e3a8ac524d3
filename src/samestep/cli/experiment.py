"""What `samestep plan` is asked about: a plan, a layout, and the counts that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

from samestep.data.plan import Plan
from samestep.errors import InputError

# Under a token budget every epoch is packed, which takes about 10 seconds for this many samples.
_MOST_PACKED = 5 * 10**7
_PACKED_FOR_AN_EPOCH = 500
_EPOCHS_OF_ANY_SIZE = 10


class Tail(NamedTuple):
    """What the first epoch leaves over after its full steps."""

    samples: int
    tokens: int | None


@dataclass(frozen=True)
class Experiment:
    samples: int
    lengths: list[int] | None
    batch_size: int | None
    batch_tokens: int | None
    epochs: int | None
    steps: int | None
    tail: Literal["flush", "carry", "drop"]
    shuffle: bool
    seed: int

    def options(self) -> dict[str, Any]:
        """`Plan`'s keywords, but for `lengths` and those that are at their defaults."""
        defaults = {"tail": "flush", "shuffle": True, "seed": 0}
        names = ["batch_size", "batch_tokens", "epochs", "steps", *defaults]
        return {
            name: getattr(self, name) for name in names if getattr(self, name) != defaults.get(name)
        }

    @cached_property
    def plan(self) -> Plan:
        # A fair drop packs each epoch several times.
        work = (self.samples + _PACKED_FOR_AN_EPOCH) * (5 if self.tail == "drop" else 1)
        most = max(_EPOCHS_OF_ANY_SIZE, _MOST_PACKED // work)
        if self.batch_tokens and not (self.batch_size or self.steps) and (self.epochs or 0) > most:
            raise InputError(
                f"--epochs is {self.epochs:,}, but the limit for {self.samples:,} lengths is "
                f"{most:,}: under --batch-tokens each epoch is packed to count its steps. Give "
                "fewer epochs, or the run's length with --steps."
            )
        return Plan(self.samples, lengths=self.lengths, **self.options())

    @cached_property
    def first_epoch(self) -> Plan:
        options: dict[str, Any] = self.options() | {"epochs": 1, "steps": None}
        return Plan(self.samples, lengths=self.lengths, **options)

    @property
    def steps_per_epoch(self) -> int | None:
        """None when epochs can differ, so that nobody multiplies by a number that does not hold."""
        if self.batch_size is None:
            constant = self.tail == "flush" and not self.shuffle
        else:
            constant = self.tail != "carry" or self.samples % self.batch_size == 0
        return self.first_epoch.steps if constant or self.epochs == 1 else None

    @cached_property
    def leftover(self) -> Tail:
        if self.batch_size is not None:
            return Tail(self.samples % self.batch_size, None)
        assert self.lengths is not None
        epoch = self.first_epoch
        if self.tail == "drop":
            kept = (index for step in range(epoch.steps) for index in epoch.samples(step + 1))
            indices = list(set(range(self.samples)).difference(kept))
        else:
            indices = epoch.samples(epoch.steps)
        tokens = sum(self.lengths[index] for index in indices)
        if self.tail != "drop" and tokens == self.batch_tokens:
            return Tail(0, 0)
        return Tail(len(indices), tokens)


class EvenLayout(NamedTuple):
    """A step of equal micro-batches: all that the stock frameworks can express."""

    processes: int
    micro_batch: int
    accumulation: int


def even_layout(
    batch_size: int, processes: int, micro_batch: int | None, accumulation: int | None
) -> EvenLayout | None:
    """The layout with the largest micro-batch within `micro_batch` that keeps the batch size."""
    share, remainder = divmod(batch_size, processes)
    if accumulation is not None:
        rows = micro_batch or max(1, share // accumulation)
        if processes * rows * accumulation != batch_size:
            raise InputError(
                f"{processes} processes x micro-batch {rows} x accumulation {accumulation} is "
                f"{processes * rows * accumulation:,} samples a step, not --batch-size "
                f"{batch_size}. Leave out --accumulation or --batch-size, and it is worked out."
            )
        return EvenLayout(processes, rows, accumulation)
    if remainder:
        return None
    limit, root = micro_batch or share, math.isqrt(share)
    # The divisors from the largest down: those above the root are found by their cofactors.
    large = (share // n for n in range(-(-share // limit), root + 1) if share % n == 0)
    small = (n for n in range(min(limit, root), 0, -1) if share % n == 0)
    rows = next(chain(large, small))
    return EvenLayout(processes, rows, share // rows)
