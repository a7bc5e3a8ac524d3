"""Proves rules with the noise on, and finds the side of the padding and the order of a fold.

With the right rules, samples A and B give the same gradient as AB, as BA, and as AA and BB apart.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations, product

from samestep.data.pack import Form
from samestep.engine.audit.probe import Trial
from samestep.engine.audit.samples import Rows
from samestep.engine.audit.sketches import Vector, distance, mean_of
from samestep.engine.noise.survey import identity_of
from samestep.engine.noise.trials import Trials
from samestep.errors import is_out_of_memory
from samestep.noise.recording import Contrast
from samestep.noise.rules import Rule, Site, Tie

_FLOOR_MARGIN, _CLEARLY = 2, 10
# Views of a sample that are concatenated, and heads or copies that follow the sample axis.
_MOST_VIEWS, _MOST_INNER = 10, 64

_UNPROVEN = Rule(
    Tie.NONE,
    problem="a sample gets other noise from it beside other samples, as when rows are sorted, "
    "selected or padded in the middle, when the draw picks a place in the padded width, or when a "
    "loop over that width runs backwards or shares its dropout module with another",
)


class Proof:
    def __init__(
        self,
        trials: Trials,
        pairs: list[Rows],
        rules: Mapping[Site, Rule],
        *,
        has_coins: bool = False,
    ) -> None:
        """`has_coins`: some draw may change nothing in a few samples."""
        self.rules = dict(rules)
        self._has_coins = has_coins
        self._trials = trials
        self._pairs = pairs
        self._baseline = 0.0

    def holds(self, off: Collection[Site] = (), *, thorough: bool = True) -> bool:
        gap, tolerance = self._gap(off), self._trials.rounding.tolerance
        limit = max(tolerance, _FLOOR_MARGIN * self._baseline)
        return gap <= limit or (thorough and gap < math.inf and gap <= self._floor(off))

    def holds_without(self, sites: Collection[Site]) -> bool:
        """If not, the cause lies elsewhere. If so, what remains is taken for rounding."""
        holds = self.holds(sites)
        self._baseline = self._gap(sites) if holds else 0.0
        return holds

    def is_nan(self, off: Collection[Site]) -> bool:
        return self._gap(off) == math.inf

    def mend(self, sites: list[Site], shares: Mapping[Site, int]) -> None:
        """Switch them on in order, each with a rule that holds, or none.

        `shares` has the greatest common divisor of what a sample takes of each sample axis.
        """
        alike = defaultdict(list)
        for site in sites:
            rule = self.rules[site]
            alike[rule.tie, rule.axes, rule.sizes, site.ordinal].append(site)
        waiting = list(alike.values())
        while waiting:
            group = waiting.pop(0)
            later = [site for each in waiting for site in each]
            if self._choose(group, later, shares[group[0]]):
                continue
            apart = defaultdict(list)
            for site in group:
                apart[identity_of(site)].append(site)
            if len(apart) == 1:
                self.rules |= dict.fromkeys(group, _UNPROVEN)
                return  # A step that is cut stops here, and one that is not needs no more.
            halves = list(apart.values())
            middle = len(halves) // 2
            waiting[:0] = [
                [s for each in half for s in each] for half in (halves[:middle], halves[middle:])
            ]

    def _choose(self, group: list[Site], off: list[Site], share: int) -> bool:
        first, gaps = self.rules[group[0]], {}
        # Where this draw hardly shows, the others' side is the better guess.
        is_left = any(rule.from_end for rule in self.rules.values())
        for rule in _variants(first, share, is_left):
            self.rules |= dict.fromkeys(group, rule)
            gaps[rule] = self._gap(off)
            if gaps[rule] <= max(self._trials.rounding.tolerance, _FLOOR_MARGIN * self._baseline):
                return True
        self.rules |= dict.fromkeys(group, min(gaps, key=gaps.__getitem__))
        if self.holds(off):
            return True
        self.rules |= dict.fromkeys(group, first)
        return False

    def is_faint(self, sites: Collection[Site]) -> bool:
        """Whether these draws hardly move the gradient, so that nothing is proven of them."""
        on, off = (self.gradient(self._pairs, each, Trial()) for each in ((), sites))
        return distance(on, off) <= _CLEARLY * self._trials.rounding.tolerance

    def gradient(
        self, cut: list[Rows], off: Collection[Site], trial: Trial, contrast: Contrast | None = None
    ) -> Vector:
        passes = {
            rows: self._trials.keyed(rows, self.rules, off, trial, contrast)
            for rows in dict.fromkeys(cut)
        }
        found = [passes[rows].measured for rows in cut]
        vector = mean_of([each.sketch for each in found], sum(each.count or 0 for each in found))
        return (
            vector._replace(scale=math.inf)
            if any(p.has_misfit for p in passes.values())
            else vector
        )

    def _gap(self, off: Collection[Site]) -> float:
        def gap(a: int, b: int, contrast: Contrast | None) -> float:
            apart = self.gradient([(a, a), (b, b)], off, Trial(), contrast)
            others = [((a, b), Trial()), ((b, a), Trial())]
            if any(rule.row_axis is not None for rule in self.rules.values()):
                others.append(((a, b), Trial(form=Form(per_row=1))))
            mixed = (self.gradient([each, each], off, trial, contrast) for each, trial in others)
            return max(distance(apart, each) for each in mixed)

        return self._worst(gap)

    def _floor(self, off: Collection[Site]) -> float:
        """How far rounding alone moves the gradient."""

        def floor(a: int, b: int, contrast: Contrast | None) -> float:
            trials = (Trial(jitter=n) for n in (0, 1, -1))
            plain, *jittered = (self.gradient([(a, b)], off, each, contrast) for each in trials)
            return max(distance(plain, each) for each in jittered)

        return _FLOOR_MARGIN * self._worst(floor)

    def _worst(self, measure: Callable[[int, int, Contrast | None], float]) -> float:
        found = [measure(a, b, None) for a, b in self._pairs]
        for (a, b), is_flipped in product(self._pairs, (False, True) * self._has_coins):
            # The loss may not be made for such extremes, which then prove nothing.
            try:
                found += filter(math.isfinite, [measure(a, b, Contrast(a, is_flipped))])
            except Exception as error:
                if is_out_of_memory(error):
                    raise
        return max(found, default=0.0)


def _variants(rule: Rule, share: int, is_left: bool) -> Iterator[Rule]:
    """The likeliest first."""
    ragged = [] if rule.is_packed else sorted(rule.ragged)
    sizes = [0, len(ragged), *range(1, len(ragged))]
    sides = [frozenset(axes) for n in dict.fromkeys(sizes) for axes in combinations(ragged, n)]
    sides.sort(key=lambda axes: is_left and len(axes) < len(ragged))
    folds = [(rule.tie, rule.factor)]
    if rule.tie is Tie.AXIS and (share > 1 or rule.axes[0] in rule.ragged):
        factors = [n for n in range(2, min(share, _MOST_INNER) + 1) if share % n == 0]
        folds += [(Tie.INNER, 1), *((Tie.AXIS, n) for n in factors if n <= _MOST_VIEWS)]
        folds += [(Tie.INNER, n) for n in factors if rule.axes[0] in rule.ragged]
    if rule.is_fused:
        yield rule  # It needs a mask that shows each sample's length.
        rule = rule._replace(is_fused=False)
    for tie, factor in folds:
        for from_end in sides if rule.tie is not Tie.LOOP else sides[:1]:
            yield rule._replace(tie=tie, factor=factor, from_end=from_end)
