"""What a plan's steps hold in all, from step 1 through a given one."""

from array import array
from collections.abc import Sequence

from samestep.arguments import Integers, whole_number
from samestep.data.arranged import ArrangedSchedule
from samestep.data.mixture import SampleMixture, TokenMixture
from samestep.data.schedule import SampleSchedule, TokenSchedule
from samestep.data.streams.schedule import StreamSchedule
from samestep.errors import InputError

Schedule = (
    SampleSchedule
    | TokenSchedule
    | ArrangedSchedule
    | SampleMixture
    | TokenMixture
    | StreamSchedule
)


class Seen:
    """Where totals follow the data, it keeps each step's: a scheduler is asked in any order."""

    def __init__(
        self, schedule: Schedule, steps: int, sizes: Sequence[int], lengths: Integers | None
    ) -> None:
        self._schedule = schedule
        self._steps = steps
        self._sizes = sizes
        self._lengths = lengths
        self._samples, self._tokens = array("q", [0]), array("q", [0])

    def samples(self, number: int) -> int:
        number = self._checked(number)
        if not isinstance(self._schedule, TokenSchedule | ArrangedSchedule):
            return self._schedule.samples_before(number)
        self._add_up(number)
        return self._samples[number]

    def tokens(self, number: int) -> int:
        number = self._checked(number)
        if isinstance(self._schedule, StreamSchedule) and self._schedule.has_lengths:
            return self._schedule.tokens_before(number)
        if self._lengths is None:
            raise InputError(
                "`tokens_seen` needs each sample's length. Pass `lengths` to the plan, or use "
                "`samples_seen`."
            )
        if isinstance(self._schedule, TokenMixture):
            return self._schedule.tokens_before(number)
        self._add_up(number)
        return self._tokens[number]

    def sources(self, number: int) -> list[dict[str, float]]:
        """What each source of a mixture has given."""
        if isinstance(self._schedule, StreamSchedule):
            formed = self._schedule.formed.get(number - 1)
            return formed.sources if formed else []
        if not isinstance(self._schedule, SampleMixture | TokenMixture):
            return []
        samples, tokens = self._schedule.given_before(self._checked(number))
        return [
            {"samples": count, "passes": count / size}
            | ({} if tokens is None else {"tokens": int(tokens[source])})
            for source, (count, size) in enumerate(zip(samples.tolist(), self._sizes, strict=True))
        ]

    def row(self, number: int) -> dict[str, float]:
        """`sources`, under the names that logs give it."""
        return {
            f"mix/{source}/{name}": value
            for source, given in enumerate(self.sources(number))
            for name, value in given.items()
        }

    def _add_up(self, number: int) -> None:
        for step in range(len(self._samples) - 1, number):
            parts = [span.indices for span in self._schedule.spans(step)]
            self._samples.append(self._samples[-1] + sum(map(len, parts)))
            if self._lengths is not None:
                tokens = sum(int(self._lengths[part].sum()) for part in parts)
                self._tokens.append(self._tokens[-1] + tokens)

    def _checked(self, number: int) -> int:
        done = whole_number("number", number, least=None)
        if not 0 <= done <= self._steps:
            raise InputError(
                f"There is no total through step {done:,}: the plan has {self._steps:,} steps. "
                "Pass a number from 0 to that. A scheduler also asks for the rate after the last "
                "step, so in a schedule use `min(number, plan.steps)`."
            )
        return done
