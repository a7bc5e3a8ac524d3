"""The draws of one micro-batch: the kernels ask it for their random numbers."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import FrameType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from samestep.arguments import Integers
from samestep.devices.accelerator import is_capturing
from samestep.errors import InputError
from samestep.noise import compat
from samestep.noise.counters import Draw, Grid
from samestep.noise.placement import Placement
from samestep.noise.report import UNLIKE_COMPILED, Report, Surprise
from samestep.noise.rules import Call, Rule, Rules, Shape, Site, Tie, host_site, kernel_site
from samestep.noise.splits import Split, Window
from samestep.noise.stack import Place, locate
from samestep.rng import seeds
from samestep.rng.generators import device_has_drawn, host_has_drawn, initial_seed, seed_host
from samestep.rng.keys import Keys, Purpose, key, keys


class Rows(NamedTuple):
    """What keys a micro-batch's noise."""

    seed: int
    purpose: int
    step: int
    update: int
    positions: Integers
    step_lengths: Integers | None


class Keyed(NamedTuple):
    """A call with its rule."""

    rule: Rule
    shape: Shape
    key: int
    row: int | None = None
    is_off: bool = False
    window: Window | None = None


class Draws:
    """Enter it, any number of times, after seeding the generators."""

    _current: ClassVar["Draws | None"] = None

    def __init__(self, rules: Rules, rows: Rows) -> None:
        self.rules = rules
        self.rows = rows
        self.modules: Mapping[int, int] = {}
        self.held: Keyed | None = None
        """Stands for the next draw, which an operator that has keyed it is about to make."""
        self.split: Split | None = None
        self.placement: Placement | None = None
        """Where `pack` has put the samples, if they share rows."""
        self._seed = torch.default_generator.initial_seed()
        self._state: _State | None = None
        if rules.by_site:
            self.seed_host()

    def seed_host(self) -> None:
        """Give `random` and NumPy the step's key, if what they draw holds for the whole step."""
        if (rule := self.rules.by_site.get(self.host)) and rule.tie is Tie.SHARED:
            seed_host(self.step_key)

    @property
    def has_drawn(self) -> bool:
        return self._state is not None

    @property
    def host(self) -> Site:
        return host_site(self.rows.purpose, self.rows.update)

    def __enter__(self) -> Self:
        self._outer, self._thread = Draws._current, threading.get_ident()
        self._root: FrameType | None = sys._getframe(1)
        Draws._current = self
        return self

    def __exit__(self, *_: object) -> None:
        Draws._current, self._root = self._outer, None

    @staticmethod
    def current() -> "Draws | None":
        draws = Draws._current
        if draws is None or draws._thread == threading.get_ident() or compat.is_in_backward():
            return draws
        return None

    @staticmethod
    @contextmanager
    def suspended() -> Iterator[None]:
        """For code whose draws are thrown away."""
        outer, Draws._current = Draws._current, None
        try:
            yield
        finally:
            Draws._current = outer

    def draw(self, shape: Shape, device: torch.device, kind: str) -> Draw | None:
        """None leaves the draw to torch."""
        keyed = self.keyed(shape, device, kind)
        return None if keyed is None else self._draw(keyed, shape, device, kind)

    def _draw(self, keyed: Keyed, shape: Shape, device: torch.device, kind: str) -> Draw:
        assert self._state is not None
        rule, grids = keyed.rule, self._state.grids
        form = rule[:3], rule.from_end, rule.row_axis
        name = form, keyed.shape, keyed.row, keyed.is_off, keyed.window, device
        if name not in grids:
            grids[name] = Grid(self._vectors(keyed, self._samples), self.step_key, device)
        return Draw(shape, grids[name], keyed.key, keyed.is_off)

    def _vectors(self, keyed: Keyed, samples: Keys) -> list[Keys]:
        vectors = keyed.rule.counters(keyed.shape, samples[keyed.row :], self.placed(keyed.rule))
        if keyed.window is not None:
            vectors = keyed.window.on(vectors, keyed.shape)
        return [np.zeros_like(vector) for vector in vectors] if keyed.is_off else vectors

    def keyed(self, shape: Shape, device: torch.device, kind: str) -> Keyed | None:
        if self.held is not None:
            held, self.held = self.held, None
            return held
        if self._is_reseeded(device):
            return None
        if device.type != "cpu" and is_capturing(device):
            raise InputError(
                "A CUDA graph would replay one step's noise for ever. Compile without "
                '`mode="reduce-overhead"`, or pass `noise="micro_batch"`.'
            )
        state = self._state = self._state or _State()
        # Activation checkpointing rewinds the generator, so a repeated draw gets the same ticket.
        ticket = state.ticket.random_(generator=torch.default_generator).item(), shape
        if ticket not in state.made:
            place = locate(self._root, self.modules, self.rows.purpose)
            whole, window = self.split.widened(shape) if self.split else (shape, None)
            call = self._call(place, whole, kind)
            keyed = call and self._apply(call, whole)
            state.made[ticket] = keyed._replace(window=window) if keyed and window else keyed
        return state.made[ticket]

    def sample_keys(self, keyed: Keyed) -> list[int]:
        return [key(sample, after=keyed.key) for sample in self._samples.tolist()]

    @cached_property
    def step_key(self) -> int:
        return seeds.noise(*self.rows[:4])

    def placed(self, rule: Rule) -> Placement | None:
        """Where the samples lie, for a rule that asks."""
        known = self.rows.step_lengths
        if rule.tie is Tie.PACKED and known is not None:
            return Placement.in_one_row(known[self.rows.positions] + rule.factor)
        return self.placement if rule.tie is Tie.PLACED else None

    def report(self, *, looks_at_generators: bool) -> Report | None:
        """None if nothing was drawn. Ask once, at the end."""
        if self.rules.by_site or looks_at_generators:
            self._note_unreplaced(looks_at_generators)
        if (state := self._state) is None:
            return None
        for entry, (made, line) in state.entries.items():
            if made != len(self.rules.compiled.get(entry) or range(made)):
                state.report.entries[entry] = self._surprise((), line)
        for call, rule, shape in state.counted.values():
            assert rule.calls is not None
            if call.nth + 1 != rule.calls * (self._size if rule.tie is Tie.LOOP else 1):
                state.report.surprises[call.site] = self._surprise(shape, call.line)
        return state.report

    def _note_unreplaced(self, looks: bool) -> None:
        host = self.host
        in_loss = self.rows.purpose == Purpose.MODEL
        for site in (host, kernel_site(self.rows.update)) if in_loss else (host,):
            if (rule := self.rules.by_site.get(site)) is not None:
                if rule.tie is Tie.NONE:
                    self._state = self._state or _State()
                    self._state.report.untied[rule.line] = rule
            elif looks and (host_has_drawn if site is host else device_has_drawn)(self._seed):
                self._state = self._state or _State()
                self._state.report.surprises[site] = self._surprise((), "")

    @cached_property
    def _samples(self) -> Keys:
        return keys(self.step_key, self.rows.positions)

    @property
    def _size(self) -> int:
        return len(self.rows.positions)

    def _is_reseeded(self, device: torch.device) -> bool:
        """Code that has chosen a seed wants that seed's numbers."""
        if self._seed != torch.default_generator.initial_seed():
            return True
        return device.type != "cpu" and self._seed != initial_seed(device)

    def _call(self, place: Place, shape: Shape, kind: str) -> Call | None:
        state = self._state
        assert state is not None
        if place.entry is None:
            return state.count(place, len(shape))
        entry = self._entry(place)
        nth, _ = state.entries.get(entry, (0, ""))
        state.entries[entry] = nth + 1, place.line
        if (expected := self.rules.compiled.get(entry, [])) is None:
            state.report.untied[place.line] = UNLIKE_COMPILED
        elif nth < len(expected) and expected[nth].site.ndim - len(shape) in (0, self._size == 1):
            return expected[nth]._replace(site=expected[nth].site._replace(ndim=len(shape)))
        else:
            state.report.entries[entry] = self._surprise((), place.line)
        return None

    def _entry(self, place: Place) -> int:
        return key(place.entry or 0, self.rows.update)

    def _apply(self, call: Call, shape: Shape) -> Keyed | None:
        assert self._state is not None
        site, rows, report = call.site, self._size, self._state.report
        rule = self.rules.by_site.get(site)
        if rule is None and rows == 1:
            # `squeeze()` has taken the sample axis.
            wider = self.rules.by_site.get(site._replace(ndim=site.ndim + 1))
            if wider is not None and len(wider.axes) == 1 and not wider.is_packed:
                rule, at = wider, len(shape) + 1 + wider.axes[0]
                shape = (*shape[:at], 1, *shape[at:])
        if rule is not None and (rule.tie is Tie.NONE or (rule.tie is Tie.ALONE and rows > 1)):
            report.untied[call.line] = rule
            return None
        if rule is None or not self._fits(rule, call, shape):
            report.surprises.setdefault(site, self._surprise(shape, call.line))
            return None
        if rule.calls is not None:
            self._state.counted[call.stack] = call, rule, shape
        return self._key(call, rule, shape)

    def _fits(self, rule: Rule, call: Call, shape: Shape) -> bool:
        rows = self._size
        if rule.tie is Tie.LOOP and call.nth >= rows * (rule.calls or 0):
            return False
        return rule.divides(shape, rows, self.placed(rule)) and (
            rule.tie is Tie.ALONE or rule.covers(shape, rows)
        )

    def _key(self, call: Call, rule: Rule, shape: Shape) -> Keyed:
        row, nth = divmod(call.nth, rule.calls or 1) if rule.tie is Tie.LOOP else (None, call.nth)
        own = key(call.site.module, call.site.ordinal, nth, after=self.step_key)
        return Keyed(rule, shape, own, row)

    def _surprise(self, shape: Shape, line: str) -> Surprise:
        return Surprise(shape, self.rows.positions.tolist(), line)


class _State:
    """Made at the first draw, so that a pass with none pays nothing."""

    def __init__(self) -> None:
        self.report = Report()
        self.ticket = torch.zeros((), dtype=torch.int64, device="cpu")
        self.made: dict[tuple[Any, Shape], Keyed | None] = {}
        self.grids: dict[Any, Grid] = {}
        self.entries: dict[int, tuple[int, str]] = {}
        self.counted: dict[int, tuple[Call, Rule, Shape]] = {}
        self._stacks: dict[int, dict[int, int]] = {}
        """For each module, how often each stack has drawn."""

    def count(self, place: Place, ndim: int) -> Call:
        stacks = self._stacks.setdefault(place.module, {})
        ordinal, _ = self.report.ordinals.setdefault(place.stack, (len(stacks), place.line))
        nth = stacks[place.stack] = stacks.get(place.stack, -1) + 1
        return Call(Site(place.module, ordinal, place.lines, ndim), place.stack, nth, place.line)
