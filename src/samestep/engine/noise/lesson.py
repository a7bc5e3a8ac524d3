"""One round of learning: from the draws that had no rule, to a rule for each."""

import math
from collections.abc import Collection, Mapping
from functools import partial

from samestep.engine.audit.probe import Trial
from samestep.engine.audit.samples import Rows
from samestep.engine.audit.sketches import distance
from samestep.engine.findings import PASSED, Finding
from samestep.engine.noise.host_lines import lines_that_draw
from samestep.engine.noise.proof import Proof
from samestep.engine.noise.survey import Identity, Survey, common_sizes, identity_of
from samestep.engine.noise.trials import Trials
from samestep.errors import is_out_of_memory
from samestep.noise.recording import Seen
from samestep.noise.report import Report, Surprise
from samestep.noise.rules import Rule, Rules, Site, Tie

_DROPOUT = ("bernoulli_", "native_dropout", "attention")
# In a batch of two. At a rate of 0.01, ten of them fall.
_MANY_COINS = 1024
_SHARED = Rule(Tie.SHARED)
_HOST = Rule(
    Tie.NONE,
    problem="it comes from `random` or NumPy, which samestep can only seed, and it is not the same "
    "for every micro-batch",
)
_BY_ROW = Rule(
    Tie.NONE, problem="what a sample makes of it follows its row, as in `torch.arange(len(batch))`"
)
_KERNEL = Rule(Tie.NONE, problem="a kernel or a thread that samestep cannot reach makes it")


class Lesson:
    def __init__(
        self, trials: Trials, old: Rules, wanted: Report, rows_allowed: int, faint: Collection[Site]
    ) -> None:
        """`faint` are known draws to prove again."""
        self.rules = Rules(
            {site: rule for site, rule in old.by_site.items() if site not in wanted.surprises},
            dict(old.compiled),
        )
        self.doubt: str | None = None
        """Why the rules could not be proven."""
        self._unmet: list[Site] = []
        """Wanted draws that no trial made. Their pass may have taken other branches."""
        self._trials = trials
        self._old = old.by_site
        self._wanted = wanted
        self._survey = Survey(trials, dict(self.rules.by_site), rows_allowed)
        self._new = {site: self.rules.by_site[site] for site in faint if site in self.rules.by_site}
        self.faint: set[Site] = set()
        """The draws that had too little effect to be proven, as in a warm-up from 0."""

    def learn(self, kernels: Site, definition: str, *, audit: str | None) -> None:
        """`audit` is its outcome. After a fault, no rule can be proven and none needs to be."""
        self._is_audited = audit == PASSED
        survey, trials = self._survey, self._trials
        for row in trials.samples.chosen:
            survey.add(row)
        self._meet_wanted()
        if not survey.pairs:
            self._take_one_at_a_time(f"a batch of two fails ({_reason(survey.error)})")
            return
        self._name_rules()
        if kernels in self._wanted.surprises:
            self.rules.by_site[kernels] = _SHARED
        self.rules.by_site |= self._new
        self.rules.by_site |= {site: self._old[site] for site in self._unmet if site in self._old}
        hosts = self._learn_host()
        try:
            if self._reads_only_first():
                self._take_one_at_a_time("only the first sample of a batch is read")
            elif audit is None or not Finding(audit).is_fault:
                self._prove(hosts, kernels, definition)
        except Exception as error:
            if is_out_of_memory(error) and trials.state.modules.has_shards:
                raise
            self.doubt = _reason(error)

    def give_up(self, problem: str) -> None:
        self.rules.by_site |= dict.fromkeys(self._wanted.surprises, Rule(Tie.NONE, problem=problem))

    def _meet_wanted(self) -> None:
        """Add the samples that a draw was made for, until the passes make it too."""
        survey, trials = self._survey, self._trials
        for site, surprise in self._wanted.surprises.items():
            if survey.pairs and not self._is_met(site, surprise):
                for row in trials.samples.among(surprise.positions):
                    survey.add(row)
                    if self._is_met(site, surprise):
                        break
                else:
                    return  # The others may have the same cause.

    def _is_met(self, site: Site, surprise: Surprise) -> bool:
        if site.ndim < 0:
            passes = map(self._survey.run, self._survey.pairs)
            return site.ndim < -1 or any(found and site in found.host for found in passes)
        rows, identity = len(surprise.positions), identity_of(site)
        rule = self._rule(site)
        if rule is None:
            return rows == 1 and self._survey.rule((*identity[:2], site.ndim + 1)) is not None
        return rule.tie is Tie.NONE or rule.covers(surprise.shape, rows)

    def _rule(self, site: Site) -> Rule | None:
        rule, old = self._survey.rule(identity_of(site)), self._old.get(site)
        if rule is None or old is None or rule.axes != old.axes:
            return rule
        if {rule.tie, old.tie} & {Tie.NONE, Tie.ALONE} or (rule.tie is Tie.LOOP) != (
            old.tie is Tie.LOOP
        ):
            return rule
        # What has changed from step to step may change again.
        calls = None if rule.tie is Tie.SHARED and rule.calls != old.calls else rule.calls
        return rule._replace(sizes=common_sizes([rule.sizes, old.sizes]), calls=calls)

    def _name_rules(self) -> None:
        survey, known = self._survey, self.rules.by_site
        # More passes are made as rules are found, so the sites are listed afterwards too.
        for _ in range(2):
            for site in dict.fromkeys(seen.call.site for seen in survey.seen()):
                if site not in known and site not in self._new and (rule := self._rule(site)):
                    self._new[site] = rule
        for site, surprise in self._wanted.surprises.items():
            if site.ndim >= 0 and not self._is_met(site, surprise):
                self._unmet.append(site)
            elif site.ndim >= 0 and (rule := self._rule(site)):
                self._new[site] = rule
        first = survey.run(survey.pairs[0])
        assert first is not None
        for entry in {seen.entry for seen in first.seen if seen.entry is not None}:
            self.rules.compiled[entry] = [seen.call for seen in first.seen if seen.entry == entry]

    def _learn_host(self) -> list[Site]:
        """Their draws hold for the whole step, unless they grow with the rows."""
        survey, found = self._survey, dict[Site, Rule]()
        for pair in survey.pairs:
            two = survey.run(pair)
            assert two is not None
            for site in two.host.keys() - found.keys():
                other = survey.beside(pair)
                more = other and survey.run(other)
                is_shared = more and more.host.get(site) == two.host[site]
                found[site] = _SHARED if is_shared else self._host_rule(pair)
        self.rules.by_site |= found
        return list(found)

    def _host_rule(self, rows: Rows) -> Rule:
        return _HOST._replace(line=lines_that_draw(partial(self._trials.shapes, rows, {})))

    def _reads_only_first(self) -> bool:
        """As with `collate=lambda samples: samples[0]`, where nothing grows with the rows."""
        rules, chosen = self.rules.by_site.values(), self._trials.samples.chosen
        if len(chosen) < 2 or any(rule.tie is not Tie.SHARED for rule in rules):
            return False
        a, b = chosen[:2]
        proof = Proof(self._trials, [], self.rules.by_site)
        own, mixed, other = (
            proof.gradient([rows], (), Trial()) for rows in [(a, a), (a, b), (b, b)]
        )
        return distance(own, mixed) == 0 < distance(own, other)

    def _take_one_at_a_time(self, problem: str) -> None:
        rule = Rule(Tie.ALONE, problem=problem)
        sites = [*self._new, *self._wanted.surprises]
        self.rules.by_site |= dict.fromkeys(sites, rule)
        for found in filter(None, map(self._survey.run, self._survey.pairs)):
            self.rules.by_site |= dict.fromkeys(found.host, rule)

    def _prove(self, hosts: list[Site], kernels: Site, definition: str) -> None:
        rules, trials = self.rules.by_site, self._trials
        if not (pairs := self._telling_pairs()) or any(rules[s].tie is Tie.NONE for s in hosts):
            return
        # A coin for the whole step stays on, so that the same layers run.
        sites = [site for site, rule in self._new.items() if _can_be_wrong(rule)]
        seen = [each for each in self._survey.seen() if each.call.site in sites]
        proof = Proof(trials, pairs, rules, has_coins=any(map(_may_leave_no_trace, seen)))
        if proof.holds(thorough=False):
            by_line: dict[str, set[Site]] = {}
            for each in (each for each in seen if each.kind not in _DROPOUT):
                by_line.setdefault(each.call.line, set()).add(each.call.site)
            self.faint = {site for own in by_line.values() if proof.is_faint(own) for site in own}
            return
        if proof.holds_without(sites):
            proof.mend(sites, self._shares(sites))
            rules |= proof.rules
            return
        first, again, other = (proof.gradient(pairs[:1], sites, Trial(seed=n)) for n in (0, 0, 1))
        if not distance(first, again) <= trials.rounding.tolerance or trials.has_drawn_its_own:
            return
        if distance(first, other) > trials.rounding.tolerance:
            rules[kernels] = _KERNEL._replace(line=definition)
        elif hosts:
            rules |= dict.fromkeys(hosts, self._host_rule(pairs[0]))
        elif self._is_audited and not proof.is_nan(sites):
            # The audit cannot tell this from noise, since it only swaps partners there.
            rules[kernels] = _BY_ROW._replace(line=definition)

    def _telling_pairs(self) -> list[Rows]:
        """Few pairs of different samples, among which every new draw and every padding shows."""
        survey = self._survey
        identities = {identity_of(site) for site in self._new}
        mixed = [(a, b) for a, b in survey.pairs if a != b and (a, a) in survey.pairs]
        shown = {pair: self._shown(pair, identities) for pair in mixed}
        pairs: list[Rows] = []
        covered: set[tuple[Identity, int]] = set()
        while shown:
            best = max(shown, key=lambda pair: len(shown[pair] - covered))
            if pairs and shown[best] <= covered:
                break
            pairs.append(best)
            covered |= shown.pop(best)
        return pairs

    def _shown(self, pair: Rows, identities: set[Identity]) -> set[tuple[Identity, int]]:
        shown = set()
        for identity in identities:
            first, second = (self._survey.shapes((row, row), identity) for row in pair)
            if first or second or self._survey.shapes(pair, identity):
                shown.add((identity, 0))
            for one, other in zip(first, second, strict=False):
                shown |= {(identity, n) for n in range(-len(one), 0) if one[n] != other[n]}
        return shown

    def _shares(self, sites: list[Site]) -> Mapping[Site, int]:
        survey, shares = self._survey, {}
        for site in sites:
            shapes = [s for pair in survey.pairs for s in survey.shapes(pair, identity_of(site))]
            shares[site] = math.gcd(
                *(s[axis] // 2 for s in shapes for axis in self._new[site].axes)
            )
        return shares


def _may_leave_no_trace(seen: Seen) -> bool:
    """A number may be compared with a small chance, and a mask may have few elements."""
    is_mask = seen.kind in _DROPOUT
    return seen.kind in ("uniform_", "bernoulli") or (
        is_mask and math.prod(seen.shape) < _MANY_COINS
    )


def _can_be_wrong(rule: Rule) -> bool:
    return rule.tie is not Tie.NONE and (rule.tie is not Tie.SHARED or not set(rule.sizes) <= {1})


def _reason(error: Exception | None) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:200]}"
