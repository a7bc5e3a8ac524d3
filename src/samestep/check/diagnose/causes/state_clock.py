"""Weights, a weight average or a buffer move with the micro-batches and not the updates."""

import math
from collections import Counter, defaultdict

from ...compare.reported import close
from ...compare.study import Study
from ...events import (
    Buffers,
    Moved,
)
from ..case import Case

_WHAT = {"weights": "The weights change", "average": "An average of the weights changes"}


def find(case: Case) -> None:
    study, reference = case.study, case.study.against
    if reference is not None and reference.layout.accumulation == study.layout.accumulation:
        reference = None
    cuts = {other.layout.accumulation for other in case.others} - {study.layout.accumulation}
    if reference is None and cuts and study.against is None:
        return  # Another layout is the better witness.
    updates = min(len(each.run.steps) for each in (study, reference or study))
    ours, theirs = _moves(study, updates), _moves(reference or study, updates)
    weights_moved = False
    for kind, name in sorted({**ours, **theirs}, key=lambda key: key[0] != "weights"):
        a, b = ours.get((kind, name), []), theirs.get((kind, name), [])
        if reference is not None:
            many, few = (
                (a, b) if study.layout.accumulation > reference.layout.accumulation else (b, a)
            )
            moved = len(many) >= max(1.5 * len(few), len(few) + 2)
            if kind == "buffer":  # Other weights would give it other values in any case.
                moved &= not weights_moved and _buffer_differs(study, reference, name)
        else:
            many, moved = a, kind != "buffer" and _with_each_micro_batch(study, a)
        if moved:
            weights_moved |= kind == "weights"
            _report(
                case,
                many,
                f"{len(a)} times"
                + (f", and {len(b)} times on {reference.layout}," if reference else ""),
            )


def _moves(study: Study, updates: int) -> dict[tuple[str, str], list[Moved]]:
    found = defaultdict(list)
    for event in study.run.events(Moved, 0):
        if study.run.position[event] < updates:
            found[event.kind, event.name].append(event)
    return found


def _with_each_micro_batch(study: Study, moves: list[Moved]) -> bool:
    layout = study.layout
    whole = {step.number - 1 for step in study.run.steps if len(step.members) == layout.pieces}
    counts = Counter(study.run.position[move] for move in moves)
    return layout.accumulation > 1 and any(counts[p] >= layout.accumulation for p in whole)


def _buffer_differs(study: Study, reference: Study, name: str) -> bool:
    """A buffer that only adds up its micro-batches ends each update the same."""
    ours, theirs = (
        {s.run.position[e]: e.sizes.get(name) for e in s.run.events(Buffers, 0)}
        for s in (study, reference)
    )
    pairs = [(ours[p], theirs.get(p)) for p in ours]
    known = [(a, b) for a, b in pairs if a is not None and b is not None]
    share = reference.layout.processes / study.layout.processes  # One rank's part of a sum.
    return any(
        not close(study, a, b) and not (share != 1 and math.isclose(a, b * share, rel_tol=0.3))
        for a, b in known
    )


def _report(case: Case, moves: list[Moved], counts: str) -> None:
    kind, name = moves[0].kind, moves[0].name
    what = _WHAT.get(kind, f"The buffer {name} changes")
    evidence = (
        f"{what} between the micro-batches of an update: {counts} in the updates that were watched."
    )
    when = (
        "only `if accelerator.sync_gradients`"
        if case.framework == "accelerate"
        else "once per update, straight after the optimizer's step"
    )
    if case.framework == "lightning":
        when = "only when trainer.global_step has moved"
    fix = f"Make this change {when}."
    if kind == "buffer":
        fix = f"Add up what the micro-batches contribute, and change the buffer {when}."
    where = next((move.where for move in moves if move.where), None)
    case.report("state-clock", 2, where, evidence, fix)
