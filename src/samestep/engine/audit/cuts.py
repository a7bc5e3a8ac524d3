"""Whether the gradient of some samples follows their cut, and if so, why."""

import math
from itertools import chain, cycle, islice

from samestep.engine.audit.probe import Probe, Trial
from samestep.engine.audit.samples import FEW_ROWS, Rows
from samestep.engine.audit.sketches import distance, distance_to_span
from samestep.engine.findings import (
    COUPLED,
    MIXING,
    PADDING,
    PASSED,
    WRONG_COUNT,
    Finding,
    undecided,
)
from samestep.losses.matching import Key, UnmatchedLoopError, matched
from samestep.losses.terms import Part

# The later ones are tried for a loss that draws more than dropout, to reach its other branches.
_QUANTILES = (0.3, 0.05, 0.8, None)
_MOST_PARTS, _SEEDS = 6, 4
_FLOOR_MARGIN, _HIGHEST_FLOOR, _COUNT_ROUNDING = 2, 0.25, 1 + 1e-5

NO_GRADIENT = undecided("the chosen samples have no gradient that stands out from rounding")
_UNEVEN_NOISE = undecided(
    "how much noise the loss or `collate` draws depends on the samples, so no two cuts get the same"
)

_CAUSES = {
    PADDING: (
        "the loss depends on padding",
        "Mask padded positions in attention, pooling and the loss, and pack the input of a "
        "recurrent layer. With padding on the left, mask each row's first label too. What cannot "
        "be masked, such as NEFTune's scale or a softmax over positions, needs one fixed length.",
    ),
    WRONG_COUNT: (
        "the loss has a wrong count",
        "`count` must be exactly what the mean divides by: `(labels[:, 1:] != -100).sum()` if "
        "the model shifts its labels, the summed weights if classes are weighted. A sum must not "
        "pass for a mean, nor a mean for a `Sum`. A ratio over the batch needs a `Joint`.",
    ),
    COUPLED: (
        "its samples are coupled",
        "Compute a contrastive loss or a statistic over the batch with `Joint(encode, combine)`. "
        "Keep attention inside each packed sample. Mask single samples rather than skip a "
        f"batch. {MIXING}",
    ),
}
_SEVERAL_MEANS = " If it adds means with different denominators, give each a `Mean` of its own."


def compare_cuts(
    probe: Probe, rows: Rows, definition: str, trials: int = len(_QUANTILES)
) -> list[Finding]:
    """`definition` says where the loss is, for a term that samestep made itself."""
    findings: list[Finding] = []
    for seed, quantile in enumerate(_QUANTILES[:trials]):
        trial = Trial(quantile, seed)
        whole = probe.measure(rows, trial)
        for key, part in _distinct(whole.parts):
            comparison = _Comparison(probe, rows, trial._replace(key=key), part, definition)
            findings.append(comparison.finding())
        if not whole.draws or any(finding.is_fault for finding in findings):
            break
    faults = [finding for finding in findings if finding.is_fault]
    findings.sort(key=lambda finding: (finding.outcome != PASSED, finding == NO_GRADIENT))
    return faults or findings[:1] or [NO_GRADIENT]


def beyond_rounding(probe: Probe, *sides: tuple[list[Rows], Trial]) -> bool:
    """Whether two ways to compute a gradient differ."""
    gap = distance(*(probe.gradient(*side) for side in sides))
    if not probe.rounding.tolerance < gap < math.inf:
        return False
    return gap > _FLOOR_MARGIN * _floor(probe, *sides[0])


def _floor(probe: Probe, cut: list[Rows], trial: Trial) -> float:
    jittered = (probe.gradient(cut, trial._replace(jitter=sign)) for sign in (1, -1))
    return max(distance(probe.gradient(cut, trial), each) for each in jittered)


def _distinct(parts: dict[Key, Part]) -> list[tuple[Key, Part]]:
    """One from each line, since a small term would hide behind a large one."""
    by_line = {(p.origin.calls or key, p.is_product): (key, p) for key, p in parts.items()}
    return list(by_line.values())[-_MOST_PARTS:]


def _cuts(rows: Rows) -> list[list[Rows]]:
    """Unequal ones first, or a count of micro-batches would pass for a count of samples."""
    size = len(rows)
    edges = dict.fromkeys([max(1, size // 3), size - 1, *range(1, min(size, FEW_ROWS))])
    return [[rows[:edge], rows[edge:]] for edge in edges]


class _Comparison:
    """One part of the loss, on some samples whole and in two pieces."""

    def __init__(self, probe: Probe, rows: Rows, trial: Trial, part: Part, definition: str) -> None:
        self._probe = probe
        self._rows = rows
        self._trial = trial
        self._part = part
        self._line = part.origin.line() if part.origin.calls else definition
        self._pieces: list[Rows] = []
        self._limit = 0.0

    def finding(self) -> Finding:
        probe, rows, trial = self._probe, self._rows, self._trial
        # Two cuts, since a count may suit one by chance. A piece with no target may give 0 / 0.
        finite = (cut for cut in _cuts(rows) if math.isfinite(probe.gradient(cut, trial).scale))
        cuts = list(islice(finite, 2))
        whole = probe.measure(rows, trial)
        if not math.isfinite(probe.gradient([rows], trial).scale):
            return NO_GRADIENT
        if len(cuts) < 2 and not whole.draws and any(map(self._is_nan, chain(*_cuts(rows)))):
            return self._fault(WRONG_COUNT if self._part.declared else COUPLED, math.nan)
        if not cuts:
            return NO_GRADIENT
        try:
            shapes = {probe.measure(piece, trial).shape for cut in cuts for piece in cut}
            matched("loss", [whole.shape, *shapes - {whole.shape}])
        except UnmatchedLoopError as error:
            return Finding("unmatched terms", str(error))
        self._pieces = pieces = max(cuts, key=lambda cut: self._gap([rows], cut, trial))
        # One row alone may have no gradient, as in a contrastive loss.
        larger = max([rows], pieces, key=lambda cut: probe.gradient(cut, trial).scale)
        if not probe.gradient(larger, trial).scale:
            return NO_GRADIENT
        first, second = (probe.measure(piece, trial) for piece in pieces)
        gap = self._gap([rows], pieces, trial)
        if (whole.count or 0) != (first.count or 0) + (second.count or 0):
            gap = max(gap, self._gap([rows, pieces[0]], [*pieces, pieces[0]], trial))
        if gap <= probe.rounding.tolerance:
            return Finding(PASSED)
        if probe.samples.limit == 1 and not self._gap([rows], pieces[:1], trial):
            return undecided("`collate` or the loss reads only the first sample of a batch")
        if not probe.repeats(rows, trial):
            return undecided("the loss gave two different gradients for the same batch and seed")
        floor = _floor(probe, larger, trial)
        self._limit = max(probe.rounding.tolerance, _FLOOR_MARGIN * floor)
        if gap <= self._limit:
            return Finding(PASSED) if floor < _HIGHEST_FLOOR else NO_GRADIENT
        if not self._noise_explains():
            return self._fault(self._cause(), gap)
        return self._interaction()

    def _is_nan(self, piece: Rows) -> bool:
        """Whether it is, though it claims to be a mean over something."""
        found = self._probe.measure(piece, self._trial)
        part = found.parts.get(self._trial.key)  # type: ignore[arg-type]
        return bool(found.count and part and part.total.isnan().any())

    def _noise_explains(self) -> bool:
        """Whether a sample gets other noise at another place in a batch."""
        probe, trial, cuts = self._probe, self._trial, ([self._rows], self._pieces)
        found = [probe.measure(rows, trial) for cut in cuts for rows in cut]
        if any(each.is_free for each in found) and any(
            distance(probe.gradient(cut, trial), probe.gradient(cut, trial._replace(seed=-seed)))
            > probe.rounding.tolerance
            for seed in range(1, _SEEDS + 1)
            for cut in cuts
        ):
            return True
        return probe.state.modules.scatters or (any(m.draws for m in found) and self._sees_order())

    def _cause(self) -> str:
        is_padded = not self._probe.samples.are_alike(self._rows)
        counts = [self._probe.measure(rows, self._trial).count or 0 for rows in self._pieces]
        if (
            is_padded
            and (self._probe.measure(self._rows, self._trial).count or 0)
            > sum(counts) * _COUNT_ROUNDING
        ):
            return PADDING  # Some of it is counted.
        if self._is_combination([self._rows], self._pieces, self._trial):
            is_given = self._part.declared or self._part.divisor is None
            return PADDING if is_padded and not is_given else WRONG_COUNT
        if (interaction := self._interaction()).is_fault:
            return interaction.outcome
        # Padding would have shown in the few samples that came before these.
        is_few = len(self._rows) <= FEW_ROWS
        return PADDING if is_padded and is_few and not self._sees_order() else COUPLED

    def _sees_order(self) -> bool:
        rows = self._rows
        orders = (rows[::-1], rows[1:] + rows[:1])
        return any(self._gap([rows], [other], self._trial) > self._limit for other in orders)

    def _interaction(self) -> Finding:
        """Whether a sample's gradient changes with its partner, all else being equal.

        AA and BB hold the same samples, at the same places and with the same noise, as AB and BA.
        """
        probe, rows, is_told = self._probe, self._rows, False
        few = rows[:: -(-len(rows) // FEW_ROWS)]
        pairs = [(a, b) for a in few for b in reversed(few) if a < b] or [(rows[0], rows[0])]
        pairs.sort(key=lambda pair: not probe.samples.are_alike(pair))
        fault, is_even = None, True
        for seed, (a, b) in zip(range(_SEEDS), cycle(pairs)):
            trial = self._trial._replace(seed=seed)
            # With both in between, every batch is padded alike.
            between = () if probe.samples.are_alike((a, b)) else (a, b)
            same, mixed = [(a, *between, a), (b, *between, b)], [(a, *between, b), (b, *between, a)]
            gap = self._gap(same, mixed, trial)
            if gap <= max(self._limit, probe.rounding.tolerance):
                is_told = True
            elif len({probe.measure(each, trial).draws for each in same + mixed}) > 1:
                is_even = False
            elif fault is None:
                if gap > _FLOOR_MARGIN * _floor(probe, mixed, trial):
                    is_reweighted = self._part.declared and self._is_combination(mixed, same, trial)
                    fault = self._fault(WRONG_COUNT if is_reweighted else COUPLED, gap)
                else:
                    is_told = True
        # Where the number of draws follows the samples, equal ones may be chance.
        if fault and is_even:
            return fault
        return Finding(PASSED) if is_told else _UNEVEN_NOISE

    def _is_combination(self, target: list[Rows], pieces: list[Rows], trial: Trial) -> bool:
        """Whether other weights for the pieces' gradients would give the target's."""
        basis = [self._probe.measure(rows, trial).sketch for rows in pieces]
        return distance_to_span(self._probe.gradient(target, trial), basis) <= self._limit

    def _gap(self, first: list[Rows], second: list[Rows], trial: Trial) -> float:
        return distance(self._probe.gradient(first, trial), self._probe.gradient(second, trial))

    def _fault(self, outcome: str, gap: float) -> Finding:
        cause, fix = _CAUSES[outcome]
        fix += _SEVERAL_MEANS * (outcome == COUPLED and self._part.declared)
        change = f"changed by {gap:.2%}" if math.isfinite(gap) else "became NaN"
        return Finding(
            outcome,
            f"{cause} ({self._line}): the gradient of a few samples {change} when they "
            f"were grouped differently, so the run would depend on the layout. {fix}",
        )
