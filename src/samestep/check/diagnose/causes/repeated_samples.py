"""Ranks or loader workers that supply the same samples: `data-coverage`, or `shared-rng`."""

from collections import Counter, defaultdict
from itertools import combinations

from ...compare.feed import same_updates
from ...compare.timeline import RecordedRun, RecordedStep
from ...events import (
    Delivery,
    Draw,
)
from ..case import Case

_ONCE = "a Plan gives every sample once per epoch"


def find(case: Case) -> None:
    if case.study.epochs and not case.starved:
        case.duplicated = _repeated_stream(case) or (not _like_reference(case) and _unsharded(case))


def _like_reference(case: Case) -> bool:
    return case.study.against is not None and same_updates(case.study)


def _repeated_stream(case: Case) -> bool:
    run = case.study.own
    readers: dict[tuple[int, int | None], list[Delivery]] = defaultdict(list)
    for delivery in dict.fromkeys(
        d for m in case.study.epochs[0].micro_batches for d in m.deliveries
    ):
        if run.sweep_of(delivery).iterable:
            readers[delivery.rank, delivery.worker].append(delivery)
    for first, second in combinations(sorted(readers, key=repr), 2):
        a, b = (
            Counter(c for d in readers[reader] for c in d.contents) for reader in (first, second)
        )
        # Data that has duplicates of its own shows as many within one reader.
        shared, own = len(a.keys() & b.keys()), a.total() - len(a) + b.total() - len(b)
        if shared < max(6, 4 * (own + 1), min(len(a), len(b)) / 4):
            continue
        workers, sweep = first[0] == second[0], run.sweep_of(readers[first][0])
        who = (
            f"Loader workers {first[1]} and {second[1]}"
            if workers
            else f"Ranks {first[0]} and {second[0]}"
        )
        evidence = (
            f"{who} yield the same samples: {shared} of the first {len(a)} are trained on twice."
        )
        if all(delivery.generated for delivery in readers[first]):
            seed = "get_worker_info().id and the rank" if workers else "the rank"
            fix = f"The stream draws its samples at random, so put {seed} into its seed."
            where = sweep.yields_at or readers[first][0].drew_at or sweep.built
            case.report("shared-rng", 1, where, evidence, fix)
        else:
            share = (
                "get_worker_info().id of every num_workers"
                if workers
                else "rank of every world_size"
            )
            fix = f"In __iter__, yield only this reader's share: sample {share}."
            case.report("data-coverage", 1, sweep.yields_at or sweep.built, evidence, fix, _ONCE)
        return True
    return False


def _per_rank(run: RecordedRun, step: RecordedStep) -> list[Counter[str]]:
    found: dict[int, Counter[str]] = {}
    for delivery in step.deliveries if run.by_loader else []:
        found.setdefault(delivery.rank, Counter()).update(delivery.contents)
    for member in [] if run.by_loader else step.members:
        found.setdefault(member.rank, Counter()).update(member.event.rows)
    return list(found.values())


def _unsharded(case: Case) -> bool:
    run = case.study.own
    shares = [_per_rank(run, step) for step in run.steps]
    copies = [len(s) > 1 and bool(s[0]) and all(other == s[0] for other in s) for s in shares]
    if not (copies and all(copies) and len({key for s in shares for key in s[0]}) > 1):
        return False
    evidence = (
        f"The {len(shares[0])} ranks train on the same {shares[0][0].total()} samples in every "
        "update"
    )
    first = run.steps[0]
    if where := _generated_at(case):
        evidence += ", because they draw them from generators in the same state."
        fix = "Add the rank to the seed of the generator that draws the samples."
        case.report(
            "shared-rng", 1, where, evidence, fix, "a Run keys randomness by sample and step"
        )
        return True
    fix, where = (
        "Let each rank take only its own share of the samples.",
        first.members[0].event.called_at,
    )
    if run.by_loader and not (sweep := run.sweep_of(first.deliveries[0])).iterable:
        where = sweep.sharded_at or sweep.built
        if sweep.sharded_at:
            fix = "Give the DistributedSampler this process's rank and the number of processes."
        elif case.framework in ("accelerate", "fabric"):
            call = "prepare" if case.framework == "accelerate" else "setup_dataloaders"
            fix = f"Pass this loader through {call}(), and train on the one that it returns."
    case.report("data-coverage", 1, where, f"{evidence}, so the data is not sharded.", fix, _ONCE)
    return True


def _generated_at(case: Case) -> str | None:
    """The line to change, if the samples are drawn at random and not read in some order."""
    run = case.study.own
    if run.by_loader:
        deliveries = run.steps[0].deliveries
        indices = [
            {i for d in deliveries if d.rank == rank for i in d.indices or ()} for rank in (0, 1)
        ]
        drawn = indices[0] != indices[1] and all(delivery.draws for delivery in deliveries)
        return (deliveries[0].seeded_at or deliveries[0].drew_at) if drawn else None
    draws = [draw for draw in run.events(Draw, 0) if draw.kind == "samples"]
    often = len({run.position[draw] for draw in draws}) > len(run.steps) / 2
    if not often or len((case.study.against or case.study).epochs) > 1:
        return None
    return draws[-1].seeded_at or draws[-1].where
