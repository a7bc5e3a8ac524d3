"""A run's epochs, and which of its steps are short tails."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..events import Delivery, Sweep
from .timeline import MicroBatch, RecordedRun, RecordedStep


@dataclass
class Epoch:
    number: int
    micro_batches: list[MicroBatch] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)
    order: dict[int, list[object]] = field(default_factory=dict)
    """Per rank, the samples that went into an update, as the script itself chose them."""
    dropped: list[MicroBatch] = field(default_factory=list)
    """Micro-batches at its end that were run, but reached no update."""
    unused: bool = False
    """Whether a loader had batches left over, or any were dropped."""
    complete: bool = False

    @property
    def counts(self) -> Counter[object]:
        return Counter(sample for samples in self.order.values() for sample in samples)

    @property
    def last_step(self) -> int:
        return max((m.step for m in self.micro_batches if m not in self.dropped), default=0)


def find_epochs(runs: list[RecordedRun]) -> dict[RecordedRun, list[Epoch]]:
    """The first of `runs` is the reference. Also marks short steps and sets dropped tails aside."""
    by_index = runs[0].by_loader and _indices_identify(runs)
    repeats = not runs[0].by_loader and _number_by_repeats(runs[0], verify=True)
    found = {}
    for run in runs:
        if run.by_loader:
            _number_by_sweeps(run)
        elif repeats:
            _number_by_repeats(run, verify=False)
        else:
            for batch in run.micro_batches:
                batch.epoch = 1
        found[run] = _gather(run, by_index)
        _mark_short(run, found[run])
    return found


def _family(run: RecordedRun, delivery: Delivery) -> tuple[str | None, int | None]:
    """The same for loaders that a script builds anew each epoch."""
    sweep = run.sweep_of(delivery)
    return sweep.where, sweep.size


def _main_deliveries(run: RecordedRun) -> dict[MicroBatch, list[Delivery]]:
    """Each micro-batch's share of the first loader that its rank trained on."""
    first: dict[int, Delivery] = {}
    found = {}
    for batch in run.micro_batches:
        for delivery in batch.deliveries:
            first.setdefault(batch.rank, delivery)
        head = first.get(batch.rank)
        same = [d for d in batch.deliveries if head and d.stream == head.stream]
        found[batch] = same or [
            d for d in batch.deliveries if head and _family(run, d) == _family(run, head)
        ]
    return found


def _indices_identify(runs: list[RecordedRun]) -> bool:
    """False where ranks hold datasets of their own, in which one index means different samples."""
    sizes = set()
    for run in runs:
        contents: dict[int, tuple[int, str]] = {}
        agree = differ = 0
        for delivery in (d for own in _main_deliveries(run).values() for d in own):
            if delivery.indices is None or len(delivery.indices) != len(delivery.contents):
                return False
            sizes.add(run.sweep_of(delivery).size)
            for index, content in zip(delivery.indices, delivery.contents, strict=True):
                rank, other = contents.setdefault(index, (delivery.rank, content))
                if rank != delivery.rank and not delivery.draws:
                    agree, differ = agree + (other == content), differ + (other != content)
        if differ > agree:
            return False
    return len(sizes) == 1 and None not in sizes


def _number_by_sweeps(run: RecordedRun) -> None:
    numbers: dict[int, dict[object, int]] = defaultdict(dict)
    for batch, deliveries in _main_deliveries(run).items():
        seen = numbers[batch.rank]
        if deliveries:
            key = (deliveries[0].stream, deliveries[0].sweep, batch.lap)
            batch.epoch = seen.setdefault(key, len(seen) + 1)
        else:
            batch.epoch = max(len(seen), 1)


def _number_by_repeats(run: RecordedRun, verify: bool) -> bool:
    """With no loader, an epoch ends where the rows begin to repeat."""
    rounds: dict[tuple[int, int], list[MicroBatch]] = defaultdict(list)
    for batch in run.micro_batches:
        if run.primary in batch.event.gradients:
            rounds[batch.step, batch.index].append(batch)
    epochs: list[list[str]] = [[]]
    seen: set[str] = set()
    for _, batches in sorted(rounds.items()):
        rows = [row for batch in batches for row in batch.event.rows]
        if 2 * sum(row in seen for row in rows) > len(rows):
            epochs.append([])
            seen = set()
        seen.update(rows)
        epochs[-1] += rows
        for batch in batches:
            batch.epoch = len(epochs)
    if not verify or len(epochs) < 2:
        return len(epochs) > 1
    # Drawing with replacement also repeats rows, but not a whole set at a time.
    first = set(epochs[0])
    distinct = all(len(set(rows)) >= 0.95 * len(rows) for rows in epochs)
    equal = len({len(rows) for rows in epochs[:-1]}) == 1
    return distinct and equal and sum(row in first for row in epochs[1]) >= 0.85 * len(epochs[1])


def _gather(run: RecordedRun, by_index: bool) -> list[Epoch]:
    dropped = _set_aside_tails(run)
    main = _main_deliveries(run) if run.by_loader else {}
    passed = {d: step for step in run.steps for d in step.passed}
    epochs: dict[int, Epoch] = {}
    for batch in run.micro_batches:
        if run.primary in batch.event.gradients and batch.epoch:
            epochs.setdefault(batch.epoch, Epoch(batch.epoch)).micro_batches.append(batch)
    members = {member for step in run.steps for member in step.members}
    for epoch in epochs.values():
        epoch.dropped = [batch for batch in epoch.micro_batches if batch in dropped]
        used = [batch for batch in epoch.micro_batches if batch in members]
        deliveries = list(dict.fromkeys(d for batch in used for d in main.get(batch, [])))
        epoch.sweeps = list(dict.fromkeys(map(run.sweep_of, deliveries)))
        deliveries += [d for d in passed if run.sweep_of(d) in epoch.sweeps]
        for delivery in sorted(deliveries, key=lambda d: d.number):
            samples = (delivery.indices or []) if by_index else delivery.contents
            epoch.order.setdefault(delivery.rank, []).extend(samples)
        for batch in [] if run.by_loader else used:
            epoch.order.setdefault(batch.rank, []).extend(batch.event.rows)
        left = sum(sweep.batches or 0 for sweep in epoch.sweeps) - len(deliveries)
        epoch.unused = bool(epoch.dropped) or left > 0
        # A script that ends by step count may end anywhere in its last epoch.
        ran_out = run.finished and left - len(epoch.dropped) < run.layout.pieces
        known = not run.by_loader or all(sweep.batches for sweep in epoch.sweeps)
        epoch.complete = epoch.number + 1 in epochs or (ran_out and (known or len(epochs) == 1))
    return [epochs[number] for number in sorted(epochs)]


def _set_aside_tails(run: RecordedRun) -> set[MicroBatch]:
    dropped = set()
    for step in run.all_steps:
        epoch = max((member.epoch for member in step.members if member.applied), default=0)
        tail = [m for m in step.members if not m.applied and m.epoch < epoch]
        step.members = [member for member in step.members if member not in tail]
        dropped.update(tail)
    if run.finished:
        dropped.update(m for m in run.micro_batches if not m.applied and m.step > len(run.steps))
    return dropped


def spans_epochs(step: RecordedStep) -> bool:
    return len({member.epoch for member in step.members if member.epoch}) > 1


def _mark_short(run: RecordedRun, epochs: list[Epoch]) -> None:
    sizes = Counter(run.size(step) for step in run.steps)
    usual = max(sizes, key=lambda size: (sizes[size], size), default=0)
    ends = {epoch.last_step for epoch in epochs if epoch.complete}
    if run.finished:
        ends.add(len(run.steps))
    if len(epochs) == 1 and not run.by_loader and sizes[usual] > 0.6 * len(run.steps):
        ends.update(range(2, len(run.steps) + 1))  # Epochs may be there, hidden by augmentation.
    for step in run.all_steps:
        twin = run.step(run.primary, step.number) or step
        step.short = step.number in ends and run.size(twin) < usual
