"""BatchNorm in one pass of a plan that has groups."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from samestep.data.groups import group_sizes
from samestep.data.planned import PlannedStep
from samestep.data.step_input import MicroBatch
from samestep.devices.transfers import Reader
from samestep.engine.norm.chain import Chain, Reading
from samestep.engine.norm.layers import tracking_layers
from samestep.engine.norm.split import Call, Split
from samestep.modules.wrappers import Modules


class Grouped:
    """A micro-batch of one group needs nothing. One of several must make the `proven` calls."""

    def __init__(
        self, step: PlannedStep, modules: Modules, proven: set[Call] | None, *, trains: bool
    ) -> None:
        self._step = step
        self._modules = modules
        self._proven = proven
        self._fits = True
        layout = step.feed.layout
        assert layout.norm_group is not None
        self._size = layout.norm_group
        # In bitwise mode the sum of the gradients puts the statistics in order too.
        self._joins = trains and layout.processes > 1 and not layout.bitwise
        self._chain: Chain | None = None

    def begin(self) -> None:
        """Call it after a `Joint`'s `combine`, which every rank runs alike."""
        if self._joins and tracking_layers(self._modules):
            self._chain = Chain(self._modules)

    def watching(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        assert micro_batch.positions is not None
        sizes = group_sizes(len(micro_batch.positions), self._size)
        return nullcontext() if len(sizes) == 1 or micro_batch.is_filler else self._split(sizes)

    @contextmanager
    def _split(self, sizes: list[int]) -> Iterator[None]:
        split = Split(self._modules, sizes)
        with split.applied():
            yield
        self._fits &= split.fits and split.calls == self._proven

    def report(self) -> bool:
        return self._fits

    def settle(self, reports: Sequence[Any]) -> bool:
        """Returns whether the pass stands. If not, the step has been cut anew."""
        if not all(reports):
            self._step.keep_groups_apart()
        return all(reports)

    def readings(self, reader: Reader) -> list[Reading]:
        """This rank's running statistics, once `reader` has read."""
        found: list[Reading] = []
        if self._chain:
            self._chain.read(reader, found.append)
        return found

    def join(self, readings: Sequence[list[Reading]]) -> None:
        if self._chain:
            self._chain.join([reading for [reading] in readings])
