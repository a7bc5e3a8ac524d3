"""Finds each draw's sample axis: the one that grows when a sample is repeated.

No size is ever compared with the number of rows, so none that equals it by chance can mislead.
"""

from collections import defaultdict
from collections.abc import Mapping

from samestep.data.pack import Form
from samestep.engine.audit.samples import Rows
from samestep.engine.noise.placed import placed_rule
from samestep.engine.noise.trials import Pass, Trials
from samestep.errors import is_out_of_memory
from samestep.noise.recording import Seen
from samestep.noise.rules import Rule, Shape, Site, Tie

Identity = tuple[int, int, int]
"""A site but for its lines: code may reach one draw by one line with padding, another without."""

_MIXES = Rule(Tie.NONE, problem="it pairs or shuffles the samples of a micro-batch", mixes=True)
_UNEVEN = Rule(Tie.NONE, problem="its size or its number of calls follows the batch unevenly")
_PACKED = Rule(
    Tie.NONE,
    problem="it has so many values for one sample and so many for the next, with no padding (write "
    "`dropout(x)[mask]`, not `dropout(x[mask])`; samples that are packed end to end need the "
    "plan's exact `lengths`, and one value for each unit of length)",
)


def identity_of(site: Site) -> Identity:
    return site.module, site.ordinal, site.ndim


class Survey:
    """The draws of batches of two: a sample with itself, or with the smallest."""

    def __init__(self, trials: Trials, known: Mapping[Site, Rule], rows_allowed: int) -> None:
        self.pairs: list[Rows] = []
        self.error: Exception | None = None
        self._trials = trials
        self._known = known
        self._rows_allowed = rows_allowed
        self._passes: dict[tuple[Rows, Form | None], Pass | None] = {}
        self._draws: dict[tuple[Rows, Form | None], dict[Identity, list[Seen]]] = {}

    def add(self, row: int) -> None:
        for pair in dict.fromkeys([(row, row), (row, self._trials.samples.chosen[0])]):
            if pair not in self.pairs and self.run(pair):
                self.pairs.append(pair)

    def run(self, rows: Rows, form: Form | None = None) -> Pass | None:
        """None if these samples do not go together, or do not fit."""
        if (key := (rows, form)) not in self._passes:
            self._passes[key], self._draws[key] = None, defaultdict(list)
            try:
                self._passes[key] = found = self._trials.shapes(rows, self._known, form)
            except Exception as error:
                if is_out_of_memory(error) and self._trials.state.modules.has_shards:
                    raise
                self.error = self.error or error.with_traceback(None)
                return None
            for seen in found.seen:
                self._draws[key][identity_of(seen.call.site)].append(seen)
        return self._passes[key]

    def seen(self) -> list[Seen]:
        return [each for found in self._passes.values() if found for each in found.seen]

    def shapes(self, rows: Rows, identity: Identity, form: Form | None = None) -> list[Shape]:
        return [seen.shape for seen in self._draws[rows, form].get(identity, ())]

    def beside(self, pair: Rows, identity: Identity | None = None) -> Rows | None:
        """A batch like `pair` with another number of rows."""
        sizes = [(*pair, pair[-1]), pair[:1]] if pair[0] == pair[1] else [(*pair, pair[-1])]
        for rows in sizes if self._rows_allowed > 2 else reversed(sizes):
            if self.run(rows) and (identity is None or self.shapes(rows, identity)):
                return rows
        return None

    def rule(self, identity: Identity) -> Rule | None:
        """With rows outermost and padding at the end. None if no pass has made the draw."""
        pairs = [pair for pair in self.pairs if self.shapes(pair, identity)]
        if not pairs:
            return None
        pure = [pair for pair in pairs if pair[0] == pair[1]]
        base = (pure or pairs)[0]
        kinds = {seen.kind for seen in self._draws[base, None][identity]}
        if placed := self._placed(identity, pairs, kinds):
            return placed
        if (other := self.beside(base, identity)) is None:
            return _UNEVEN
        rule = _compared(self.shapes(base, identity), self.shapes(other, identity), len(other))
        if rule.axes and "randperm" in kinds:
            return _MIXES
        if rule.axes:
            rule = self._packed(rule, identity, pure) or rule
        if rule.tie is Tie.AXIS and len(rule.axes) > 1:
            return _MIXES
        shapes = [shape for pair in pairs for shape in self.shapes(pair, identity)]
        if rule.tie is Tie.NONE:
            return rule
        if rule.tie is Tie.AXIS and not all(rule.divides(shape, 2, None) for shape in shapes):
            return _PACKED
        calls = {len(self.shapes(pair, identity)) for pair in pairs}
        if rule.tie is Tie.LOOP and len(calls) > 1:
            return _UNEVEN
        sizes = common_sizes([rule.share(shape, 2) for shape in shapes])
        if rule.tie is Tie.PACKED:
            sizes = tuple(-1 if n in rule.axes else s for n, s in enumerate(sizes, -len(sizes)))
        is_square = kinds == {"attention"} and all(shape[-1] == shape[-2] for shape in shapes)
        return rule._replace(
            sizes=sizes,
            calls=calls.pop() if rule.tie is Tie.SHARED and len(calls) == 1 else rule.calls,
            is_fused=is_square and rule.axes == (-4,) and sizes[0] == 1 and len(sizes) == 4,
        )

    def _placed(self, identity: Identity, pairs: list[Rows], kinds: set[str]) -> Rule | None:
        """If the draw follows the shape that `pack` is told to make."""
        for pair in pairs:
            plain = self.run(pair)
            assert plain is not None
            if not (packing := plain.packer.packing) or not plain.packer.placements:
                return None
            forms = [None, Form(filling=1), *[Form(per_row=1)] * packing.has_rows]
            passes = [self.run(pair, form) for form in forms]
            shapes = [self.shapes(pair, identity, form) for form in forms]
            if all(shapes):
                if all(each == shapes[0] for each in shapes):
                    return None
                placements = [each.packer.placement for each in passes if each]
                every = [shape for each in pairs for shape in self.shapes(each, identity)]
                return placed_rule(shapes, placements, common_sizes(every), kinds)
        return _UNEVEN

    def _packed(self, rule: Rule, identity: Identity, pure: list[Rows]) -> Rule | None:
        """If two samples together take as much as they do apart."""
        own = {pair[0]: self.shapes(pair, identity)[0][rule.axes[0]] // 2 for pair in pure}
        lengths = self._trials.samples.lengths
        extra = set() if lengths is None else {size - int(lengths[n]) for n, size in own.items()}
        is_packed = any(
            own[a] != own[b] and shapes[0][rule.axes[0]] == own[a] + own[b]
            for a, b in self.pairs
            if a in own and b in own and (shapes := self.shapes((a, b), identity))
        )
        if len(extra) == 1 and (is_packed or (len(rule.axes) > 1 and 1 not in own.values())):
            return Rule(Tie.PACKED, rule.axes, extra.pop())
        return _PACKED if is_packed else None


def common_sizes(shapes: list[Shape]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))


def _compared(two: list[Shape], other: list[Shape], rows: int) -> Rule:
    """From the draws of one place for two rows, and for `rows`."""
    if len(two) != len(other):
        is_loop = len(two) * rows == len(other) * 2 and set(two) == set(other)
        return Rule(Tie.LOOP, calls=len(two) // 2) if is_loop and len(two) % 2 == 0 else _UNEVEN
    found = set()
    for first, second in zip(two, other, strict=True):
        axes = tuple(n for n in range(-len(first), 0) if first[n] != second[n])
        if any(first[n] % 2 or first[n] * rows != second[n] * 2 for n in axes):
            return _MIXES if any(first[n] * rows**2 == second[n] * 4 for n in axes) else _UNEVEN
        found.add(axes)
    if len(found) > 1:
        return _UNEVEN
    axes = found.pop()
    return Rule(Tie.AXIS if axes else Tie.SHARED, axes)
