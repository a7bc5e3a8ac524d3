"""The draws of a trial pass, from which rules are learned."""

from collections.abc import Collection
from typing import NamedTuple

from samestep.noise.draws import Draws, Keyed, Rows
from samestep.noise.rules import Call, Rule, Rules, Shape, Site, Tie
from samestep.noise.stack import Place

_SHARED = Rule(Tie.SHARED)


class Seen(NamedTuple):
    call: Call
    shape: Shape
    kind: str
    """The operator's name."""
    entry: int | None


class Recording(Draws):
    """Every draw is keyed. One whose site is `off` gives all its elements one value."""

    def __init__(self, rules: Rules, rows: Rows, off: Collection[Site]) -> None:
        super().__init__(rules, rows)
        self.seen: list[Seen] = []
        self.has_misfit = False
        self._off = off

    def _call(self, place: Place, shape: Shape, kind: str) -> Call:
        assert self._state is not None
        call = self._state.count(place, len(shape))
        self.seen.append(
            Seen(call, shape, kind, None if place.entry is None else self._entry(place))
        )
        return call

    def _apply(self, call: Call, shape: Shape) -> Keyed:
        rule = self.rules.by_site.get(call.site, _SHARED)
        if call.site not in self._off and rule.tie not in (Tie.NONE, Tie.ALONE):
            is_extra = rule.tie is Tie.LOOP and call.nth >= self._size * (rule.calls or 0)
            if not is_extra and rule.divides(shape, self._size, self.lengths):
                return self._key(call, rule, shape)
            self.has_misfit = True
        return self._key(call._replace(nth=0), _SHARED, shape)._replace(is_off=True)
