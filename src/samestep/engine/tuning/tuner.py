"""Changes a feed's layout between steps: an "auto" limit, and fixed shapes for compiled code."""

import math
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from samestep.data.cut import cut
from samestep.data.feed import Feed
from samestep.data.packing import Fixed
from samestep.data.plan import StepSamples
from samestep.devices.accelerator import module_of, properties
from samestep.distributed.communicator import Communicator
from samestep.engine.tuning.memory import Memory
from samestep.engine.tuning.search import Search
from samestep.errors import say
from samestep.noise.compat import compiled_frames

T = TypeVar("T")

_MOST_STEPS, _STEPS_TO_SEE_COMPILING = 20, 2


class Tuner:
    """Every rank has one, and they decide together. It leaves the feed when it is done."""

    def __init__(
        self, feed: Feed, comm: Communicator, auto: str | None, fixed: Fixed | None
    ) -> None:
        """`auto` names the limit to find. `fixed` is for a model that proves to be compiled."""
        self._feed = feed
        self._comm = comm.job
        self._auto = auto
        self._fixed = fixed
        self._search: Search | None = None
        self._memory: Memory | None = None
        self._steps = 0
        self._seconds: float | None = None
        self._compiles = False
        self._given = feed.layout
        self._step_size = feed.plan.ramp.at(1)
        """That of the latest search."""
        if auto:
            self._begin(1, 0)

    def resume(self) -> None:
        """Call once the feed's history is loaded."""
        found = self._feed.history.limit
        if self._auto and found and found["for"] == self._machine():
            self._step_size = found.get("step_size", self._step_size)
            self._settle(found["value"], "as this run chose before")

    def timed(self, micro_batches: Iterator[T]) -> Iterator[T]:
        """Loading is left out, since workers start anew at each change of the limit."""
        frames, device, seconds = compiled_frames(), self._feed.device, 0.0
        for each in micro_batches:
            began = time.perf_counter()
            yield each
            seconds += time.perf_counter() - began
        if self.is_searching and device.type != "cpu":
            began = time.perf_counter()
            getattr(module_of(device), "synchronize", bool)()
            seconds += time.perf_counter() - began
        self._seconds = (self._seconds or 0.0) + seconds
        self._compiles |= compiled_frames() != frames

    def end_step(self, number: int) -> None:
        if self._seconds is None:
            return  # The step made no update, on any rank.
        feed, ramp = self._feed, self._feed.plan.ramp
        if self._fixed or self._search:
            self._learn_from(number)
        elif self._auto and ramp.at(number) >= 2 * self._step_size and not feed.has_shrunk:
            # The peak of memory that is known may be that of the present limit.
            self._begin(number, getattr(feed.layout, self._auto))
        self._seconds, self._compiles = None, False
        if not (
            self._fixed or self._search or (self._auto and ramp.largest >= 2 * self._step_size)
        ):
            feed.tuner = None

    def _begin(self, number: int, least: int) -> None:
        """A search among the limits from `least` up that steps like this one have use for."""
        plan = self._feed.plan
        limits = [least] * bool(least) + [each for each in self._limits(number) if each > least]
        self._step_size, self._steps = plan.ramp.at(number), 0
        self._search = Search(limits, min(_MOST_STEPS, (plan.steps - number + 1) // 2))
        self._take(self._search.limit)

    def _learn_from(self, number: int) -> None:
        growth = self._memory.growth() if self._memory else math.inf
        own = self._seconds, growth, self._compiles, socket.gethostname()
        seconds, growths, compiles, hosts = zip(
            *self._comm.exchange(f"the layout after step {number}", own), strict=True
        )
        self._steps += 1
        if self._search is not None:
            # The first step warms up, and one that compiles is no guide either.
            is_warm = self._memory is not None and not (any(compiles) and self._may_wait)
            self._memory = self._memory or Memory(self._feed.device, hosts.count(own[3]))
            self._go_on(number, max(seconds) if is_warm else None, min(growths))
        if self._fixed and any(compiles):
            layout = self._feed.layout
            assert layout.packing is not None
            packing = replace(layout.packing, fixed=self._fixed)
            self._feed.take_layout(replace(layout, packing=packing))
        if any(compiles) or self._steps >= _STEPS_TO_SEE_COMPILING:
            self._fixed = None

    @property
    def _may_wait(self) -> bool:
        return self._steps < 2 * _MOST_STEPS

    @property
    def is_searching(self) -> bool:
        return self._search is not None

    def _go_on(self, number: int, seconds: float | None, growth: float) -> None:
        search, feed = self._search, self._feed
        assert search is not None
        assert self._auto is not None
        samples, step = feed.step(number).samples, feed.step(number)
        if feed.has_shrunk:
            pieces = [piece.positions for share in step.shares for piece in share]
            limit = getattr(feed.layout, self._auto)
            search.note_too_large(limit if limit < search.limit else max(map(len, pieces)))
        elif seconds is not None:
            work = len(samples.indices) if samples.lengths is None else samples.lengths.sum()
            search.note(seconds / float(work), growth)
        feed.has_shrunk = False
        if search.is_over:
            self._settle(search.limit, f"after {self._steps} step(s)")
        else:
            self._take(search.limit)

    def _settle(self, limit: int, reason: str) -> None:
        self._take(limit)
        self._feed.history.limit = {"value": limit, "for": self._machine()}
        if not self._feed.plan.ramp.is_constant:
            self._feed.history.limit["step_size"] = self._step_size
        if self._comm.rank == 0:
            say(f'{self._auto}="auto" is {limit}, {reason}')
        self._search = None

    def _take(self, limit: int) -> None:
        assert self._auto is not None
        if getattr(self._feed.layout, self._auto) != limit:
            self._feed.take_layout(self._feed.layout.limited(self._auto, limit))

    def _limits(self, number: int) -> list[int]:
        """From the least that makes sense, to one that the cut has no use for exceeding."""
        feed, layout = self._feed, self._given
        samples, group = StepSamples(feed.plan, number), layout.norm_group or 1
        if self._auto == "micro_batch":
            share = -(-len(samples.indices) // (group * layout.processes))
            halves = {-(-share >> n) * group for n in range(share.bit_length() + 1)}
            return sorted({max(each, 2) for each in halves})  # Some models fail on a single row.
        lengths: Any = samples.lengths
        fitting: Any = lengths if layout.packing else feed.plan.lengths
        pieces = [piece for share in cut(len(lengths), lengths, layout) for piece in share]
        most = max(layout.tokens(lengths[piece.positions].tolist()) for piece in pieces)
        limits = [int(fitting.max()) * max(group, layout.least_rows)]
        while limits[-1] < most:
            limits.append(2 * limits[-1])
        return limits

    def _machine(self) -> str:
        """A resume keeps the choice only where all of this is as it was."""
        feed, layout = self._feed, self._given
        device = getattr(properties(feed.device), "name", feed.device.type)
        other = layout.micro_batch or layout.micro_tokens
        packed = ", packed" * bool(layout.packing) + f", with a limit of {other}" * bool(other)
        return f"{self._auto} on {self._comm.size} x {device}{packed}"
