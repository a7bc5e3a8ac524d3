"""Stops a step that is cut while BatchNorm takes its statistics from the micro-batches."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import nn

from samestep.data.planned import PlannedStep
from samestep.data.step_input import MicroBatch
from samestep.engine.findings import BATCH_NORM, Finding, Findings
from samestep.engine.job import Job
from samestep.engine.norm.layers import (
    counts_calls,
    layers_of,
    name_of,
    tracking_layers,
    uses_batch,
)
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.terms import Joint
from samestep.modules.wrappers import Modules

_ONE_ROW = "Expected more than 1 value per channel"


class _Report(NamedTuple):
    calls: int
    layers: set[int]
    """The places of those that took statistics from a micro-batch."""


class Ungrouped:
    """For one pass. It judges afterwards, since the loss itself may set a layer's mode."""

    def __init__(
        self, job: Job, modules: Modules, findings: Findings, processes: int, *, bitwise: bool
    ) -> None:
        self._job = job
        self._modules = modules
        self._findings = findings
        self._processes = processes
        self._bitwise = bitwise
        self._layers = layers_of(modules)
        self._calls = 0
        self._used: set[int] = set()

    def begin(self) -> None:
        """There is nothing to set up."""

    def watching(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        return nullcontext() if micro_batch.is_filler else self._watching()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self._calls += 1
        # The counter shows a layer that the loss switched on and off again.
        counters = [
            (layer, counter, counter._version)
            for layer in (tracking_layers(self._modules) if not self._used else ())
            if (counter := layer.num_batches_tracked) is not None and not counter.is_inference()
        ]
        try:
            yield
        except ValueError as error:
            if _ONE_ROW in str(error) and self._stops and (used := self._in_use()):
                raise InputError(self._refusal(used)) from error
            raise
        moved = [layer for layer, counter, version in counters if counter._version != version]
        if not self._used:
            used = self._in_use()
            if isinstance(self._job.loss, Joint):
                # One that `encode` has not called may be `combine`'s, and see the whole step.
                idle = (each for each, *_ in counters if each not in moved and counts_calls(each))
                used.difference_update(map(self._layers.index, idle))
            self._used = used or {self._layers.index(layer) for layer in moved}

    def report(self) -> _Report:
        return _Report(self._calls, self._used)

    def settle(self, reports: Sequence[Any]) -> bool:
        """The pass stands, unless this raises."""
        step, used = self._job.step, set().union(*(report.layers for report in reports))
        if not used:
            return True
        if isinstance(step, PlannedStep):
            step.feed.history.has_normalised = True
        # A rank with no micro-batch runs a filler, which would enter the statistics.
        has_one_each = all(report.calls == 1 for report in reports)
        if has_one_each and all(self._spans_ranks(self._layers[place]) for place in used):
            return True
        if self._bitwise and step.is_cut and not self._findings.has(BATCH_NORM):
            fix = "Keep the micro-batch limits as they are, or give the plan a `norm_group`."
            self._findings.add(Finding(BATCH_NORM, f"{self._cause(used)} {fix}"))
        elif not self._bitwise:
            self._findings.note(Finding(BATCH_NORM))
        if self._stops and sum(report.calls for report in reports) > 1:
            raise raised_on_all_ranks(InputError(self._refusal(used)))
        return True

    @property
    def _stops(self) -> bool:
        is_allowed = self._bitwise or BATCH_NORM in self._findings.accept
        return self._job.step.is_cut and not is_allowed

    def _in_use(self) -> set[int]:
        return {place for place, layer in enumerate(self._layers) if uses_batch(layer)}

    def _spans_ranks(self, layer: Any) -> bool:
        if not (isinstance(layer, nn.SyncBatchNorm) and layer.training):
            return False
        return layer.process_group is None or layer.process_group.size() == self._processes

    def _cause(self, used: set[int]) -> str:
        name = name_of(self._layers[min(used)], self._modules)
        return (
            f"the BatchNorm layer `{name}` ({len(used)} in all) takes its statistics from each, "
            "so the run depends on the layout."
        )

    def _refusal(self, used: set[int]) -> str:
        step = self._job.step
        fix = (
            _line_to_add(step)
            if isinstance(step, PlannedStep)
            else "Train with a `Run` whose plan has a `norm_group`, or put the layer in eval mode."
        )
        return (
            f"{self._job.title} is cut into micro-batches, but {self._cause(used)} {fix} To put "
            f'up with it, pass `accept=["{BATCH_NORM}"]`. No weight was changed.'
        )


def _line_to_add(step: PlannedStep) -> str:
    feed, cut = step.feed, step.feed.step(step.number)
    sizes = [len(piece.positions) for share in cut.shares for piece in share]
    lengths, size = feed.plan.lengths, max(sizes)
    if lengths is not None:
        size = min(size, feed.layout.most_rows(int(lengths.max())))
    is_same = lengths is None and set(sizes[:-1]) <= {size} and sizes[-1] > min(1, size - 1)
    whole = feed.plan.batch_size
    if size == 1:
        return (
            "Add a `norm_group` to the plan (or to SameStepStrategy or SameStepTrainer), and let "
            "a micro-batch hold that many samples. `norm_group=1` gives these micro-batches' "
            "statistics, but only to layers that see several values of a channel in one sample."
        )
    return (
        f"Add `norm_group={size}` to the plan (or to SameStepStrategy or SameStepTrainer): it "
        f"{'gives' if is_same else 'comes closest to'} these micro-batches' statistics, on any "
        "layout."
    ) + (f" Those of a step that is not cut are `norm_group={whole}`." if whole else "")
