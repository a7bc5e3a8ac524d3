"""Settings that change at given steps. Steps count from 1 here, and nothing needs a dataset."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from itertools import accumulate, groupby
from typing import Any, Generic, Self, TypeVar

from samestep.arguments import whole_number
from samestep.errors import InputError

T = TypeVar("T")


class Staged(Generic[T]):
    """Each value holds from its first step until the next value's."""

    def __init__(self, stages: Mapping[int, T]) -> None:
        # A stage that changes nothing is none, so that equal settings give equal plans.
        changes = [next(same) for _, same in groupby(sorted(stages), stages.__getitem__)]
        self.firsts = changes
        self.values = [stages[first] for first in changes]

    @classmethod
    def read(cls, name: str, given: Any, read_value: Callable[[str, Any], T]) -> Self:
        """From one value, or from a mapping of first steps to values."""
        if not isinstance(given, Mapping):
            return cls({1: read_value(name, given)})
        stages = {}
        for first, value in given.items():
            try:
                number = whole_number(name, first)
            except InputError:
                raise InputError(
                    f"`{name}` has the key {first!r:.60}, but a key is the first step of its "
                    "value. Use whole numbers, from 1 for the run's first step."
                ) from None
            stages[number] = read_value(f"{name}[{number}]", value)
        if 1 not in stages:
            start = f"starts at step {min(stages):,}" if stages else "is empty"
            raise InputError(f"`{name}` {start}, so step 1 has no value. Add one for step 1.")
        return cls(stages)

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1

    def stage(self, number: int) -> int:
        """Which of `values` holds at a step."""
        return bisect_right(self.firsts, number) - 1

    def at(self, number: int) -> T:
        return self.values[self.stage(number)]

    def as_dict(self) -> dict[int, T]:
        return dict(zip(self.firsts, self.values, strict=True))

    def first_difference(self, other: "Staged[T]") -> int | None:
        """The first step at which the two differ."""
        numbers = sorted({*self.firsts, *other.firsts})
        return next((number for number in numbers if self.at(number) != other.at(number)), None)


class Ramp(Staged[int]):
    """Each step's budget, of samples or of tokens."""

    def __init__(self, stages: Mapping[int, int]) -> None:
        super().__init__(stages)
        ends = zip(self.firsts, self.firsts[1:], self.values, strict=False)
        self._before = [0, *accumulate((stop - first) * value for first, stop, value in ends)]

    @classmethod
    def of(cls, name: str, given: Any) -> Self:
        return cls.read(name, given, whole_number)

    @property
    def largest(self) -> int:
        return max(self.values)

    @property
    def plain(self) -> int | dict[int, int]:
        """As a user would write it."""
        return self.values[0] if self.is_constant else self.as_dict()

    def total(self, number: int) -> int:
        """The budgets of steps 1 to `number`, added up."""
        stage = self.stage(number + 1)
        return self._before[stage] + (number + 1 - self.firsts[stage]) * self.values[stage]

    def reaching(self, amount: int) -> int:
        """The fewest steps whose budgets add up to `amount` or more."""
        stage = max(bisect_left(self._before, amount) - 1, 0)
        return self.firsts[stage] - 1 - (self._before[stage] - amount) // self.values[stage]
