"""Tells a schedule that was made for a branch alone from one that counts the whole run."""

import math
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from samestep.checkpoint.compat import inner_schedulers, with_inner
from samestep.errors import CheckpointError

_LENGTHS = ("T_max", "total_iters", "total_steps", "anneal_epochs")
_ROUNDING = 1e-9


class Trial(NamedTuple):
    """A branch's new schedule, stepped through the whole run."""

    scheduler: Any
    rates: list[list[float]]
    """Each group's, after 0, 1, ... steps. It may end early."""
    done: int
    left: int
    """0 if that is not known."""
    parents_share: float
    """The parent's rate at the branch, as a share of its base rate."""
    has_parents_arguments: bool

    def check(self) -> None:
        done, left = self.done, self.left
        highest = list(map(max, self.rates))
        own = self.rates[done : done + max(left, 1)]
        if left and (end := self._early_end(highest)):
            problem = f"ends after {end} of its steps, and the branch has {left} left"
        elif own and min(map(min, own)) < -_ROUNDING * max(highest):
            problem = f"would take the rate below zero, to {min(map(min, own)):.4g}"
        elif left and own and max(map(max, own)) <= 0 < max(highest):
            problem = "would keep the rate at zero throughout the branch"
        else:
            return
        raise CheckpointError(
            f"The {type(self.scheduler).__name__} {problem}. A schedule counts from the start of "
            f"the whole run, and {done} of its steps are taken. Make it over all of them, as in "
            f"`LambdaLR(optimizer, lambda n: max(0, min(1, ({done + (left or 1)} - n) / "
            f"{left or 1})))`, or use none for a constant rate."
        )

    def _early_end(self, rates: list[float]) -> int | None:
        scheduler, done, left = self.scheduler, self.done, self.left
        if self._is_the_parents():
            return None
        warms_up = isinstance(scheduler, LinearLR) and scheduler.start_factor < scheduler.end_factor
        is_decay = not warms_up and not hasattr(scheduler, "factor")
        if is_decay and any(getattr(scheduler, name, None) == left for name in _LENGTHS):
            return left
        if (end := _end_of_cosine(scheduler)) and (end == left or end <= min(done, left)):
            return end  # Then it would rise again.
        # A new warm-up may begin at zero, at the branch's own step.
        is_zero = len(rates) > left + 1 > 2 and min(rates[1:left]) > 0 >= rates[left]
        if is_zero and (left != done or rates[left + 1] <= 0):
            return left
        if hasattr(scheduler, "gamma") or not (end := _start_of_floor(rates)):
            return None
        if end > done:
            return end if end == left else None
        # All of the decay lies in the past, where the parent may have had a like one.
        return end if self.parents_share >= 1 or left / 2 < end <= left + 1 else None

    def _is_the_parents(self) -> bool:
        """But for its base rate. Functions are no arguments, so their values must agree too."""
        if not self.has_parents_arguments:
            return False
        if not any(hasattr(part, "lr_lambdas") for part in with_inner([self.scheduler])):
            return True
        base = float(self.scheduler.optimizer.param_groups[0].get("initial_lr", 0))
        now = self.rates[self.done : self.done + 1]
        return bool(now) and math.isclose(now[0][0], base * self.parents_share, rel_tol=1e-6)


def _end_of_cosine(scheduler: Any) -> int | None:
    start = 0
    if isinstance(scheduler, SequentialLR):
        start = max(scheduler.state_dict()["_milestones"], default=0)
        scheduler = inner_schedulers(scheduler)[-1]
    return start + scheduler.T_max if isinstance(scheduler, CosineAnnealingLR) else None


def _start_of_floor(rates: list[float]) -> int | None:
    """Where a gradual decay gives way to a constant rate. A single drop is none."""
    end = len(rates) - 1
    while end > 0 and math.isclose(rates[end - 1], rates[-1], rel_tol=_ROUNDING):
        end -= 1
    is_floor = 2 <= end < len(rates) - 1 and rates[end - 2] > rates[end - 1] > rates[end]
    return end if is_floor else None
