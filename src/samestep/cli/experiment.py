"""What `samestep plan` is asked about: a plan, a layout, and the counts that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

from samestep.data.plan import Plan, spec_of
from samestep.errors import InputError

# Under a token budget every epoch is filled, which takes about 10 seconds for this many samples.
_MOST_PACKED = 5 * 10**7
_PACKED_FOR_AN_EPOCH = 500
_EPOCHS_OF_ANY_SIZE = 10


class Tail(NamedTuple):
    """What the first epoch leaves over after its full steps."""

    samples: int
    tokens: int | None


@dataclass(frozen=True)
class Experiment:
    sizes: list[int]
    """Of each source."""
    lengths: list[int] | None
    batch_size: int | dict[int, int] | None
    batch_tokens: int | dict[int, int] | None
    mix: list[float] | dict[int, list[float]] | None
    epochs: int | None
    steps: int | None
    tail: Literal["flush", "carry", "drop"]
    shuffle: bool
    seed: int

    @property
    def samples(self) -> int:
        return sum(self.sizes)

    @property
    def size(self) -> int | list[int]:
        """As `Plan` takes it."""
        return self.sizes if self.mix else self.samples

    @property
    def fixed_batch_size(self) -> int | None:
        """None for what no stock framework has: a token budget, a ramp or a mixture."""
        return self.batch_size if isinstance(self.batch_size, int) and not self.mix else None

    def options(self) -> dict[str, Any]:
        """`Plan`'s keywords, but for `lengths` and those that are at their defaults."""
        defaults = {"tail": "flush", "shuffle": True, "seed": 0}
        names = ["batch_size", "batch_tokens", "mix", "epochs", "steps", *defaults]
        return {
            name: getattr(self, name) for name in names if getattr(self, name) != defaults.get(name)
        }

    @cached_property
    def plan(self) -> Plan:
        # A fair drop fills each epoch several times.
        work = (self.samples + _PACKED_FOR_AN_EPOCH) * (5 if self.tail == "drop" else 1)
        most = max(_EPOCHS_OF_ANY_SIZE, _MOST_PACKED // work)
        counts_steps = self.batch_tokens and not (self.batch_size or self.steps or self.mix)
        if counts_steps and (self.epochs or 0) > most:
            raise InputError(
                f"--epochs is {self.epochs:,}, but the limit for {self.samples:,} lengths is "
                f"{most:,}: under --batch-tokens each epoch is filled to count its steps. Give "
                "fewer epochs, or the run's length with --steps."
            )
        return Plan(self.size, lengths=self.lengths, **self.options())

    @cached_property
    def first_epoch(self) -> Plan:
        options: dict[str, Any] = self.options() | {"epochs": 1, "steps": None}
        if self.mix:
            options |= {"epochs": None, "steps": spec_of(self.plan).schedule.steps_before(1)}
        return Plan(self.size, lengths=self.lengths, **options)

    @property
    def steps_per_epoch(self) -> int | None:
        """None when epochs can differ, so that nobody multiplies by a number that does not hold."""
        if not spec_of(self.plan).ramp.is_constant:
            constant = False
        elif self.mix:
            constant = True
        elif not isinstance(self.batch_size, int):
            constant = self.tail == "flush" and not self.shuffle
        else:
            constant = self.tail != "carry" or self.samples % self.batch_size == 0
        return self.first_epoch.steps if constant or self.epochs == 1 else None

    @cached_property
    def leftover(self) -> Tail:
        if self.mix:
            return Tail(0, 0 if self.batch_tokens else None)
        epoch, ramp = self.first_epoch, spec_of(self.plan).ramp
        if self.batch_size is not None:
            return Tail(self.samples - ramp.total(ramp.reaching(self.samples + 1) - 1), None)
        assert self.lengths is not None
        if self.tail == "drop":
            kept = (index for step in range(epoch.steps) for index in epoch.samples(step + 1))
            indices = list(set(range(self.samples)).difference(kept))
        else:
            indices = epoch.samples(epoch.steps)
        tokens = sum(self.lengths[index] for index in indices)
        if self.tail != "drop" and tokens == ramp.at(epoch.steps):
            return Tail(0, 0)
        return Tail(len(indices), tokens)

    @cached_property
    def stages(self) -> list[dict[str, Any]]:
        """Where the ramp or the mix changes within the run; none if neither does."""
        spec = spec_of(self.plan)
        firsts = {*spec.ramp.firsts, *(spec.mix.firsts if spec.mix else ())}
        firsts_in_run = sorted(first for first in firsts if first <= spec.steps)
        lasts = [first - 1 for first in firsts_in_run[1:]] + [spec.steps]
        return [
            {
                "first_step": first,
                "last_step": last,
                "batch_size" if self.batch_size else "batch_tokens": spec.ramp.at(first),
                "samples_seen": spec.seen.samples(last),
                "tokens_seen": spec.seen.tokens(last) if self.batch_tokens else None,
                "sources": spec.seen.sources(last),
            }
            for first, last in zip(firsts_in_run, lasts, strict=True)
            if len(firsts) > 1
        ]

    @cached_property
    def sources(self) -> list[dict[str, Any]]:
        """What each source of a mixture gives in the whole run."""
        if not self.mix:
            return []
        seen = spec_of(self.plan).seen.sources(self.plan.steps)
        return [{"size": size} | each for size, each in zip(self.sizes, seen, strict=True)]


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
