"""A run's evaluations: when each happened and which samples it saw."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..events import Delivery, Exhausted, Inference, Sweep
from .timeline import RecordedRun

if TYPE_CHECKING:
    from .study import Study


@dataclass
class Evaluation:
    position: int
    where: str | None
    occurrence: int = 1
    sweeps: list[Sweep] = field(default_factory=list)
    contents: Counter[str] = field(default_factory=Counter)
    complete: bool = True
    noisy: bool = False
    batches: list[int] = field(default_factory=list)
    """The size of each of rank 0's batches."""
    guard: str | None = None
    loop: str | None = None


def find_evaluations(run: RecordedRun) -> list[Evaluation]:
    inferences: dict[int, list[Inference]] = defaultdict(list)
    for inference in run.events(Inference):
        inferences[run.position[inference]].append(inference)
    found = _from_loaders(run, inferences)
    positions = {evaluation.position for evaluation in found}
    # A frozen teacher also runs with no gradient, but on the training rows, or at every step.
    trained: dict[int, set[str]] = defaultdict(set)
    for batch in run.micro_batches:
        trained[batch.step - 1].update(batch.event.rows)
    always = all(position in inferences for position in range(len(run.steps)))
    for position, every in inferences.items():
        passes = [inference for inference in every if inference.trained or not always]
        rows = {row for inference in passes for row in inference.rows}
        if position not in positions and not trained[position].issuperset(rows):
            for line in dict.fromkeys(inference.where for inference in passes):
                found.append(
                    _from_passes(position, [each for each in passes if each.where == line])
                )
    if run.recording.ending in ("failed", "hung") or run.recording.crashed_in_loop:
        # Some rank may never have got there.
        found = [evaluation for evaluation in found if evaluation.position < len(run.steps)]
    return sorted(found, key=lambda evaluation: evaluation.position)


def _from_passes(position: int, passes: list[Inference]) -> Evaluation:
    return Evaluation(
        position,
        passes[0].where,
        contents=Counter(row for inference in passes for row in inference.rows),
        noisy=any(inference.noisy for inference in passes),
        batches=[len(inference.rows) for inference in passes if inference.rank == 0],
        guard=passes[0].guard,
        loop=passes[0].loop,
    )


def _from_loaders(run: RecordedRun, inferences: dict[int, list[Inference]]) -> list[Evaluation]:
    batches: dict[Sweep, list[Delivery]] = defaultdict(list)
    for delivery in run.events(Delivery):
        batches[run.sweep_of(delivery)].append(delivery)
    exhausted = {(event.rank, event.stream, event.sweep) for event in run.events(Exhausted)}
    found: dict[tuple[int, str | None, int], Evaluation] = {}
    occurrences: Counter[tuple[int, int, str | None]] = Counter()
    for sweep, deliveries in batches.items():
        position = run.position[deliveries[0]]
        passes = inferences.get(position, [])
        within_step = run.position[deliveries[-1]] == position
        if not passes or not within_step or run.trained.intersection(deliveries):
            continue
        ran_out = (sweep.rank, sweep.stream, sweep.number) in exhausted
        if not ran_out:  # A loop that breaks has often fetched one more batch than it used.
            deliveries = deliveries[: sum(each.rank == sweep.rank for each in passes) or None]
        occurrences[sweep.rank, position, sweep.where] += 1
        key = (position, sweep.where, occurrences[sweep.rank, position, sweep.where])
        evaluation = found.setdefault(key, Evaluation(*key))
        evaluation.sweeps.append(sweep)
        evaluation.guard, evaluation.loop = passes[0].guard, sweep.where
        evaluation.batches += [len(d.contents) for d in deliveries if d.rank == 0]
        evaluation.contents.update(c for delivery in deliveries for c in delivery.contents)
        evaluation.noisy |= any(inference.noisy for inference in passes)
        evaluation.complete &= ran_out or len(deliveries) == sweep.batches
    return list(found.values())


def same_evaluation(study: "Study", position: int) -> bool | None:
    """Whether both layouts evaluated the same samples there; None if neither evaluated."""
    ours, theirs = (
        [e for e in s.evaluations if e.position == position]
        for s in (study, study.against or study)
    )
    if not ours and not theirs:
        return None
    seen = [{key for e in side for key in e.contents} for side in (ours, theirs)]
    return seen[0] == seen[1] and not any(e.noisy for e in (*ours, *theirs))
