"""One global batch, as the user's loop sees it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from samestep.arguments import one_of, optional_whole_number, whole_number
from samestep.checkpoint.best import Score
from samestep.checkpoint.store import check_name
from samestep.data.plan import StepSamples
from samestep.engine.passes import Counts
from samestep.errors import InputError
from samestep.loggers.metrics_file import Row
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.training.learner import Learner
from samestep.training.rows import as_number, row_of, validation_in

Update = Callable[["StepRecord", Learner, Loss, Counts | None], Result]


@dataclass(slots=True)
class StepRecord:
    """What the loop has done in a step, and has asked for."""

    samples: StepSamples
    is_last: bool
    updates: int = 0
    loss: float = math.nan
    row: Row = field(default_factory=dict)
    validation: tuple[str, float] | None = None
    """What the progress line is to show of the row."""
    saves: dict[str | None, list[int]] = field(default_factory=dict)
    """Each checkpoint's name, with the parameters' versions when it was asked for."""
    scores: dict[str, Score] = field(default_factory=dict)
    scored: dict[str, list[bytes]] = field(default_factory=dict)
    """For each of those, the digests of the parameters when it was given."""
    finishes: bool = False
    has_exchanged: bool = False
    """Whether the ranks have met in this step, and so have heard of any request to stop."""
    at_break: tuple[int, list[int]] | None = None
    """The number of updates, and the parameters' versions, when the loop was left."""
    has_ended: bool = False

    @property
    def number(self) -> int:
        return self.samples.number

    @property
    def is_untouched(self) -> bool:
        return not (self.updates or self.row or self.saves or self.finishes)

    def require_scored(self, digests: list[bytes]) -> None:
        """`digests` are those of the weights that the step ends with."""
        for name in self.scores:
            if self.scored[name] != digests:
                raise InputError(
                    f'Step {self.number} changed the weights after `save("{name}", by=...)`, so '
                    "the checkpoint would not hold those that scored the value. Evaluate and save "
                    "after the step's last change. To keep the best average, put it in `state` as "
                    "a module of its own, and evaluate that."
                )

    def log(self, groups: Mapping[str, Any]) -> None:
        row = row_of(groups)
        self.row |= row
        self.validation = validation_in(groups, row) or self.validation


class Step:
    """A step of a `Run`. What it logs and saves is committed when it ends."""

    def __init__(
        self,
        record: StepRecord,
        update: Update,
        versions: Callable[[], list[int]] | None,
        digests: Callable[[], list[bytes]],
    ) -> None:
        """`versions` is None if there is nowhere to save."""
        self._record = record
        self._update = update
        self._versions = versions
        self._digests = digests

    @property
    def number(self) -> int:
        """Counts from 1."""
        return self._record.samples.number

    @property
    def epoch(self) -> int:
        """The epoch of the step's first sample, from 1."""
        return self._record.samples.epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether the step holds an epoch's last sample."""
        return self._record.samples.ends_epoch

    @property
    def is_last(self) -> bool:
        return self._record.is_last

    def every(self, n: int) -> bool:
        """Whether `number` is a multiple of `n`."""
        return self.number % whole_number("n", n) == 0

    def update(self, learner: Learner, loss: Loss, *, counts: Counts | None = None) -> Result:
        """Train `learner` on the whole step, and return its values. Call it on every rank.

        `counts(batch)` may give the denominator of each `Mean` in the loss, in order. That saves
        a loss with several denominators its counting pass, and is checked.
        """
        self._require_open()
        record = self._record
        if name := next(iter(record.scores), None):
            raise InputError(
                f'Step {self.number} calls `update` after `save("{name}", by=...)`. A checkpoint '
                "holds the weights at the end of its step, which would not be those that scored "
                "the value. Evaluate and save below the step's last `update`."
            )
        result = self._update(record, learner, loss, counts)
        record.updates += 1
        record.loss, record.has_exchanged = result["loss"], True
        return result

    def log(self, **groups: Any) -> None:
        """Add to this step's row: `train=result` gives "train/loss" and so on; `lr=0.1`, "lr"."""
        self._require_open()
        self._record.log(groups)

    def save(
        self,
        name: str | None = None,
        *,
        by: Any = None,
        keep: int | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        """Take a checkpoint when this step ends. Call it on every rank.

        It is written in the background. A named one replaces the one before it of that name, and
        is exempt from the run's `keep`. With a value `by`, the `keep` best of that name stay: the
        lowest, or with `mode="max"` the highest.
        """
        self._require_open()
        if self._versions is None:
            raise InputError("There is nowhere to save. Pass `directory=` to the `Run`.")
        if name is not None:
            check_name(name)
        if by is not None or keep is not None or mode != "min":
            if name is None or (value := as_number(by)) is None:
                raise InputError(
                    f"`save` got the name {name!r} and `by={by!r:.40}`. To keep the best, pass a "
                    'name and a number, as in `step.save("best", by=result["loss"], keep=2)`.'
                )
            one_of("mode", mode, ("min", "max"))
            most = optional_whole_number("keep", keep) or 1
            self._record.scores[name] = Score(float(value), most, mode)
            self._record.scored[name] = self._digests()
        self._record.saves[name] = self._versions()

    def finish(self) -> None:
        """End the run with this step, as early stopping does. Call it on every rank.

        With a `directory` the step is saved, and running the script again trains no further.
        """
        self._require_open()
        self._record.finishes = True
        if self._versions is not None:
            self.save()

    def __repr__(self) -> str:
        return f"Step(number={self.number}, epoch={self.epoch})"

    def _require_open(self) -> None:
        if self._record.has_ended:
            raise InputError(
                f"Step {self.number} has ended. Do this inside the loop, under `if step.is_last:` "
                "for the end of training. After the loop, `run.log` adds to the last row."
            )
