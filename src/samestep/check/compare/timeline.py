"""One run's events, put together across its ranks as steps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..events import (
    Backward,
    Cleared,
    Clip,
    Delivery,
    Event,
    Fact,
    Saved,
    Sketch,
    Sweep,
    Update,
)
from ..recording import Recording

E = TypeVar("E", bound=Event)


@dataclass(eq=False)
class MicroBatch:
    event: Backward
    deliveries: list[Delivery]
    lap: int
    """How often the script has gone back to batches that it kept, as `itertools.cycle` does."""
    step: int
    index: int
    """Its place in its rank's part of the step, from 1."""
    epoch: int = 0
    applied: bool = False

    @property
    def rank(self) -> int:
        return self.event.rank

    def gradient(self, optimizer: str) -> Sketch:
        return self.event.gradients[optimizer] / self.event.scale


@dataclass(eq=False)
class RecordedStep:
    """One update of one optimizer, or one that a GradScaler skipped."""

    optimizer: str
    number: int
    updates: list[Update] = field(default_factory=list)
    members: list[MicroBatch] = field(default_factory=list)
    """The micro-batches that were meant for it, whether they arrived or not."""
    stale: list[MicroBatch] = field(default_factory=list)
    passed: list[Delivery] = field(default_factory=list)
    """Batches that the script loaded for it and chose not to train on."""
    early_clips: list[tuple[Clip, int]] = field(default_factory=list)
    """Clips that more micro-batches followed, with the number that came before."""
    clips: list[Clip] = field(default_factory=list)
    cleared: str | None = None
    short: bool = False

    @property
    def first(self) -> Update:
        return self.updates[0]

    @property
    def lost(self) -> list[MicroBatch]:
        return [m for m in self.members if not m.applied and m.gradient(self.optimizer).any()]

    @property
    def deliveries(self) -> list[Delivery]:
        ordered = sorted(self.members, key=lambda m: (m.index, m.rank))
        return list(dict.fromkeys([*(d for m in ordered for d in m.deliveries), *self.passed]))

    def name(self, member: MicroBatch) -> str:
        rank = f" of rank {member.rank}" if len(self.updates) > 1 else ""
        return f"micro-batch {member.index}{rank}"


class RecordedRun:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.layout = recording.layout
        self.by_loader = True
        """Whether samples are known by what loaders delivered, or by what entered the model."""
        self.micro_batches: list[MicroBatch] = []
        self.position: dict[Event, int] = {}
        """How many steps the event's rank had finished."""
        updates = self.events(Update)
        self.primary = updates[0].optimizer if updates else ""
        self._steps: dict[tuple[str, int], RecordedStep] = {}
        for events in recording.ranks:
            self._read_rank(events)
        whole = [s for s in self._steps.values() if len(s.updates) == len(recording.ranks)]
        self.all_steps = sorted(whole, key=lambda step: step.number)
        if recording.ending in ("failed", "hung"):
            self._keep_while_in_step()
        self.steps = [step for step in self.all_steps if step.optimizer == self.primary]
        for step in self.all_steps:
            _drop_repeats(step)

    def _keep_while_in_step(self) -> None:
        """Once ranks pair the wrong micro-batches, all that follows is a consequence."""
        end = len(self.all_steps) + 1
        for step in reversed(self.all_steps):
            shares = [
                [[d.sweep for d in m.deliveries] for m in step.members if m.rank == update.rank]
                for update in step.updates
            ]
            if any(share != shares[0] for share in shares):
                end = step.number
        self.all_steps = [step for step in self.all_steps if step.number < end]
        self._steps = {(step.optimizer, step.number): step for step in self.all_steps}
        last = max((step.number for step in self.all_steps), default=0)
        self.micro_batches = [batch for batch in self.micro_batches if batch.step <= last]

    def events(self, kind: type[E], rank: int | None = None) -> list[E]:
        ranks = self.recording.ranks if rank is None else self.recording.ranks[rank : rank + 1]
        return [event for events in ranks for event in events if isinstance(event, kind)]

    def facts(self, name: str) -> list[Fact]:
        return [fact for fact in self._facts if fact.name == name]

    @cached_property
    def _facts(self) -> list[Fact]:
        return self.events(Fact)

    def step(self, optimizer: str, number: int) -> RecordedStep | None:
        step = self._steps.get((optimizer, number))
        return step if step and len(step.updates) == len(self.recording.ranks) else None

    def sweep_of(self, delivery: Delivery) -> Sweep:
        return self._sweeps[delivery.rank, delivery.stream, delivery.sweep]

    @cached_property
    def _sweeps(self) -> dict[tuple[int, str, int], Sweep]:
        return {(s.rank, s.stream, s.number): s for s in self.events(Sweep)}

    @cached_property
    def trained(self) -> set[Delivery]:
        return {delivery for batch in self.micro_batches for delivery in batch.deliveries}

    def samples(self, step: RecordedStep) -> Counter[str]:
        if self.by_loader:
            return Counter(key for delivery in step.deliveries for key in delivery.fed)
        return Counter(row for member in step.members for row in member.event.rows)

    def size(self, step: RecordedStep) -> int:
        return self.samples(step).total()

    @property
    def finished(self) -> bool:
        return self.recording.ending == "finished"

    @property
    def split(self) -> bool:
        return any(len(step.members) > 1 for step in self.steps) and self.layout.pieces > 1

    def _read_rank(self, events: list[Event]) -> None:
        batches = {batch.event.serial: batch for batch in self._micro_batches(events)}
        self.micro_batches += batches.values()
        for update in (event for event in events if isinstance(event, Update)):
            for serial in update.held:
                batches[serial].applied = True
        used = {delivery for batch in batches.values() for delivery in batch.deliveries}
        furthest = {(d.stream, d.sweep): d.number for d in sorted(used, key=lambda d: d.number)}
        windows: dict[str, list[Event]] = defaultdict(list)
        for event in events:
            if isinstance(event, Backward):
                for optimizer in event.gradients:
                    windows[optimizer].append(event)
            elif isinstance(event, Clip | Cleared):
                windows[event.optimizer].append(event)
            elif isinstance(event, Delivery) and event not in used:
                if event.number < furthest.get((event.stream, event.sweep), 0):
                    windows[self.primary].append(event)
            elif isinstance(event, Update):
                self._close(event, windows.pop(event.optimizer, []), batches)

    def _micro_batches(self, events: list[Event]) -> Iterator[MicroBatch]:
        deliveries = {e.serial: e for e in events if isinstance(e, Delivery)}
        by_rows: dict[tuple[str, ...], list[Delivery]] = {}
        previous: list[Delivery] = []
        position = index = lap = 0
        after_updates = [0]
        for event in events:
            self.position[event] = position
            if isinstance(event, Update):
                position, index = position + (event.optimizer == self.primary), 0
                after_updates.append(position)
            elif isinstance(event, Saved) and event.after_updates is not None:
                self.position[event] = after_updates[: event.after_updates + 1][-1]
            elif isinstance(event, Backward):
                own = [deliveries[serial] for serial in event.deliveries]
                if own and event.rows:
                    by_rows[tuple(event.rows)] = own
                elif not own:
                    own = by_rows.get(tuple(event.rows), previous)
                    lap += bool(own and own != previous and own[0].number == 1)
                previous, index = own, index + 1
                yield MicroBatch(event, own, lap, position + 1, index)

    def _close(self, update: Update, window: list[Event], batches: dict[int, MicroBatch]) -> None:
        key = (update.optimizer, update.number)
        step = self._steps.setdefault(key, RecordedStep(*key))
        step.updates.append(update)
        serials = [event.serial for event in window if isinstance(event, Backward)]
        # What reached another optimizer was cleared from this one on purpose, as in a GAN.
        own = [s for s in serials if s in update.held or not batches[s].applied]
        step.members += [batches[serial] for serial in own]
        step.stale += [batches[serial] for serial in update.held if serial not in serials]
        seen = 0
        for event in window:
            if isinstance(event, Backward):
                seen += event.serial in own
            elif isinstance(event, Delivery):
                step.passed.append(event)
            elif isinstance(event, Cleared) and seen:
                step.cleared = step.cleared or event.where
            elif isinstance(event, Clip) and seen >= len(own):
                step.clips.append(event)
            elif isinstance(event, Clip) and seen:
                step.early_clips.append((event, seen))


def _drop_repeats(step: RecordedStep) -> None:
    """A micro-batch that was thrown away and then run again, after an overflow say, is not lost."""
    kept = {row for member in step.members if member.applied for row in member.event.rows}
    step.members = [
        member
        for member in step.members
        if member.applied or not member.event.rows or not kept.issuperset(member.event.rows)
    ]


def choose_identity(runs: list[RecordedRun]) -> None:
    """Trust the loaders only if, on every layout, each rank trains on just what it was handed."""

    def share(run: RecordedRun) -> float:
        step = run.steps[0]
        loaded = sum(len(delivery.fed) for delivery in step.deliveries)
        loaded -= sum(len(delivery.fed) for delivery in step.passed)
        return sum(len(member.event.rows) for member in step.members) / max(loaded, 1)

    runs_with_steps = [run for run in runs if run.steps]
    delivered = all(
        member.deliveries for run in runs_with_steps for member in run.steps[0].members
    ) and all(run.steps[0].members for run in runs_with_steps)
    shares = [share(run) for run in runs_with_steps]
    sliced = any(
        run.layout.processes > 1 and np.isclose(value * run.layout.processes, 1) and 1 in shares
        for run, value in zip(runs_with_steps, shares, strict=True)
    )
    for run in runs:
        run.by_loader = delivered and not sliced
