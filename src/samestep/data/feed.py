"""Supplies one rank with its micro-batches of a plan's steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from samestep.arguments import Integers
from samestep.data.batches import to_device
from samestep.data.cut import Piece, cut
from samestep.data.groups import group_sizes
from samestep.data.history import History
from samestep.data.layout import Layout
from samestep.data.plan import PlanSpec, StepSamples
from samestep.data.prefetch import Prefetcher, Workers
from samestep.data.source import Collated, Request, Source
from samestep.data.step_input import MicroBatch
from samestep.data.watch import Watch
from samestep.devices.accelerator import has_streams, in_use
from samestep.errors import InputError, SamestepError, raised_on_all_ranks, warn
from samestep.noise.draws import Rows
from samestep.noise.placement import Placement
from samestep.noise.report import Report
from samestep.noise.rules import Rules
from samestep.rng import seeds
from samestep.rng.keys import Keys, Purpose

T = TypeVar("T")

_ROWS_CUT_AHEAD = 1024
# Each tensor from a worker holds a file descriptor until it is copied, as pinning also does.
_SHARED_BATCHES = 8
_RESTARTS_BEFORE_WARNING = 10


def calls_of(shares: list[list[Piece]], rank: int, in_lockstep: bool) -> list[MicroBatch]:
    """A rank's calls; in lockstep, filled up to the busiest rank's number."""
    calls = [MicroBatch(*piece) for piece in shares[rank]]
    if in_lockstep:
        # A real micro-batch, since made-up or empty ones give NaN in many losses.
        filler = MicroBatch(*(shares[rank] or shares[0])[-1], is_filler=True)
        calls += [filler] * (max(map(len, shares)) - len(calls))
    return calls[:-1] + [last._replace(is_last=True) for last in calls[-1:]]


class CutStep:
    """A step with its cut."""

    def __init__(self, samples: StepSamples, layout: Layout, rank: int, in_lockstep: bool) -> None:
        self.samples = samples
        self.shares = cut(len(samples.indices), samples.lengths, layout)
        self.calls = calls_of(self.shares, rank, in_lockstep)
        # Packing can go wrong in the same ways, even with one micro-batch.
        self.is_packed = layout.packing is not None and len(samples.indices) > 1
        self.is_cut = self.is_packed or sum(map(len, self.shares)) > 1

    @cached_property
    def _sample_keys(self) -> Keys:
        return self.samples.sample_keys()

    def request(self, positions: Integers, seed: int, *, trains: bool = False) -> Request:
        """The request for some of this step's samples; the first of them names the piece."""
        number = self.samples.number
        return Request(
            self.samples.indices[positions],
            lambda: self._sample_keys[positions],
            seeds.collate(seed, number, int(positions[0])),
            step=number if trains else None,
            positions=positions,
        )


class Tuning(Protocol):
    """Watches the first steps, and may change the layout between them."""

    @property
    def is_searching(self) -> bool: ...

    def resume(self) -> None: ...

    def timed(self, micro_batches: Iterator[T]) -> Iterator[T]: ...

    def end_step(self, number: int) -> None: ...


class Feed:
    """Cuts steps and loads them, ahead of their use and across steps and epochs.

    Workers hold copies of the source, so they are replaced when the loop has changed it.
    """

    def __init__(
        self,
        plan: PlanSpec,
        source: Source,
        layout: Layout,
        rank: int,
        device: torch.device,
        in_lockstep: bool,
        workers: Workers,
        history: History,
    ) -> None:
        self.plan = plan
        self.source = source
        self.layout = layout
        self.rank = rank
        self.device = device
        self.workers = workers
        self.history = history
        self.keys_by_sample = history.noise == "sample"
        """Whether noise is keyed by sample, and not by micro-batch."""
        self.tuner: Tuning | None = None
        self.has_shrunk = False
        source.packing = layout.packing
        self._size = len(source.dataset)
        self._known = plan.steps
        """The last step whose samples are."""
        self._in_lockstep = in_lockstep
        self._cuts: dict[int, CutStep] = {}
        self._batches: dict[tuple[int, int], Any] = {}
        self._reports: dict[tuple[int, int], Report] = {}
        self._placements: dict[tuple[int, int], Placement] = {}
        self._prefetcher: Prefetcher | None = None
        self._next = (0, 0)
        # The default `collate` makes new tensors, which nothing else holds.
        is_on_cpu = device.type == "cpu" and not in_use()
        self._gives_away = source.collate is None and not workers and is_on_cpu
        self._watch: Watch | None = None
        self._watched: StepSamples | None = None
        self._restarts_in_a_row = 0

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, to which `history.dump` was added."""
        self.history.load(saved)
        self.keys_by_sample = self.history.noise == "sample"
        self._start_over()  # `collate` may have drawn the other kind of noise.
        if self.tuner:
            self.tuner.resume()

    def position(self, number: int) -> dict[str, Any]:
        """What a checkpoint needs, beside the step's number, to go on after it."""
        return {}

    def begin_step(self, number: int) -> None:
        """Every rank must call, before it asks for the step."""

    def step(self, number: int) -> CutStep:
        if number not in self._cuts:
            # Several small steps in a row cost far less each than one between two updates does.
            rows, ahead = 0, number
            while rows < _ROWS_CUT_AHEAD and ahead <= self._known and ahead not in self._cuts:
                samples = StepSamples(self.plan, ahead)
                self._cuts[ahead] = CutStep(samples, self.layout, self.rank, self._in_lockstep)
                rows, ahead = rows + max(len(samples.indices), _ROWS_CUT_AHEAD // 16), ahead + 1
        return self._cuts[number]

    def end_step(self, number: int) -> None:
        """Every rank must call."""
        if self.tuner:
            self.tuner.end_step(number)
        self.release(number)

    def release(self, number: int) -> None:
        """Forget this step and those before it."""
        self._cuts = {n: step for n, step in self._cuts.items() if n > number}
        self._batches = {tag: batch for tag, batch in self._batches.items() if tag[0] > number}
        if self._reports:
            self._reports = {tag: each for tag, each in self._reports.items() if tag[0] > number}
        if self._placements:
            self._placements = {t: each for t, each in self._placements.items() if t[0] > number}

    def placement(self, number: int, ordinal: int) -> Placement | None:
        """That of a micro-batch that is loaded, if `pack` has shared its rows."""
        return self._placements.get((number, ordinal))

    def collate_reports(self, number: int) -> list[Report]:
        """What `collate` drew for the batches of this step that are loaded."""
        return [report for tag, report in self._reports.items() if tag[0] == number]

    def take_rules(self, rules: Rules) -> bool:
        """Returns whether they outdate the batches that were loaded."""
        is_stale = bool(self._reports) or rules.of_collate() != self.source.rules.of_collate()
        self.source.rules = rules
        if is_stale:
            self._start_over()
        return is_stale

    def request(self, number: int, positions: Integers) -> Request:
        step = self.step(number)
        request = step.request(positions, self.plan.seed, trains=True)
        if not self.keys_by_sample or self.source.collate is None:
            return request
        rows = Rows(self.plan.seed, Purpose.COLLATE, number, 0, positions, step.samples.lengths)
        return request._replace(rows=rows)

    def on_device(self, number: int, index: int) -> Any:
        """A call's batch, which the loss may change: asking again gives it as it was."""
        if self._gives_away and (number, index) <= self._next:
            self._gives_away = False  # This run needs batches twice, and copying beats loading.
        batch = self.batch(number, index)
        if not self._gives_away:
            return to_device(batch, self.device)
        return self._batches.pop((number, index))

    def batch(self, number: int, index: int) -> Any:
        """The batch of a step's call, on the host. It is kept until the step is released."""
        wanted = (number, index)
        if index == 0:
            self._require_same_size(number)
        if wanted not in self._batches and (wanted <= self._next or self._is_stale(number)):
            self.close()
        while wanted not in self._batches:
            if self._prefetcher is None:
                pin = has_streams(self.device)
                self._prefetcher = Prefetcher(
                    self.source, self._requests(number), self.workers, pin
                )
                if self.workers:
                    self._watch = Watch(*self._loading_code())
                    self._watched = self.step(number).samples
            try:
                self._next, batch = next(self._prefetcher)
            except StopIteration:
                has_given = self._next != (0, 0)
                self.close()
                if has_given and self.plan.is_streamed:
                    continue  # The workers had caught up with the reading.
                raise
            except BaseException:
                self.close()  # The stream has moved past the request that failed.
                raise
            if self._next[0] == number:
                if type(batch) is Collated:
                    batch = self._unwrapped(batch, *self._next)
                if self.workers and self._next[1] >= _SHARED_BATCHES and self.device.type == "cpu":
                    batch = to_device(batch, self.device)
                self._batches[self._next] = batch
        return self._batches[wanted]

    def _loading_code(self) -> tuple[Any, ...]:
        return self.source.dataset, self.source.collate

    def _unwrapped(self, collated: Collated, number: int, index: int) -> Any:
        if collated.report:
            self._reports[number, index] = collated.report
        if collated.placement:
            self._placements[number, self.step(number).calls[index].ordinal] = collated.placement
        return collated.batch

    def _require_same_size(self, number: int) -> None:
        if (size := len(self.source.dataset)) != self._size:
            raise InputError(
                f"Step {number}: the dataset has {size:,} samples, but it had {self._size:,} when "
                "the plan was made, so samples would be left out or missing. Keep its length, or "
                "give each stage of training a plan of its own."
            )

    def _is_stale(self, number: int) -> bool:
        """Whether the workers' copies are out of date. It looks once a step."""
        if self._watch is None or self._watched is None or self._watched.number == number:
            return False
        epoch, self._watched = self._watched.epoch, self.step(number).samples
        if self._watched.epoch != epoch:
            # Batches that were read ahead would miss a file that the loop has rewritten.
            reads_files = self._prefetcher is not None and self._prefetcher.reads_files
            return reads_files or self._watch.settings_changed() or self._watch.data_changed()
        is_stale = self._watch.settings_changed()
        self._restarts_in_a_row = self._restarts_in_a_row + 1 if is_stale else 0
        if self._restarts_in_a_row == _RESTARTS_BEFORE_WARNING and self.rank == 0:
            warn(
                "Something that the dataset or `collate` reads changes in every step, so every "
                "step waits for new workers. Change it less often, or use no workers."
            )
        return is_stale

    def _requests(self, first: int) -> Iterator[tuple[tuple[int, int], Request]]:
        for number in range(first, self.plan.steps + 1):
            step = self.step(number)
            if not step.calls and number > first:
                del self._cuts[number]  # A rank that is never needed would hold every cut.
            for index, call in enumerate(step.calls):
                assert call.positions is not None
                request = self.request(number, call.positions)
                yield (number, index), portable(request) if self.workers else request

    def shrink(self, number: int, ordinal: int) -> None:
        """Halve the limits from this step on. Every rank calls it with the same arguments."""
        step = self.step(number)
        [positions] = (p.positions for share in step.shares for p in share if p.ordinal == ordinal)
        rows, lengths = len(positions), step.samples.lengths
        own = None if lengths is None else lengths[positions].tolist()
        name, limit = self.layout.halved(rows, own)
        setting = f"`{name}={limit}`"
        problem = f"Step {number}: a micro-batch of {rows} sample(s) ran out of memory."
        if (group := self.layout.norm_group) and len(group_sizes(rows, group)) == 1:
            fix = (
                f"It is one group of `norm_group={group}`, which is never split. Use a machine "
                "with more memory, or start a run with a smaller `norm_group`."
            )
            raise raised_on_all_ranks(SamestepError(f"{problem} {fix}"))
        if rows <= self.layout.least_rows and not group:
            samples = step.samples.indices[positions].tolist()
            fix = f"It cannot be cut smaller; shorten samples {samples}, or use a smaller model."
            raise raised_on_all_ranks(SamestepError(f"{problem} {fix}"))
        if self.layout.bitwise:
            fix = f"A smaller cut would change the bits, so set it yourself: {setting} or less."
            raise raised_on_all_ranks(SamestepError(f"{problem} {fix}"))
        is_expected = self.tuner is not None and self.tuner.is_searching
        if self.rank == 0 and not (self.has_shrunk or is_expected):
            warn(f"{problem} The step is redone, and the run goes on, with {setting} or less.")
        self.has_shrunk = True
        self.take_layout(self.layout.limited(name, limit))

    def keep_groups_apart(self) -> None:
        """Give each of BatchNorm's groups a micro-batch, from now on. Every rank must call."""
        self.take_layout(replace(self.layout, groups_apart=True))

    def take_layout(self, layout: Layout) -> None:
        self.layout, self.source.packing = layout, layout.packing
        self._start_over()

    def _start_over(self) -> None:
        """Drop all that was cut or loaded ahead."""
        self.close()
        self.release(self.plan.steps)

    def end(self) -> None:
        """No step follows."""
        self.close()

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._prefetcher, self._watch, self._next = None, None, (0, 0)


def portable(request: Request) -> Request:
    """The request in a form that can be sent to a worker."""
    return request._replace(sample_keys=partial(np.asarray, request.sample_keys()))
