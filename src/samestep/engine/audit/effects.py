"""Whether one pass leaves something behind for the next, which would then follow the cut."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.data.batches import tensors_in
from samestep.engine.audit.probe import Probe, Trial
from samestep.engine.audit.samples import Rows
from samestep.engine.audit.state import Change
from samestep.engine.findings import OWN_GENERATOR, Finding, side_effect
from samestep.modules.attributes import is_equal, is_plain
from samestep.modules.writes import has_moved
from samestep.rng import seeds
from samestep.rng.generators import seed_all

# A teacher that starts as a copy of its student would not move in the first step.
_NUDGE = 1.01
# A schedule that counts calls hardly moves in one.
_CALLS_AHEAD = 1000
# Of the first change. Normalising a weight twice, with an epsilon, changes it far less.
_LEAST_REPEAT = 0.01
_NAMES_SHOWN = 3


class Effects(NamedTuple):
    findings: list[Finding]
    lines: dict[int, str | None]
    """The parameters and buffers that a pass writes to, and where it does."""
    caches: set[int]


def find_effects(probe: Probe, rows: Rows, definition: str) -> Effects:
    """Call it straight after a pass over `rows`."""
    state, trial = probe.state, Trial()
    changes = state.changes()
    lines = {each.place: each.line for each in changes if each.place is not None}
    if not changes:
        return Effects([], lines, set())
    state.restore()
    slots = state.writes.slots
    changes = [each for each in changes if each.place is None or not slots[each.place].is_renormed]
    for change in changes:
        value = _copy(change.value) if change.line or change.place is not None else None
        if value is not None and value.is_floating_point():
            state.set(change, value * _NUDGE)
    values, passes = [[_copy(each.value) for each in changes]], []
    for _ in range(2):
        passes.append(probe.run(rows, trial))
        values.append([_copy(each.value) for each in changes])
    moving = [
        (change, earlier, later)
        for change, start, earlier, later in zip(changes, *values, strict=True)
        if _keeps_moving(start, earlier, later)
    ]
    blamed = [change for change, *_ in moving if change.place is not None]
    if not blamed and not state.has_drawn() and np.isfinite(passes[0].sketch).all():
        if probe.agree(*passes) and moving:
            with suppress(Exception):  # An index that is so far ahead may be out of range.
                for change, earlier, later in moving:
                    if earlier.shape == later.shape and later.dtype != torch.bool:
                        state.set(change, later + _CALLS_AHEAD * (later - earlier))
                passes[0] = probe.run(rows, trial)
        if not probe.agree(*passes) and probe.repeats(rows, trial):
            blamed = [change for change, *_ in moving] or changes
    if not blamed:
        return Effects([], lines, {place for place in lines if not slots[place].is_saved})
    return Effects([side_effect(_names(blamed), blamed[0].line or definition)], lines, set())


def find_own_generator(probe: Probe, rows: Rows) -> list[Finding]:
    batches = []
    probe.state.restore()
    for reading in range(2):
        seed_all(seeds.audit(0))
        with probe.state.passing(), probe.packer_for(rows):
            batches.append(probe.samples.collated(rows, reading))
    first, second = ([t for t in tensors_in(batch) if is_plain(t)] for batch in batches)
    if len(first) == len(second) and all(map(is_equal, first, second)):
        return []
    passes = []
    for batch in (*batches, batches[0]):
        probe.state.restore()
        passes.append(probe.run(rows, Trial(), batch))
    if probe.agree(passes[0], passes[1]) or not probe.agree(passes[0], passes[2]):
        return []
    message = (
        "the same samples gave two different batches, so the dataset or `collate` draws from a "
        "generator of its own, which follows the layout and is not resumed. Draw from the global "
        "ones, or seed it for each sample, as in "
        "`np.random.default_rng(np.random.randint(2**31))`. Give a transformers collator no `seed`."
    )
    return [Finding(OWN_GENERATOR, message)]


def _copy(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach().clone() if is_plain(value) else None
    is_numeric = isinstance(value, int | float | np.number | np.ndarray)
    array = np.array(value if is_numeric else None)
    return torch.from_numpy(array) if array.dtype.kind in "bif" else None


def _keeps_moving(start: Tensor | None, earlier: Tensor | None, later: Tensor | None) -> bool:
    if earlier is None or later is None or not has_moved(earlier, later):
        return False
    if (
        start is None
        or not start.is_floating_point()
        or not start.shape == earlier.shape == later.shape
    ):
        return True
    return not (later - earlier).abs().max() < _LEAST_REPEAT * (earlier - start).abs().max()


def _names(changes: list[Change]) -> str:
    names = list(dict.fromkeys(change.name for change in changes))
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
