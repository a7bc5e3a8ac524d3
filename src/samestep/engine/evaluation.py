"""Evaluation in which every sample counts once, on any layout."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from samestep.arguments import Integers
from samestep.data.cut import cut
from samestep.data.evaluated import EvaluatedGroup
from samestep.data.feed import calls_of
from samestep.data.layout import Layout
from samestep.data.plan import digest
from samestep.data.prefetch import NO_WORKERS, Workers
from samestep.data.source import Source
from samestep.data.streams.evaluated import EvaluatedStream
from samestep.distributed.communicator import Communicator
from samestep.engine import rotary
from samestep.engine.findings import BATCH_NORM, PADDING
from samestep.engine.norm.layers import layers_of, name_of
from samestep.engine.packing import evaluates_alone
from samestep.engine.step_engine import Settings, StepEngine
from samestep.engine.stream_evaluation import Stretches
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.terms import Joint, Loss, functions_of, require_loss
from samestep.losses.totals import Result
from samestep.modules.called import Called
from samestep.modules.reachable import modules_reached
from samestep.modules.wrappers import Modules
from samestep.rng.generators import preserved


def others_reached(fn: Loss, modules: Modules) -> list[nn.Module]:
    require_loss(fn)
    return modules_reached(functions_of(fn) if isinstance(fn, Joint) else [fn], modules)


@dataclass
class Evaluation:
    comm: Communicator
    modules: Modules
    source: Source
    lengths: Integers | None
    layout: Layout
    seed: int = 0
    keys_by_sample: bool = True
    workers: Workers = NO_WORKERS
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    label: str = "`evaluate`"
    accept: Collection[str] = ()
    norm_group: int | None = None
    is_packed: bool = False
    """Whether the run that it belongs to is."""
    stream: EvaluatedStream | None = None
    """If the source holds only the first stretch of it."""
    others: Sequence[nn.Module] | None = None
    """Further modules that the function refers to. If given, any that it calls is switched too."""
    checks_rotary: bool = False
    """Only for a caller that passes on `accept`, and takes `lengths`."""
    _is_cut: bool = field(default=False, init=False)

    def run(self, fn: Loss, group_edges: list[int] | None = None) -> Result:
        """`group_edges` divide the dataset into the groups that a `Joint` combines."""
        require_loss(fn)
        size, modules = len(self.source.dataset), self.modules
        self.layout = replace(self.layout, least_rows=1)
        if evaluates_alone(self.source, self.workers, modules, packed=self.is_packed):
            self.layout = replace(self.layout, micro_batch=1)
        if self.norm_group and self._batch_layers:
            self.layout = replace(self.layout, norm_group=self.norm_group, groups_apart=True)
        if len(set(self.comm.exchange(self.label, (size, digest(self.lengths), self.layout)))) > 1:
            raise raised_on_all_ranks(
                InputError(
                    "The ranks passed `evaluate` different datasets, lengths or limits. "
                    "Pass the whole dataset on every rank; samestep shares it out."
                )
            )
        settings = Settings(autocast=self.autocast, accept=self.accept, bitwise=self.layout.bitwise)
        groups = self._groups(group_edges or [0, size])
        whole = Modules([*modules.roots, *self.others]) if self.others else modules
        with preserved(), whole.modes_preserved(), closing(groups), self._rotary():
            for root in modules.roots:
                root.eval()
            for root in self.others or ():
                if any(module.training for module in root.modules()):
                    with suppress(NotImplementedError):  # An exported model has one mode.
                        root.eval()
            engine = StepEngine(self.comm, settings)
            if self.others is None:
                return engine.evaluate(groups, fn, modules)
            with (called := Called(whole)).installed():
                return engine.evaluate(groups, fn, modules, called.watch)

    def _rotary(self) -> AbstractContextManager[None]:
        if not self.checks_rotary or PADDING in self.accept:
            return nullcontext()
        # A stream's lengths are those of its first stretch.
        lengths = None if self.stream else self.lengths
        return rotary.watching_evaluation(self.modules, lengths, lambda: self._is_cut)

    @property
    def _batch_layers(self) -> list[Any]:
        """BatchNorm with no running statistics takes them from the batch in eval mode too."""
        return [layer for layer in layers_of(self.modules) if layer.running_mean is None]

    def _refuse_batch_statistics(self) -> None:
        is_fixed = self.layout.norm_group or self.layout.bitwise
        if self._batch_layers and not is_fixed and BATCH_NORM not in self.accept:
            raise raised_on_all_ranks(
                InputError(
                    f"{self.label} is cut into micro-batches, but the BatchNorm layer "
                    f"`{name_of(self._batch_layers[0], self.modules)}` has no running statistics "
                    "and takes them from each, so the result depends on the layout. Evaluate in a "
                    "`Run` whose plan has a `norm_group`. To put up with it, pass "
                    f'`accept=["{BATCH_NORM}"]`.'
                )
            )

    def _groups(self, edges: list[int]) -> Generator[EvaluatedGroup | Stretches, None, None]:
        # Starting workers for each of a `Joint`'s groups would cost more than it saves.
        make = partial(self._group, self.workers if len(edges) == 2 else NO_WORKERS)
        if self.stream:
            with closing(Stretches(self.stream, make, self.label)) as stretches:
                yield stretches
            return
        for start, stop in pairwise(edges):
            lengths = None if self.lengths is None else self.lengths[start:stop]
            with closing(make(start, stop, lengths)) as group:
                yield group

    def _group(
        self, workers: Workers, start: int, stop: int, lengths: Integers | None
    ) -> EvaluatedGroup:
        shares = cut(stop - start, lengths, self.layout)
        if is_cut := sum(map(len, shares)) > 1:
            self._is_cut = True
            self._refuse_batch_statistics()
        return EvaluatedGroup(
            self.source,
            start,
            calls_of(shares, self.comm.rank, self.modules.in_lockstep),
            label=self.label,
            is_cut=is_cut,
            can_shrink=not (self.layout.bitwise or self._batch_layers),
            seed=self.seed,
            keys_by_sample=self.keys_by_sample,
            workers=workers,
            device=self.modules.device,
        )
