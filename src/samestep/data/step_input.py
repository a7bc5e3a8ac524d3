"""The interface between whatever supplies micro-batches and the loop that runs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from samestep.arguments import Integers

_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "bad_alloc", "out of memory")


class MicroBatch(NamedTuple):
    """One call of the loss function on this rank."""

    ordinal: int
    """The micro-batch's place among those of all ranks."""
    positions: Integers | None
    """Its samples' places in the step, where samestep made the cut."""
    is_filler: bool = False
    """A weightless repeat, which keeps this rank in step with others' collectives."""


class StepInput(Protocol):
    """One rank's micro-batches of one update, which can be run any number of times."""

    @property
    def label(self) -> str:
        """Names the update in messages, and is equal on all ranks."""

    @property
    def size(self) -> int:
        """The whole step's tokens or samples, or 1 if unknown; a guide to its denominator."""

    @property
    def calls(self) -> Sequence[MicroBatch]: ...

    @property
    def combine_key(self) -> int:
        """Keys the randomness of a `Joint`'s `combine`."""

    def start_pass(self) -> None:
        """Make the coming pass over the calls draw what the first one drew."""

    def batch(self, index: int) -> Any:
        """A fresh copy of a call's batch on the device, with the generators ready for it."""

    def shrink(self, ordinal: int) -> None:
        """Cut smaller, because this micro-batch ran out of memory; or raise, saying why not."""


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        type(error) is RuntimeError and any(sign in str(error) for sign in _OUT_OF_MEMORY)
    )
