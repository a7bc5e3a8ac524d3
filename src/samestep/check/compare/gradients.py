"""Gradients, before clipping: against their own micro-batches, and against the reference.

Sketches are linear, so both questions are least-squares problems. An update's gradient should be
a plain sum of its micro-batches. If it is not the reference's, the factors that would make it so
are the weights that its micro-batches wrongly had.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..events import Sketch
from .timeline import MicroBatch, RecordedRun, RecordedStep

_FLOAT32 = 2.0**-24


@dataclass(frozen=True)
class Tolerance:
    floor: float
    """The relative change in a gradient when its arithmetic rounds differently."""
    measured: bool

    @property
    def limit(self) -> float:
        """Two thirds of the digits that rounding leaves must agree."""
        # Even a float64 script computes some of its factors in float32.
        return float(max(self.floor, _FLOAT32) ** (2 / 3))


def measure_tolerance(run: RecordedRun) -> Tolerance:
    events = [batch.event for batch in run.micro_batches]
    measured = [event.rounding for event in events if event.rounding]
    if measured:
        return Tolerance(float(np.median(measured)), True)
    return Tolerance(max([e.epsilon for e in events if e.epsilon] or [2 * _FLOAT32]) / 2, False)


def norm(vector: Sketch) -> float:
    return float(np.linalg.norm(vector))


def finite(vector: Sketch) -> bool:
    return bool(np.isfinite(vector).all())


def fit(columns: Sequence[Sketch], target: Sketch, noise: float) -> tuple[list[float], float]:
    """The factors, nearest to all ones, whose sum of columns is the target; and what is left."""
    matrix = np.stack(columns, axis=1)
    sizes = np.linalg.norm(matrix, axis=0)
    sizes[sizes == 0] = 1
    change = np.linalg.lstsq(matrix / sizes, target - matrix.sum(1), rcond=noise / 4)[0] / sizes
    return (1 + change).tolist(), norm(matrix @ (1 + change) - target)


def can_fit(columns: Sequence[Sketch]) -> bool:
    """With few parameters, enough factors would explain any gradient."""
    return int(np.count_nonzero(np.stack(columns).any(0))) >= 2 * len(columns) + 2


@dataclass
class Account:
    """How one step's gradient came from its micro-batches."""

    step: RecordedStep
    actual: Sketch
    """Before the final clipping, averaged over the ranks, with no loss scaling."""
    after_clip: float = 1.0
    """What the gradient was multiplied by between clipping and the update."""
    reach: float = 1.0
    """The factor with which a micro-batch enters it: 1 / processes under DDP."""
    plain: bool = True
    """Whether every micro-batch entered once, with that one factor."""
    factors: list[float] | None = None
    intended: Sketch = field(default_factory=lambda: np.zeros(0))
    """The gradient had nothing been lost, repeated or clipped early."""
    size: float = 0.0
    """The scale of its rounding: micro-batches may cancel, and their errors do not."""

    @property
    def usable(self) -> bool:
        return finite(self.actual) and finite(self.intended) and not self.step.first.skipped


def account(step: RecordedStep, tolerance: Tolerance) -> Account:
    with np.errstate(all="ignore"):
        result = _before_clipping(step, tolerance)
        result.intended, result.size = result.actual, norm(result.actual)
        result.reach = 1 / len(step.updates)
        columns = [member.gradient(step.optimizer) for member in step.members]
        if not columns or any(len(column) != len(result.actual) for column in columns):
            return result
        total = np.sum(columns, axis=0)
        if not finite(total) or not total.any():
            return result
        if finite(result.actual):
            _explain(result, columns, total, tolerance.limit)
        result.size = max(result.size, abs(result.reach) * sum(map(norm, columns)))
        if not result.plain:
            result.intended = result.reach * total
    return result


def _before_clipping(step: RecordedStep, tolerance: Tolerance) -> Account:
    final = np.mean([update.gradient for update in step.updates], axis=0)
    per_rank = [[clip for clip in step.clips if clip.rank == u.rank] for u in step.updates]
    if not all(per_rank):
        return Account(step, final)
    before = np.mean([clips[0].before for clips in per_rank], axis=0)
    after = np.mean([clips[-1].after for clips in per_rank], axis=0)
    if not (finite(final) and finite(after) and after.any()):
        return Account(step, before if finite(final) else final)
    (factor,), left = fit([after], final, tolerance.limit)
    factor = factor if left <= tolerance.limit * norm(final) else 1.0
    return Account(step, before * factor, factor)


def _explain(result: Account, columns: list[Sketch], total: Sketch, limit: float) -> None:
    (reach,), left = fit([total], result.actual, limit)
    allowed = limit * max(result.size, abs(reach) * sum(map(norm, columns)))
    if left <= allowed and reach:
        result.reach = reach
        return
    result.plain = False
    step = result.step
    stale = [m.gradient(step.optimizer) for m in step.stale]
    everything = [*columns, *([np.sum(stale, axis=0)] if stale else [])]
    if can_fit(everything) and all(map(finite, everything)):
        factors, left = fit(everything, result.actual, limit)
        if left <= allowed:
            result.factors = factors[: len(columns)]
            # Nothing that happens between micro-batches can touch the last one.
            last = [i for i, m in enumerate(step.members) if m.applied and columns[i].any()]
            result.reach = factors[last[-1]] if last and factors[last[-1]] > 0 else result.reach


@dataclass
class Comparison:
    """One step against the reference's step of the same number."""

    ours: Account
    theirs: Account
    comparable: bool
    """Whether both had the same weights and the same samples, and stayed finite."""
    same_inputs: bool = False
    difference: float = float("nan")
    agrees: bool = False
    intended_agrees: bool = False
    weights: dict[str, list[tuple[MicroBatch, float | None]]] | None = None
    """Per loss term, what each micro-batch must be multiplied by to give the reference."""

    @property
    def step(self) -> RecordedStep:
        return self.ours.step

    @property
    def noisy(self) -> bool:
        return any(m.event.noisy for m in (*self.step.members, *self.theirs.step.members))

    @property
    def understood(self) -> bool:
        """Whether each sample gave the gradient that it gave in the reference, up to a factor."""
        return self.comparable and (self.agrees or self.intended_agrees or bool(self.weights))


def compare_step(ours: Account, theirs: Account, same: bool, tolerance: Tolerance) -> Comparison:
    result = Comparison(ours, theirs, False, same_inputs=same and ours.step.first.aligned)
    if not (ours.usable and theirs.usable and len(ours.actual) == len(theirs.actual)):
        return result
    allowed = tolerance.limit * max(ours.size, theirs.size)
    gap = norm(ours.actual - theirs.actual)
    result.agrees = gap <= allowed
    result.intended_agrees = norm(ours.intended - theirs.intended) <= allowed
    # Equal gradients prove equal samples, however they were told apart.
    result.comparable = result.agrees or result.same_inputs
    if result.comparable:
        result.difference = gap / (norm(theirs.actual) or norm(ours.actual) or 1)
        if not (result.agrees or result.intended_agrees):
            result.weights = _fit_weights(ours, theirs, tolerance.limit)
    return result


def _is_looped(step: RecordedStep) -> bool:
    """Whether a line makes more terms in one micro-batch than in another: one per position, say."""
    lines = [Counter((t.where, t.kind) for t in member.event.terms) for member in step.members]
    return any(0 < other[line] < own[line] for own in lines for other in lines for line in own)


def _columns(ours: Account) -> dict[str, dict[MicroBatch, Sketch]]:
    terms: dict[str, dict[MicroBatch, Sketch]] = {}
    optimizer, looped = ours.step.optimizer, _is_looped(ours.step)
    for member in ours.step.members:
        event = member.event
        own = [] if looped else event.terms
        shares = {t.key: t.gradients[optimizer] for t in own if optimizer in t.gradients}
        whole = own[0].key if len(own) == 1 else "loss"
        for key, share in (shares or {whole: event.gradients[optimizer]}).items():
            if share.any() and finite(share):
                terms.setdefault(key, {})[member] = share * ours.reach / event.scale
    return terms


def _fit_weights(
    ours: Account, theirs: Account, limit: float
) -> dict[str, list[tuple[MicroBatch, float | None]]] | None:
    """The simplest account that works: one factor, one per term, or one per term and piece."""
    terms = _columns(ours) or {"loss": dict.fromkeys(ours.step.members[:1], ours.intended)}
    places = [(key, member) for key, shares in terms.items() for member in shares]
    if not places:
        return None
    by_term = [[place for place in places if place[0] == key] for key in terms]
    previous = float("inf")
    for groups in ([places], by_term, [[place] for place in places]):
        columns = [np.sum([terms[k][m] for k, m in group], axis=0) for group in groups]
        if len(columns) > 1 and not can_fit(columns):
            return None
        factors, left = fit(columns, theirs.intended, limit)
        found = {p: f for group, f in zip(groups, factors, strict=True) for p in group}
        size = sum(abs(factor) * norm(terms[k][m]) for (k, m), factor in found.items())
        # More factors always fit a little better; in low precision, that alone could pass.
        if left <= limit * max(theirs.size, min(size, 10 * theirs.size)) and left < previous / 3:
            return {key: [(m, found.get((key, m))) for m in ours.step.members] for key in terms}
        previous = left
    return None
