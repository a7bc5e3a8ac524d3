"""Ranks or loader workers draw the same dropout masks, noise or augmentations."""

from collections import defaultdict

from ...events import (
    Draw,
)
from ..case import Case

_OURS = "a Run keys randomness by sample and step"
_PER_RANK = {
    "accelerate": "Use set_seed(seed, device_specific=True).",
    "lightning": "Call torch.manual_seed(seed + self.global_rank) in on_fit_start.",
    "trainer": "Trainer seeds every rank alike. Call torch.manual_seed(args.seed + "
    "args.process_index) in a callback's on_train_begin.",
}


def find(case: Case) -> None:
    _shared_draws(case)
    if not case.has("shared-rng"):
        _shared_augmentation(case)


def _per_rank(case: Case) -> str:
    return _PER_RANK.get(
        case.framework, "After building the model, seed each rank with seed + rank."
    )


def _shared_draws(case: Case) -> None:
    run = case.study.own
    first: dict[tuple[str, str], Draw] = {}
    shared: dict[int, tuple[Draw, Draw]] = {}
    for draw in (draw for draw in run.events(Draw) if draw.kind != "samples"):
        other = first.setdefault((draw.kind, draw.state), draw)
        # With no loader, the draws may be the data itself, and then it is not sharded.
        is_data = draw.kind != "dropout" and not run.by_loader and case.duplicated
        if other.rank != draw.rank and not is_data:
            step = run.position[draw] + 1
            if step not in shared or draw.kind == "dropout":
                shared[step] = (other, draw)
    masks = [step for step, (_, draw) in shared.items() if draw.kind == "dropout"]
    # A draw that happens once is data being made, which the ranks do well to share.
    if masks or len(shared) >= max(1, min(3, len(run.steps))):
        step = min(masks or list(shared)[1:] or shared)
        other, draw = shared[step]
        evidence = (
            f"In step {step}, ranks {other.rank} and {draw.rank} drew their "
            f"{'dropout masks' if masks else 'noise'} from generators in the same state, so "
            "different samples get the same numbers."
        )
        fix = _per_rank(case) if draw.seeded_at else "Put the rank into the seed of this generator."
        case.report("shared-rng", step, draw.seeded_at or draw.where, evidence, fix, _OURS)


def _shared_augmentation(case: Case) -> None:
    run = case.study.own
    owners: dict[tuple[int, str], dict[tuple[int, int | None], object]] = defaultdict(dict)
    for delivery in sorted(run.trained, key=lambda d: (d.sweep, d.number, d.rank)):
        for state in delivery.draws:
            seen = owners[delivery.sweep, state]
            seen.setdefault((delivery.rank, delivery.worker), (delivery.indices or [])[-1:])
            # A generator seeded by the sample ends in the same state for a sample that is repeated.
            if len({repr(last) for last in seen.values()}) > 1:
                names = [
                    f"rank {rank}" if worker is None else f"worker {worker} of rank {rank}"
                    for rank, worker in seen
                ]
                evidence = (
                    f"While loading different samples, {' and '.join(names)} drew from generators "
                    "in the same state, so they apply the same augmentations."
                )
                step = min(run.position[delivery] + 1, len(run.steps))
                where, fix = delivery.seeded_at, _per_rank(case)
                if where is None or len({rank for rank, _ in seen}) == 1:
                    where = delivery.drew_at or run.sweep_of(delivery).built
                    fix = (
                        "Draw from torch's generator here, or seed your own from the rank and "
                        "get_worker_info().seed."
                    )
                case.report("shared-rng", step, where, evidence, fix, _OURS)
                return
