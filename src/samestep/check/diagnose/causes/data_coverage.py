"""Within an epoch, samples are repeated or missed by the way they are dealt out."""

from ...compare.epochs import Epoch
from ...compare.feed import same_updates
from ...compare.study import Study
from ...events import (
    Permutation,
)
from ..case import Case
from . import tail_window

_SAME_SEED = "Give this shuffle a generator with the same seed on every rank."


def find(case: Case) -> None:
    study, reference = case.study, case.study.against
    if not study.epochs or (reference is not None and not reference.epochs):
        return
    if case.starved or case.duplicated:
        return
    if reference is not None and same_updates(study):
        _epoch_length(case, reference)
    elif not _uneven_split(case):
        _coverage(case)


def _report(case: Case, step: int | None, epoch: Epoch, evidence: str, surplus: int) -> None:
    """`surplus` is how many more samples the epoch has than it should."""
    layout, sweep = case.study.layout, epoch.sweeps[0] if epoch.sweeps else None
    where = (sweep.sharded_at or sweep.built) if sweep else epoch.micro_batches[0].event.called_at
    trim = f"Trim each epoch to a multiple of the global batch ({layout.batch_size})"
    fix = "Deal the samples out exactly once, from one order that all ranks share."
    if not surplus and (shuffle := _own_shuffle(case, 0)):
        where, fix = shuffle.where, _SAME_SEED
    elif 0 < surplus < layout.batch_size and sweep:
        who = "prepare()" if case.framework in ("accelerate", "trainer") else "DistributedSampler"
        who = who if sweep.sharded_at or case.framework != "torch" else "The loader"
        who = "Trainer" if case.framework == "trainer" else who
        fix = (
            f"{who} repeats samples to make the ranks' shares equal. {trim}, or give the repeats "
            "a weight of zero."
        )
    elif -layout.batch_size < surplus < 0 and sweep and sweep.drops:
        where, fix = sweep.built, f"drop_last drops an amount that follows the micro-batch. {trim}."
    elif surplus < 0 and sweep and sweep.sharded_at and case.framework == "accelerate":
        fix = "Remove the DistributedSampler: prepare() shards the loader again."
    case.report(
        "data-coverage", step, where, evidence, fix, "a Plan gives every sample once per epoch"
    )


def _own_shuffle(case: Case, size: int) -> Permutation | None:
    """A shuffle of at least this many things, before training, that each rank made otherwise."""
    first, second = (case.study.own.events(Permutation, rank) for rank in (0, 1))
    for a, b in zip(first, second, strict=False):
        if (a.where, a.size) == (b.where, b.size) and a.size >= size and a.state != b.state:
            return a
    return None


def _uneven_split(case: Case) -> bool:
    """Ranks that take their shares by index, from datasets that each has shuffled by itself."""
    study, layout = case.study, case.study.layout
    sweep = next(iter(study.epochs[0].sweeps), None)
    if sweep is None or not sweep.size or not sweep.batches or not case.several_ranks:
        return False
    sharded = (sweep.batches - 1) * layout.micro_batch * layout.processes < sweep.size
    shuffle = _own_shuffle(case, sweep.size)
    if not sharded or shuffle is None or _same_datasets(study):
        return False
    evidence = (
        f"Each rank shuffles {shuffle.size} samples here in an order of its own, and then takes "
        "its "
        "share by position, so some samples are trained on twice and others never."
    )
    case.report("data-coverage", 1, shuffle.where, evidence, _SAME_SEED)
    return True


def _same_datasets(study: Study) -> bool:
    """Whether an index was seen to mean the same sample on rank 1 as on a rank 0."""
    runs = [study.own, (study.against or study).own]
    first, second = (
        {
            index: content
            for delivery in (d for run in runs for d in run.trained if d.rank == rank)
            for index, content in zip(delivery.indices or (), delivery.contents, strict=False)
        }
        for rank in (0, 1)
    )
    both = first.keys() & second.keys()
    return 2 * sum(first[index] == second[index] for index in both) > len(both)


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
        tail_window.report_lost(case, ours, wanted - total)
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
    _report(case, ours.last_step, ours, evidence, total - wanted)


def _weightless(epoch: Epoch) -> int:
    """The rows of the epoch's last update that no gradient reached."""
    return sum(m.event.weightless for m in epoch.micro_batches if m.step == epoch.last_step)


def _ends_short(study: Study) -> bool:
    return any(step.short for step in study.own.steps)


def _own_coverage(case: Case) -> None:
    """What one run shows by itself, against the size of its dataset."""
    study = case.study
    epoch = study.epochs[0]
    if not epoch.complete:
        return
    if epoch.dropped and not case.others:
        tail_window.report_lost(case, epoch, sum(len(batch.event.rows) for batch in epoch.dropped))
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
        _report(case, epoch.last_step, epoch, evidence, counts.total() - size)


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
        _report(case, None, case.study.epochs[0], evidence, ours[1] - theirs[1])
