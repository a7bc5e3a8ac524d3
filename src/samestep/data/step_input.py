"""The interface between whatever supplies micro-batches and the engine that runs them."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from samestep.arguments import Integers
from samestep.noise.draws import Draws


class MicroBatch(NamedTuple):
    """One call of the loss function on this rank."""

    ordinal: int
    """The micro-batch's place among those of all ranks."""
    positions: Integers | None
    """Its samples' places in the step, where samestep made the cut."""
    is_filler: bool = False
    """A weightless repeat, which keeps this rank in step with others' collectives."""
    is_last: bool = False
    """Whether no other follows on this rank, so that its backward pass ends the sum."""


class StepInput(Protocol):
    """One rank's micro-batches of one update, which can be run any number of times."""

    @property
    def label(self) -> str:
        """Names the update in messages, and is equal on all ranks."""

    @property
    def size(self) -> int:
        """The whole step's tokens or samples, or 1 if unknown; a guide to its denominator."""

    @property
    def is_cut(self) -> bool:
        """Whether the step may have more than one micro-batch over all ranks."""

    @property
    def combine_key(self) -> int:
        """Keys the randomness of a `Joint`'s `combine`."""

    @property
    def draws(self) -> Draws | None:
        """Those of the latest micro-batch, if its noise is keyed by sample."""

    def samples(self) -> list[int]:
        """The step's dataset indices, as far as they are known."""

    def micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        """Each with a fresh copy of its batch on the device, and the generators ready for it."""

    def shrink(self, ordinal: int) -> None:
        """Cut smaller, because this micro-batch ran out of memory; or raise, saying why not."""

    def end(self) -> None:
        """Key what optimizers and hooks draw next, alike on all ranks whatever each computed."""
