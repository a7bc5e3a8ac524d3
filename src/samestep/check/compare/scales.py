"""How much each micro-batch of a step weighed, by the best evidence there is."""

import itertools
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from ..events import Term
from ..layouts import TrialLayout
from .gradients import Account, Comparison, norm
from .study import Study
from .timeline import MicroBatch, RecordedStep


@dataclass
class Weighing:
    """One loss term in one step."""

    step: RecordedStep
    term: str
    where: str | None
    scale: float | None
    """Its overall weight, as a multiple of the right one."""
    weights: dict[MicroBatch, float]
    """The weight of one target of each micro-batch, up to a common factor."""
    exact: bool
    """From the gradients themselves, and not from the factors in the autograd graph."""
    kind: str = "mean"
    empty: int = 0

    @property
    def spread(self) -> float:
        values = self.weights.values()
        return max(values) / min(values) if values else 1.0

    def counts(self) -> dict[MicroBatch, float]:
        pairs = ((m, term) for m in self.step.members for term in m.event.terms)
        return {m: term.count for m, term in pairs if term.key == self.term and term.count}


def layout_factor(
    value: float, layout: TrialLayout, reference: TrialLayout | None, tolerance: float
) -> str | None:
    """Which product of the accumulation and process counts a factor is, in words."""
    base = reference or TrialLayout(1, 1, 1)
    k, w = layout.accumulation / base.accumulation, layout.processes / base.processes
    powers = sorted(itertools.product(range(-2, 3), repeat=2), key=lambda p: sum(map(abs, p)))
    for i, j in powers:
        factor = k**i * w**j
        if factor != 1 and math.isclose(value, factor, rel_tol=tolerance):
            if k == w and abs(i) + abs(j) == 1:
                return "the accumulation or the process count"
            names = ["accumulation"] * (i != 0) + ["process"] * (j != 0)
            return f"the {' and '.join(names)} count{'s' * (len(names) - 1)}"
    return None


def _where(step: RecordedStep, key: str) -> str | None:
    terms = [term for member in step.members for term in member.event.terms]
    named = [term for term in terms if term.key == key] or terms
    return named[0].where if named else step.members[0].event.where


def from_gradients(comparison: Comparison, limit: float) -> list[Weighing]:
    step, found = comparison.step, []
    for key, factors in (comparison.weights or {}).items():
        known = {member: factor for member, factor in factors if factor is not None}
        if min(known.values()) <= 0 or not _matters(comparison, key, known, limit):
            continue
        weights = {member: 1 / factor for member, factor in known.items()}
        # When each of K pieces divides by its own count, its factor is K times its share of the
        # targets. So the factors average 1, and any other average is an error of scale as well.
        scale = len(factors) / sum(known.values())
        even = max(weights.values()) < min(weights.values()) * (1 + 10 * min(limit, 1e-3))
        empty = len(factors) - len(known)
        if even and not (empty and math.isclose(scale, 1, rel_tol=0.01)):
            scale, empty = statistics.mean(weights.values()), 0
        found.append(Weighing(step, key, _where(step, key), scale, weights, True, empty=empty))
    return found


def _matters(c: Comparison, key: str, factors: dict[MicroBatch, float], limit: float) -> bool:
    """A term too small to see gets an arbitrary factor."""
    if len(c.weights or {}) == 1:
        return True
    change = sum(
        abs(factors[member] - 1) * norm(term.gradients[c.step.optimizer]) / member.event.scale
        for member in factors
        for term in member.event.terms
        if term.key == key and c.step.optimizer in term.gradients
    )
    return not change or change * abs(c.ours.reach) > limit * c.theirs.size


def _by_line(account: Account) -> dict[tuple[str | None, str], dict[MicroBatch, list[Term]]]:
    lines: dict[tuple[str | None, str], dict[MicroBatch, list[Term]]] = defaultdict(dict)
    for member in account.step.members:
        for term in member.event.terms:
            if term.coefficient and math.isfinite(term.coefficient) and term.count != 0:
                lines[term.where, term.kind].setdefault(member, []).append(term)
    return lines


def _read_graph(account: Account) -> list[Weighing]:
    """Weighings whose `scale` is still absolute: a mean's total weight, or a summand's."""
    found = []
    for (where, kind), members in _by_line(account).items():
        factors = {
            m: [abs(t.coefficient * account.reach) / m.event.scale for t in terms]
            for m, terms in members.items()
        }
        weights = {}
        # Several reductions on one line may be one per sample, each rightly with its own count.
        if kind != "other" and all(len(terms) == 1 for terms in members.values()):
            weights = {m: factors[m][0] / (members[m][0].count or 1) for m in members}
        level = sum(map(sum, factors.values()))
        if kind == "sum":
            level = statistics.harmonic_mean([f for each in factors.values() for f in each])
        key = next(iter(members.values()))[0].key
        found.append(Weighing(account.step, key, where, level, weights, False, kind))
    return found


def from_graphs(study: Study, steps: list[RecordedStep]) -> list[Weighing]:
    """Needs neither the same samples nor the same noise, but sees only scalar factors."""
    standard = study.against or study
    levels: dict[tuple[str, str, bool], list[float]] = defaultdict(list)
    for step in standard.run.all_steps:
        if standard.accounts[step].usable and (study.against or not step.short):
            for weighing in _read_graph(standard.accounts[step]):
                levels[step.optimizer, weighing.term, step.short].append(weighing.scale or 0)
    found = [w for step in steps for w in _read_graph(study.accounts[step])]
    for weighing in found:
        step = weighing.step
        usual = levels[step.optimizer, weighing.term, step.short]
        if weighing.kind != "sum":
            usual = usual or levels[step.optimizer, weighing.term, False]
        # By itself, a lone mean should have a total weight of 1.
        lone = weighing.kind == "mean" and all(len(m.event.terms) == 1 for m in step.members)
        right = 1.0 if lone and not study.against else statistics.median(usual or [0])
        weighing.scale = weighing.scale / right if right and weighing.scale else None
    return found


def regrouped_means(comparison: Comparison) -> str | None:
    """A line whose means cover as many targets as the reference's, but weigh them otherwise."""
    theirs = _by_line(comparison.theirs)
    for (where, kind), ours in _by_line(comparison.ours).items():
        if kind == "mean" and (where, kind) in theirs and max(map(len, ours.values())) > 1:
            (count, spread), (wanted, usual) = _profile(ours), _profile(theirs[where, kind])
            if math.isclose(count, wanted, rel_tol=1e-4) and not math.isclose(
                spread, usual, rel_tol=1e-3
            ):
                return where
    return None


def _profile(means: dict[MicroBatch, list[Term]]) -> tuple[float, float]:
    """The number of targets, and the sum of the squares of their shares of the weight."""
    pairs = [
        (abs(term.coefficient) / member.event.scale, term.count or 1)
        for member, terms in means.items()
        for term in terms
    ]
    total = sum(weight for weight, _ in pairs)
    return sum(n for _, n in pairs), sum((weight / total) ** 2 / n for weight, n in pairs)
