"""The draws of a trial pass, from which rules are learned."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.noise.counters import Draw, Grid
from samestep.noise.draws import Draws, Keyed, Rows
from samestep.noise.rules import Call, Rule, Rules, Shape, Site, Tie
from samestep.noise.stack import Place

_SHARED = Rule(Tie.SHARED)
_COINS = ("uniform_", "bernoulli", "bernoulli_", "native_dropout")
_NEAR_THE_END = 2.0**-10


class Seen(NamedTuple):
    call: Call
    shape: Shape
    kind: str
    """The operator's name."""
    entry: int | None


class Contrast(NamedTuple):
    """Makes every coin fall one way for one sample, and the other way for all others.

    A coin that falls rarely would otherwise leave no trace in a few samples, right or wrong.
    """

    row: int
    is_flipped: bool


class _Contrasted(Draw):
    is_first: Tensor

    def ones(self, probability: float) -> Tensor:
        return (super().ones(0.5).bool() == self.is_first).int()

    def uniform(self, dtype: torch.dtype, stream: int = 0) -> Tensor:
        edge = max(_NEAR_THE_END, torch.finfo(dtype).eps) * (1 + super().uniform(dtype, stream))
        return torch.where(self.ones(0.5).bool(), edge, 1 - edge)


class Recording(Draws):
    """Every draw is keyed. One whose site is `off` gives all its elements one value."""

    def __init__(
        self, rules: Rules, rows: Rows, off: Collection[Site], contrast: Contrast | None = None
    ) -> None:
        super().__init__(rules, rows)
        self.seen: list[Seen] = []
        self.has_misfit = False
        self._off = off
        self._contrast = contrast

    def _draw(self, keyed: Keyed, shape: Shape, device: torch.device, kind: str) -> Draw:
        rule, contrast = keyed.rule, self._contrast
        if contrast is None or kind not in _COINS or keyed.is_off or rule.tie is Tie.SHARED:
            return super()._draw(keyed, shape, device, kind)
        marks = ((self.rows.positions == contrast.row) != contrast.is_flipped).astype(np.uint64)
        alike, marked = (
            Grid(self._vectors(keyed, own), self.step_key, device) for own in (marks * 0, marks)
        )
        draw = _Contrasted(shape, alike, keyed.key)
        draw.is_first = (marked.lines + marked.last != alike.lines + alike.last).view(shape)
        return draw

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
            if not is_extra and rule.divides(shape, self._size, self.placed(rule)):
                return self._key(call, rule, shape)
            self.has_misfit = True
        return self._key(call._replace(nth=0), _SHARED, shape)._replace(is_off=True)
