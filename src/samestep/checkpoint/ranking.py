"""Decides which of a step's saves are written, and under which folders' names."""

from collections.abc import Iterable, Mapping
from typing import Any

from samestep.checkpoint.best import Ranked, Score
from samestep.checkpoint.store import CheckpointStore, numbered
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError, raised_on_all_ranks


def to_write(
    store: CheckpointStore,
    step: int,
    names: Iterable[str],
    scores: Mapping[str, Score],
    comm: Communicator,
) -> dict[str, dict[str, Any]]:
    """Each folder's name, with what its manifest says of its score. Every rank must call."""
    folders: dict[str, dict[str, Any]] = {}
    for name in names:
        score = scores.get(name)
        rivals = [] if name == numbered(step) else store.whole_ranking(name, comm)
        if problem := _conflict(name, score, rivals):
            raise raised_on_all_ranks(InputError(f"Step {step} was not saved: {problem}"))
        if score is None:
            folders[name] = {}
        elif (own := Ranked(name, step, score)).place_among(rivals) < score.keep:
            folders[own.folder] = own.facts()
    return folders


def answering(
    store: CheckpointStore,
    step: int,
    names: Iterable[str | None],
    scores: Mapping[str, Score],
    wanted: str | None,
) -> dict[str | None, str]:
    """The saves of an open step that `wanted` will find once it has ended, with their folders."""
    found = {}
    for name in names:
        folder, is_first = name or numbered(step), True
        if name and name in scores:
            own = Ranked(name, step, scores[name])
            place = own.place_among(store.whole_ranking(name, Communicator()))
            if place >= own.score.keep:
                continue
            folder, is_first = own.folder, place == 0
        if wanted in (None, numbered(step), folder) or (wanted == name and is_first):
            found[name] = folder
    return found


def _conflict(name: str, score: Score | None, rivals: list[Ranked]) -> str | None:
    if score and Ranked(name, 1, score).folder == numbered(1):
        return f'the name "{name}" is kept for `save()` with no name. Choose another.'
    if rivals and score is None:
        return (
            f'"{name}" stands for the best by a value, now {rivals[0].folder}, but `save` got no '
            "`by`. Pass `by`, or use another name."
        )
    if rivals and score and score.mode != (mode := rivals[0].score.mode):
        return (
            f'the checkpoints "{name}" are ranked with `mode="{mode}"`, but `save` got '
            f'`mode="{score.mode}"`, which would delete the best of them. Undo the change, or use '
            "another name."
        )
    return None
