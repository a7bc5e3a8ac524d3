"""The micro-batches that the user gives to `backward`, as the engine takes them."""

from collections.abc import Iterator
from typing import Any

import torch

from samestep.data.batches import to_device
from samestep.data.step_input import MicroBatch
from samestep.errors import SamestepError, raised_on_all_ranks
from samestep.rng import seeds
from samestep.rng.generators import RandomState


class GivenStep:
    """A `StepInput`. Its micro-batches draw from the user's own random stream."""

    label = "`backward`"
    size = 1
    draws = None

    def __init__(
        self, batches: list[Any], fillers: int, device: torch.device, number: int, processes: int
    ) -> None:
        self.is_cut = len(batches) > 1 or processes > 1
        self._batches = batches
        self._fillers = fillers
        self._device = device
        self._number = number
        self._start: RandomState | None = None

    @property
    def combine_key(self) -> int:
        # Counted rather than drawn, since the second pass would take a draw back.
        return seeds.combine(torch.initial_seed(), self._number)

    def samples(self) -> list[int]:
        return []

    def micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        if self._start is None:
            self._start = RandomState()
        else:
            self._start.restore()
        for ordinal, batch in enumerate(self._batches):
            is_last = ordinal + 1 == len(self._batches) + self._fillers
            yield MicroBatch(ordinal, None, is_last=is_last), to_device(batch, self._device)
        for _ in range(self._fillers):
            yield MicroBatch(0, None, is_filler=True), to_device(self._batches[0], self._device)

    def shrink(self, ordinal: int) -> None:
        raise raised_on_all_ranks(
            SamestepError(
                f"Micro-batch {ordinal + 1} of one rank ran out of memory. Pass `backward` smaller "
                "micro-batches; the gradient stays the same. `Run` does that by itself."
            )
        )

    def end(self) -> None:
        """The user's stream goes on."""
