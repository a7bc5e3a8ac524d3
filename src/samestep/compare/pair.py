"""Two runs side by side: what they have in common, and how far apart their training is."""

import re
from typing import Any

import numpy as np

from samestep.compare import logged
from samestep.compare.differences import Difference, differences, facts_of, has_same_order
from samestep.compare.jumps import BFLOAT16, FLOAT16, FLOAT32, Gaps, Setting
from samestep.compare.logged import Kind
from samestep.compare.notes import other_evaluation, other_reads
from samestep.compare.stored import StoredRun
from samestep.compare.updates import PairedUpdates

_STEPS_AVERAGED = 8
_SMOOTH_OPTIMIZERS = {"SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop"}


class Pair:
    def __init__(self, a: StoredRun, b: StoredRun) -> None:
        self.a, self.b, self.runs = a, b, (a, b)
        self.updates = PairedUpdates(a.updates, b.updates, a.learner_name)
        self.last_step = min(a.last_step, b.last_step)
        recorded_steps = int(np.count_nonzero(np.diff(self.updates.steps, prepend=0)))
        self.is_recorded = recorded_steps >= max(self.last_step, 1)
        """Whether both records hold every step that both runs made."""
        shared = [name for name in a.log.curves if name in b.log.curves]
        self.kinds = {name: logged.kind_of(name, a.log.curves, a.last_step) for name in shared}
        self.stand_ins: list[str] = []
        """The logged names that stand in for updates that have no record."""
        self.gaps = self._training_gaps()
        self.setting = self._setting()
        self.may_be_narrow = any(self.facts("precision", "in the code")) or not (
            a.attempts and b.attempts
        )
        """Whether a run may have worked in 16 bits without saying so."""
        self.has_same_order = has_same_order(a, b)
        self.other_samples = self.updates.first_other_samples()
        self.other_evaluation = other_evaluation(a, b)
        self.differences = [*differences(a, b), *other_reads(a, b)]
        if self.other_samples:
            column, step, *checksums = self.other_samples
            name = f"the {column} of step {step:,}'s samples"
            self.differences.append(Difference("data", name, *checksums))

    def are_configs_known(self) -> bool:
        return all(facts_of(run, "config") for run in self.runs)

    def named(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def differ_in(self, *sections: str) -> list[Difference]:
        return [each for each in self.differences if each.section in sections]

    def facts(self, section: str, ending: str = "") -> list[Any]:
        """Both runs' values, of all learners."""
        found = (each for run in self.runs for each in facts_of(run, section).items())
        return [value for name, value in found if name.endswith(ending)]

    def distance_at(self, step: int, *, of_loss: bool = False) -> float:
        """At the first point from that step on."""
        found = [0.0]
        for gaps in self.gaps:
            at = min(int(np.searchsorted(gaps.steps, step)), len(gaps.steps) - 1)
            found += [gaps.loss[at], 0.0 if of_loss or gaps.gradient is None else gaps.gradient[at]]
        return float(max(found))

    def first_beyond(self, gradient: float, loss: float) -> int | None:
        """The first step from which a distance is usually larger. One flip does not count."""
        found = []
        for gaps in self.gaps:
            flags = gaps.loss > loss
            if gaps.gradient is not None:
                flags |= gaps.gradient > gradient
            width = min(_STEPS_AVERAGED, len(flags))
            usual = np.convolve(flags, np.ones(width), "valid") >= width / 2
            if usual.any():
                found.append(int(gaps.steps[usual.argmax() + flags[usual.argmax() :].argmax()]))
        return min(found, default=None)

    def _training_gaps(self) -> list[Gaps]:
        found = self.updates.gaps()
        if not (self.is_recorded and found):
            self.stand_ins = (
                self.named(Kind.TRAINING_LOSS)
                or self.named(Kind.SMOOTH)
                or self.named(Kind.OF_TRAINING, Kind.SCORE, Kind.OF_EVALUATION)
                or self.named(Kind.UNKNOWN)
            )
            curves = self.a.log.curves, self.b.log.curves
            found = [logged.loss_gaps(name, *curves) for name in self.stand_ins] or found
        return [gaps for gaps in found if len(gaps.steps)]

    def _setting(self) -> Setting:
        spelled, precision = str(self.facts("precision")), FLOAT32
        if re.search("bfloat16|bf16|float8", spelled):
            precision = BFLOAT16
        elif re.search("float16|tf32", spelled):
            precision = FLOAT16
        # Adam scales up a gradient that is all rounding. Others take signs, or work in 16 bits.
        kinds = set(map(str, self.facts("optimizer", "type")))
        is_linear = kinds == {"SGD"}
        return Setting(
            precision,
            least_jump=3e-6 if is_linear else 1e-4 if kinds <= _SMOOTH_OPTIMIZERS else 2e-3,
            is_linear=is_linear,
            moves={attempt["after_step"] + 1 for run in self.runs for attempt in run.attempts},
            routes=any(self.facts("model", "routes to experts")),
        )
