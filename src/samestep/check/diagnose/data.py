"""Causes in which samples go where: batch-size, data-coverage, stale-shuffle, a misplaced tail."""

import statistics
from collections import Counter
from itertools import pairwise

from ..compare.epochs import Epoch, spans_epochs
from ..compare.study import Study
from ..compare.timeline import RecordedRun, RecordedStep
from ..events import Shuffle
from .case import Case


def diagnose_data(case: Case) -> None:
    study, reference = case.study, case.study.against
    if not study.epochs or (reference is not None and not reference.epochs):
        return
    _stale_shuffle(case)
    if case.starved:
        return
    if reference is not None and same_updates(study):
        _epoch_length(case, reference)
        return
    if reference is not None:
        _batch_size(case, reference)
    _leak(case)
    _unsharded(case)
    if not case.has("data-coverage"):
        _coverage(case)


def same_updates(study: Study) -> bool:
    """Whether, left to itself, the layout put the reference's samples into every update."""
    if study.against is None:
        return True
    ours, theirs = study.own, study.against.own
    pairs = zip(ours.steps, theirs.steps, strict=False)
    ends_early = ours.finished and len(ours.steps) < len(theirs.steps)
    ends_late = theirs.finished and len(ours.steps) > len(theirs.steps)
    return not (ends_early or ends_late) and all(
        ours.samples(a) == theirs.samples(b) for a, b in pairs
    )


def _full_steps(study: Study) -> list[RecordedStep]:
    ends = {epoch.last_step for epoch in study.epochs if epoch.complete}
    steps = [step for step in study.own.steps if not step.short and not spans_epochs(step)]
    return [step for step in steps if step.number not in ends] or steps


def _batch_size(case: Case, reference: Study) -> None:
    study = case.study
    sizes = {step: study.own.size(step) for step in _full_steps(study)}
    expected = [reference.own.size(step) for step in _full_steps(reference)]
    if not any(sizes.values()) or not any(expected):
        return
    usual = statistics.mode(expected)
    if expected.count(usual) >= 0.75 * len(expected):
        odd = [step for step, size in sizes.items() if size != usual]
        # An epoch's short last batch may fall inside an update that is counted across epochs.
        odd = odd if 2 * len(odd) > len(sizes) else [step for step in odd if step.number == 1]
    else:  # Batches are made by a token budget, so only the average can be held to account.
        usual = round(statistics.mean(expected))
        odd = [] if 0.75 < statistics.mean(sizes.values()) / usual < 1.33 else list(sizes)
    if odd:
        step = odd[0]
        evidence = (
            f"Update {step.number} holds {sizes[step]} samples in {len(step.members)} "
            f"micro-batch(es), where {reference.layout} holds {usual}."
        )
        if study.layout.batch_size != reference.layout.batch_size:
            evidence += (
                f" The layouts themselves ask for different batches: {study.layout.batch_size} "
                f"and {reference.layout.batch_size}."
            )
        case.report("batch-size", step.number, step.first.where, evidence)


def _leak(case: Case) -> None:
    study, reference = case.study, case.study.against
    run = study.own
    step = next((step for step in run.steps if spans_epochs(step)), None)
    if step is None:
        return
    if reference is None:
        # Filling an update from the next epoch is a fair way to end one.
        if run.size(step) <= run.size(run.steps[0]):
            return
    elif any(map(spans_epochs, reference.own.steps)) or not (
        run.by_loader or any(other.short for other in reference.own.steps)
    ):
        return
    epoch = min(member.epoch for member in step.members)
    old = sum(member.epoch == epoch for member in step.members)
    evidence = (
        f"The last {old} micro-batch(es) of epoch {epoch} get no update of their own: they leak "
        f"into update {step.number}, which holds {run.size(step)} samples from two epochs."
    )
    if reference is not None:
        evidence += f" On {reference.layout} no update crosses the end of an epoch."
    case.report("tail-window", step.number, step.first.where, evidence)


def _where(epoch: Epoch) -> str | None:
    return epoch.sweeps[0].where if epoch.sweeps else epoch.micro_batches[0].event.where


def _per_rank(run: RecordedRun, step: RecordedStep) -> list[Counter[str]]:
    found: dict[int, Counter[str]] = {}
    for delivery in step.deliveries if run.by_loader else []:
        found.setdefault(delivery.rank, Counter()).update(delivery.contents)
    for member in [] if run.by_loader else step.members:
        found.setdefault(member.rank, Counter()).update(member.event.rows)
    return list(found.values())


def _unsharded(case: Case) -> None:
    run = case.study.own
    shares = [_per_rank(run, step) for step in run.steps]
    copies = [len(s) > 1 and bool(s[0]) and all(other == s[0] for other in s) for s in shares]
    if copies and all(copies) and len({key for s in shares for key in s[0]}) > 1:
        evidence = (
            f"The {len(shares[0])} ranks train on the same {shares[0][0].total()} samples in "
            "every update, so the data is not sharded."
        )
        case.report("data-coverage", 1, _where(case.study.epochs[0]), evidence)


def _coverage(case: Case) -> None:
    study, reference = case.study, case.study.against
    if reference is None:
        _own_coverage(case)
        return
    for ours, theirs in zip(study.epochs[:2], reference.epochs, strict=False):
        if ours.complete and theirs.complete and (ours.sweeps or _has_epochs(reference)):
            _compare_epoch(case, reference, ours, theirs)
        elif ours.number == 1:
            _epoch_length(case, reference)
        if case.has("data-coverage", "tail-window"):
            return


def _has_epochs(study: Study) -> bool:
    """With no loader: whether the samples repeat as epochs do, or are gone through once."""
    counts = study.epochs[0].counts
    return len(study.epochs) > 1 or len(counts) == counts.total()


def _compare_epoch(case: Case, reference: Study, ours: Epoch, theirs: Epoch) -> None:
    run = case.study.own
    total, wanted = ours.counts.total(), theirs.counts.total()
    distinct, available = len(ours.counts), len(theirs.counts)
    repeats = total - distinct
    if ours.number == len(case.study.epochs) and case.has("batch-size"):
        return  # A script that ends by step count sees less data in smaller batches.
    left_over = ours.unused or (not ours.sweeps and _ends_short(reference))
    if left_over and 0 < wanted - total < run.size(run.steps[0]):
        _report_lost_tail(case, ours, wanted - total)
        return
    # Random draws from a pool repeat a few samples by chance; a sampler's permutation never does.
    chance = 0 if ours.sweeps or len(reference.epochs) > 1 else total // 4
    repeated = wanted == available and repeats > chance
    if total == wanted and not repeated:
        return
    if distinct >= available and 0 < total - wanted <= _weightless(ours) - _weightless(theirs):
        return  # The padding is there, but the script gives it no weight.
    if total > wanted and not repeated and case.has("tail-window"):
        return  # The reference drops the tail that leaks here.
    evidence = f"Epoch {ours.number} trains on {total} samples"
    evidence += f", of which {repeats} are repeats" if repeated else ""
    evidence += f"; {reference.layout} trains on {wanted}"
    evidence += ", each once." if wanted == available else "."
    case.report("data-coverage", ours.last_step, _where(ours), evidence)


def _weightless(epoch: Epoch) -> int:
    """The rows of the epoch's last update that no gradient reached."""
    return sum(m.event.weightless for m in epoch.micro_batches if m.step == epoch.last_step)


def _ends_short(study: Study) -> bool:
    return any(step.short for step in study.own.steps)


def _report_lost_tail(case: Case, epoch: Epoch, samples: int) -> None:
    how = "are run, but their gradient reaches no update" if epoch.dropped else "are never run"
    evidence = (
        f"The last {samples} samples of epoch {epoch.number} do not fill a window, and {how}."
    )
    case.report("tail-window", epoch.last_step, case.study.own.steps[0].first.where, evidence)


def _own_coverage(case: Case) -> None:
    """What one run shows by itself, against the size of its dataset."""
    study = case.study
    epoch = study.epochs[0]
    if not epoch.complete:
        return
    if epoch.dropped and not case.others:
        _report_lost_tail(case, epoch, sum(len(batch.event.rows) for batch in epoch.dropped))
    counts, sizes = epoch.counts, {sweep.size for sweep in epoch.sweeps}
    size = sizes.pop() if len(sizes) == 1 else None
    if study.layout.processes == 1 or not size or not all(isinstance(k, int) for k in counts):
        return
    padded = len(counts) == size < counts.total() - _weightless(epoch)
    halved = not epoch.unused and counts.total() * study.layout.processes <= size + 1
    if padded or halved:
        evidence = (
            f"Epoch 1 trains on {counts.total()} samples, {len(counts)} of them different, from a "
            f"dataset of {size}."
        )
        case.report("data-coverage", epoch.last_step, _where(epoch), evidence)


def _offered(study: Study) -> tuple[int, int] | None:
    """The fewest and the most samples that the first epoch's loaders can hold."""
    epoch = study.epochs[0] if study.epochs else None
    if epoch is None or not epoch.sweeps or not all(sweep.batches for sweep in epoch.sweeps):
        return None
    rows = {len(d.fed) for step in study.own.steps[:-1] for d in step.deliveries}
    if len(rows) != 1:
        return None
    most = sum(sweep.batches or 0 for sweep in epoch.sweeps) * max(rows)
    drawn = sum(sweep.drawn or 0 for sweep in epoch.sweeps)
    if all(sweep.drawn for sweep in epoch.sweeps):
        return min(drawn, most), min(drawn, most)
    return most - max(rows) * len(epoch.sweeps) + 1, most


def _epoch_length(case: Case, reference: Study) -> None:
    """Where the epoch's end was not reached, the loaders' lengths still tell."""
    ours, theirs = _offered(case.study), _offered(reference)
    if not ours or not theirs or (case.study.epochs[0].complete and reference.epochs[0].complete):
        return
    size = reference.epochs[0].sweeps[0].size or 0
    slack = max(case.study.layout.batch_size, reference.layout.batch_size)
    padded = theirs[1] == size < ours[0]
    if padded or ours[0] > theirs[1] + slack or ours[1] < theirs[0] - slack:
        about = "" if ours[0] == ours[1] else "about "
        evidence = (
            f"The ranks' loaders hold {about}{ours[1]} samples an epoch, where {reference.layout} "
            f"holds {theirs[1]} of a dataset of {size}."
        )
        case.report("data-coverage", None, _where(case.study.epochs[0]), evidence)


def _repeats_order(epochs: list[Epoch]) -> int:
    """For how many samples the second epoch was seen to follow the first; 0 if it did not."""
    if len(epochs) < 2:
        return 0
    pairs = [
        pair
        for rank, order in epochs[1].order.items()
        for pair in zip(epochs[0].order.get(rank, []), order, strict=False)
    ]
    return len(pairs) if len(set(pairs)) >= 6 and all(a == b for a, b in pairs) else 0


def _stale_shuffle(case: Case) -> None:
    study, run = case.study, case.study.own
    length = _repeats_order(study.epochs)
    if not length:
        return
    first = study.epochs[0]
    orders = [[s for s in order if isinstance(s, int)] for order in first.order.values()]
    indexed = all(orders)
    if indexed and all(sum(a > b for a, b in pairwise(order)) <= 1 for order in orders):
        return  # In the dataset's own order, but for padding.
    shuffles = [event for event in run.events(Shuffle, 0) if run.position[event]]
    cached = any(batch.lap for batch in run.micro_batches) and bool(run.events(Shuffle))
    # Something drawn at every step is augmentation, not the epoch's shuffle.
    again = bool(shuffles) and (indexed or len(shuffles) <= len(study.epochs))
    # A worker's shuffles are known only through the batches that it sends.
    inside = [[d.shuffled for m in e.micro_batches for d in m.deliveries] for e in study.epochs]
    again |= any(inside[1]) and not all(inside[0])
    reference = study.against
    elsewhere = reference and len(reference.epochs) > 1 and not _repeats_order(reference.epochs)
    if again or (cached and indexed) or (elsewhere and indexed):
        evidence = f"The data is shuffled, yet epoch 2 repeats epoch 1's order: all {length} "
        evidence += "samples seen were in the same places."
        where = _where(first) if first.sweeps else shuffles[0].where
        case.report("stale-shuffle", first.last_step + 1, where, evidence)
