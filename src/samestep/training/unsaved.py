"""Stops a run whose loop moves a scheduler or a weight average that its checkpoints leave out.

An optimizer does not know its schedulers, nor a model its averages, so the heap is searched.
"""

import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LRScheduler
from torch.optim.swa_utils import AveragedModel

from samestep.checkpoint.compat import with_inner
from samestep.checkpoint.settings import step_needs_argument
from samestep.data.batches import leaves_in
from samestep.engine.findings import UNSAVED_STATE, how_to_accept
from samestep.errors import InputError
from samestep.modules.compat import plain_optimizer
from samestep.training.state import State
from samestep.training.unsaved_weights import is_saved

# A count that no state holds by chance, and that float32 can.
_MARK = 13_579_753
_FREE_SEARCHES = 8


class Unsaved:
    """Make it once the run has resumed. A scheduler that is never stepped is no fault."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._optimizers = state.optimizers()
        self._targets: list[Any] = []
        """What a scheduler or an average refers to: an optimizer, its wrapper, or a class."""
        self._known: dict[int, Any] = {}
        self._schedulers: list[tuple[Any, dict[str, Any]]] = []
        self._averages = WeakKeyDictionary[AveragedModel, int | None]()
        """Each one's count when it was last seen, or None once it is known to be saved."""
        self._rates: list[float] | None = None
        self._searches = 0
        self._search()
        self._references = self._count_references()

    def note_update(self) -> None:
        if self._schedulers:
            self._rates = self._read_rates()

    def check(self, number: int) -> None:
        """Call it before an update or a save."""
        # One that is made midway adds a reference.
        if self._count_references() != self._references:
            self._searches += 1
            if self._searches <= _FREE_SEARCHES or self._searches.bit_count() == 1:
                self._search()
                self._references = self._count_references()
        if self._schedulers:
            self._schedulers = [each for each in self._schedulers if self._rests(*each, number)]
        for average, before in list(self._averages.items()) if self._averages else ():
            if before is None:
                continue
            self._averages[average] = now = int(average.n_averaged)
            if now > before and self._is_saved_for_good(average, number):
                self._averages[average] = None

    def _rests(self, scheduler: Any, before: dict[str, Any], number: int) -> bool:
        """False once it is known to need no more watching."""
        now = _counts(scheduler)
        if now == before:
            return True
        if not isinstance(scheduler, LRScheduler) and self._rates in (None, self._read_rates()):
            return True  # It may only be a meter.
        moved = [name for name in now if now[name] != before.get(name)]
        if _is_told_the_time(scheduler) or _shows_in(self._state.dump, scheduler, moved):
            return False
        raise _refusal(
            f"Step {number}: the loop steps a {type(scheduler).__name__} that is not in the run's "
            "`state`, so a resume would start its schedule again. Make it before the run, and add "
            'it: `state={..., "scheduler": scheduler}`. One that counts updates goes to the '
            "`Learner` instead, which steps it."
        )

    def _is_saved_for_good(self, average: AveragedModel, number: int) -> bool:
        """False if a variable of the loop holds its count for now. Raises if anything is lost."""
        title = f"Step {number}: the loop updates an {type(average).__name__}"
        if not is_saved(average, self._state):
            raise _refusal(
                f"{title} that is not in the run's `state`, so a resume would lose the average. "
                'Make it before the run, and add it: `state={..., "average": ema}`. Its first '
                "`update_parameters` starts the average, however late that comes."
            )
        count = int(average.n_averaged)
        average.n_averaged.fill_(_MARK)
        try:
            if _holds_count(self._state.dump(), _MARK):
                return True
        finally:
            average.n_averaged.fill_(count)
        if _holds_count(self._state.dicts(), count):
            return False
        raise _refusal(
            f"{title} whose count, `n_averaged`, is not in the run's `state`, so a resume would "
            "start the average again. Put the whole of it there, and not its `module`."
        )

    def _search(self) -> None:
        own = set(map(id, self._optimizers))
        listed = set(map(id, [*with_inner(self._state.schedulers()), *self._state.modules().all]))
        # An instance refers to its class.
        sought = [*self._optimizers, *_kinds_of(AveragedModel)]
        self._targets = list(sought)
        while sought:
            holders, sought = _holders(sought), []
            for found in holders:
                kind = type(found)
                if id(found) in listed or id(found) in self._known:
                    continue
                if issubclass(kind, Optimizer):
                    if id(plain_optimizer(found)) in own and found not in self._targets:
                        sought.append(found)
                        self._targets.append(found)
                elif issubclass(kind, AveragedModel):
                    if hasattr(found, "n_averaged") and not found.n_averaged.is_meta:
                        self._averages.setdefault(found, int(found.n_averaged))
                elif _has_step(kind) and _is_scheduler_of(found, own):
                    self._known[id(found)] = found
                    self._schedulers.append((found, _counts(found)))
        self.note_update()

    def _count_references(self) -> tuple[int, int]:
        # A new average may take the place, and so the reference, of one that is gone.
        return sum(map(sys.getrefcount, self._targets)), len(self._averages)

    def _read_rates(self) -> list[float]:
        return [float(g["lr"] or 0) for each in self._optimizers for g in each.param_groups]


def _refusal(message: str) -> InputError:
    return InputError(f"{message} {how_to_accept(UNSAVED_STATE)}")


def _holders(objects: list[Any]) -> list[Any]:
    """What refers to them, directly or through its `__dict__`. Each call walks the heap, in C."""
    found = gc.get_referrers(*objects)
    dicts = [each for each in found if type(each) is dict and "__builtins__" not in each]
    return found + gc.get_referrers(*dicts) if dicts else found


def _kinds_of(base: type) -> list[type]:
    direct: list[type] = base.__subclasses__()
    return [base, *(kind for each in direct for kind in _kinds_of(each))]


def _has_step(kind: type) -> bool:
    return any(inspect.isfunction(vars(base).get("step")) for base in kind.__mro__)


def _is_scheduler_of(found: Any, optimizers: set[int]) -> bool:
    values = list(getattr(found, "__dict__", {}).values())
    held = (plain_optimizer(each) for each in values if isinstance(each, Optimizer))
    if optimizers.isdisjoint(map(id, held)):
        return False
    if isinstance(found, LRScheduler):
        return True
    # One with a model is a trainer. One whose `step` is told the time, as timm's, keeps no count.
    if isinstance(found, nn.Module) or any(isinstance(each, nn.Module) for each in values):
        return False
    try:
        return not step_needs_argument(found)
    except ValueError:  # It has no signature.
        return False


def _counts(scheduler: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(scheduler).items() if type(value) is int}


def _is_told_the_time(scheduler: Any) -> bool:
    """As in torch's example, `step(epoch + i / steps)`. Its own count is a whole number."""
    return isinstance(scheduler, CosineAnnealingWarmRestarts) and isinstance(scheduler.T_cur, float)


def _shows_in(dump: Callable[[], Any], scheduler: Any, counts: list[str]) -> bool:
    """Whether what is dumped follows those counts, through whatever object holds the scheduler."""
    attributes = vars(scheduler)
    before = {name: attributes[name] for name in counts}
    attributes.update(dict.fromkeys(counts, _MARK))
    try:
        return _holds_count(dump(), _MARK)
    finally:
        attributes.update(before)


def _holds_count(saved: Any, count: int) -> bool:
    values = (x.item() if type(x) is Tensor and x.ndim == 0 else x for x in leaves_in(saved))
    return any(isinstance(x, int | float) and x is not True and x == count for x in values)
