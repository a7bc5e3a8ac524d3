"""Evaluation on a stream, in which every record counts once."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from samestep.arguments import Integers
from samestep.data.evaluated import EvaluatedGroup
from samestep.data.step_input import MicroBatch
from samestep.data.streams.evaluated import EvaluatedStream
from samestep.data.streams.stream import is_or_holds_streams
from samestep.distributed.communicator import Communicator
from samestep.engine.norm.layers import layers_of
from samestep.errors import InputError
from samestep.losses.terms import Joint
from samestep.modules.wrappers import Modules
from samestep.noise.draws import Draws
from samestep.rng.generators import preserved


@contextmanager
def evaluated(
    dataset: Any, lengths: Any, fn: Any, modules: Modules, comm: Communicator
) -> Iterator[tuple[Any, Any, EvaluatedStream | None]]:
    """A dataset that can be read by index, its lengths, and the stream if more is to come."""
    if not is_or_holds_streams(dataset):
        yield dataset, lengths, None
        return
    if lengths is not None and not callable(lengths):
        raise InputError("With a stream, `lengths` is a function of a record, such as `len`.")
    with preserved(), closing(EvaluatedStream(dataset, lengths, comm.job)) as stream:
        if isinstance(fn, Joint) or any(each.running_mean is None for each in layers_of(modules)):
            stream.hold_all()  # Their groups are fixed first.
            yield stream.held, stream.lengths, None
        else:
            yield stream.held, stream.lengths, stream
            stream.require_same()


class Stretches:
    """A `StepInput` that runs a stream's stretches one after another, as if they were one."""

    size, is_cut, combine_key = 1, True, 0

    def __init__(
        self,
        stream: EvaluatedStream,
        group_of: Callable[[int, int, Integers | None], EvaluatedGroup],
        label: str,
    ) -> None:
        self.label = label
        self._groups: Generator[tuple[int, EvaluatedGroup], None, None] = (
            (start, group_of(start, stop, stream.lengths)) for start, stop in stream.stretches()
        )
        self._start, self._group = next(self._groups)

    @property
    def draws(self) -> Draws | None:
        return self._group.draws

    def samples(self) -> list[int]:
        return self._group.samples()

    def micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        while True:
            for call, batch in self._group.micro_batches():
                # A stretch has no more pieces than records, so these stay in order.
                yield call._replace(ordinal=self._start + call.ordinal, is_last=False), batch
            self._group.close()
            if (following := next(self._groups, None)) is None:
                return
            self._start, self._group = following

    def shrink(self, ordinal: int) -> None:
        self._group.shrink(ordinal)

    def end(self) -> None:
        """An evaluation leaves the generators as it found them."""

    def close(self) -> None:
        self._group.close()
