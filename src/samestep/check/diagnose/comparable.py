"""When a reported number can be held against the reference's."""

from ..compare.evaluations import same_evaluation
from ..compare.names import is_held_out
from ..compare.reported import Point
from .case import Case


def evaluation_is_comparable(case: Case, position: int) -> bool:
    """Whether the model was the reference's there, and computes each sample on its own."""
    study = case.study
    if study.against is None:
        return False
    if study.run.facts("batch-norm"):
        if study.run.facts("own-statistics") or study.against.run.facts("own-statistics"):
            return False
    elif case.has("batch-statistics"):
        return False
    step = study.run.step(study.run.primary, position)
    restored = step is not None and step.first.aligned and position <= len(study.against.run.steps)
    return restored and not case.has("coupled-loss", "state-clock", "unexplained")


def value_is_comparable(case: Case, key: str, point: Point, ahead: bool) -> bool:
    study, position = case.study, point.position
    evaluated = same_evaluation(study, position)
    if is_held_out(key):
        before = max((e.position for e in study.evaluations if e.position <= position), default=0)
        same = same_evaluation(study, before)
        return bool(same) and evaluation_is_comparable(case, before)
    if evaluated is False:
        return False  # Even "train/loss" may be an estimate from this evaluation's batches.
    if case.has("batch-statistics", "coupled-loss", "unexplained", "empty-denominator"):
        return False
    steps = [c for c in study.comparisons if c.step.optimizer == study.run.primary]
    sound = {c.step.number for c in steps if c.understood}
    if sound:  # An overflow spoils a gradient, but not the loss.
        overflowed = [c for c in steps if c.step.first.skipped or c.theirs.step.first.skipped]
        sound |= {c.step.number for c in overflowed if c.same_inputs}
    # A running mean reaches back to the start, and a value logged before backward looks ahead.
    return sound.issuperset(range(1, min(position + ahead, len(study.run.steps)) + 1))
