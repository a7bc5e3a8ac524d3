"""The data is shuffled, yet every epoch has the same order."""

from itertools import pairwise

from ...compare.epochs import Epoch
from ...events import (
    Shuffle,
)
from ..case import Case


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


def find(case: Case) -> None:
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
        where = first.sweeps[0].where if first.sweeps else shuffles[0].where
        fix = "Put the epoch's number into the seed of this shuffle."
        if cached:
            fix = (
                "The first epoch's batches are kept and replayed. Iterate the loader anew each "
                "epoch."
            )
        elif first.sweeps and first.sweeps[0].sharded_at:
            fix = "Call the sampler's set_epoch(epoch) before this loop, in every epoch."
        elif first.sweeps:
            where = first.sweeps[0].yields_at or first.sweeps[0].built
            fix = "Seed the shuffle once, before the first epoch, or put the epoch into its seed."
        ours = "a Plan shuffles each epoch anew"
        case.report("stale-shuffle", first.last_step + 1, where, evidence, fix, ours)
