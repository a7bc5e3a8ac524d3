"""Whether two runs are one experiment. The numbers decide, and the differences explain."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samestep.compare import logged
from samestep.compare.differences import Difference, Stages, differences, facts_of
from samestep.compare.jumps import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Finding,
    Gaps,
    Precision,
    Setting,
    jumps,
)
from samestep.compare.log import paired
from samestep.compare.logged import Kind
from samestep.compare.stored import StoredRun
from samestep.compare.updates import PairedUpdates

SAME, OTHER, UNKNOWN = 0, 1, 2

# Past these distances, a change of the loss by a tenth can hide in the drift.
_DRIFTED_GRADIENT, _DRIFTED_LOSS = 0.3, 1e-2
# Past these, a setting that is off by a little can.
_COARSE_GRADIENT, _COARSE_LOSS = 1e-3, 1e-4
_STEPS_AVERAGED = 8

_SMOOTH_OPTIMIZERS = {"SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop"}
_IN_EVERY_ROW = re.compile(r"(.*: )?(lr|weight_decay|eps|momentum|betas\[\d\])")
_NAMES_THE_RUN = re.compile(
    r"(.*\.)?((run|exp|experiment)_?(name|id|dir)|name|out|(out|log|save)_?dir)"
)
_NOT_DECISIVE = re.compile(r"(.*: )?(type|decoupled_weight_decay|.*lr|.*_momentum)")
_SHAPES_THE_FIRST_STEP = re.compile(r"(.*: )?(dropout|parameters|trainable parameters)")


@dataclass
class Comparison:
    a: StoredRun
    b: StoredRun
    differences: list[Difference]
    gaps: list[Gaps] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Those that decide, earliest first."""
    notes: list[str] = field(default_factory=list)
    """What was not compared, or could not have shown."""
    first_difference: int | None = None
    """The first step at which any compared number differs at all."""
    drifted_at: int | None = None

    @property
    def status(self) -> int:
        if any(finding.is_proof for finding in self.findings):
            return OTHER
        return UNKNOWN if self.findings else SAME

    @property
    def step(self) -> int | None:
        """Where the runs part by more than rounding, or may."""
        return self.findings[0].step if self.findings else None


def compare(a: StoredRun, b: StoredRun) -> Comparison:
    with np.errstate(all="ignore"):
        return _Judge(a, b).result


class _Judge:
    def __init__(self, a: StoredRun, b: StoredRun) -> None:
        self._runs = {"A": a, "B": b}
        self.result = result = Comparison(a, b, differences(a, b))
        self._updates = PairedUpdates(a.updates, b.updates)
        self._precision = self._recorded_precision()
        self._last_step = min(a.last_step, b.last_step)
        shared = [name for name in a.log.curves if name in b.log.curves]
        self._kinds = {name: logged.kind_of(name, a.log.curves, a.last_step) for name in shared}
        self._judged: list[str] = []
        """The logged names that stand in for the updates, where those have no record."""
        self._is_recorded = len(np.unique(self._updates.steps)) >= max(self._last_step, 1)
        """Whether both records hold every step that both runs made."""
        result.gaps = self._training_gaps()
        result.drifted_at = self._first_beyond(_DRIFTED_GRADIENT, _DRIFTED_LOSS)
        found = [*self._of_training(), *self._of_settings(), *self._of_data(), *self._of_logs()]
        found += [*self._of_ends(), *self._of_blind_spots()]
        proofs = [finding for finding in found if finding.is_proof]
        result.findings = _earliest(proofs or found)
        if proofs:
            result.notes = []
        self._note_what_is_left_out()

    def _recorded_precision(self) -> Precision:
        """The coarsest of either run."""
        sections = [facts_of(run, "precision") for run in self._runs.values()]
        spelled = str([list(section.values()) for section in sections])
        if re.search("bfloat16|bf16|float8", spelled):
            return BFLOAT16
        return FLOAT16 if re.search("float16|tf32", spelled) else FLOAT32

    def _says(self, section: str, ending: str) -> bool:
        facts = (each for run in self._runs.values() for each in facts_of(run, section).items())
        return any(name.endswith(ending) and value for name, value in facts)

    def _named(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self._kinds.items() if kind in kinds]

    def _training_gaps(self) -> list[Gaps]:
        a, b = (run.log.curves for run in self._runs.values())
        found = self._updates.gaps()
        if not (self._is_recorded and found):
            names = self._named(Kind.TRAINING_LOSS) or self._named(Kind.SMOOTH)
            names = names or self._named(Kind.OF_TRAINING, Kind.SCORE, Kind.OF_EVALUATION)
            self._judged = names or self._named(Kind.UNKNOWN)
            found = [logged.loss_gaps(name, a, b) for name in self._judged] or found
        found = [gaps for gaps in found if len(gaps.steps)]
        for gaps in found:
            is_apart = (gaps.loss if gaps.gradient is None else gaps.loss + gaps.gradient) > 0
            self._note_difference(gaps.steps[is_apart])
        return found

    def _note_difference(self, steps: Any) -> None:
        if len(steps):
            earlier = self.result.first_difference
            self.result.first_difference = int(
                min(steps[0], steps[0] if earlier is None else earlier)
            )

    def _first_beyond(self, gradient: float, loss: float) -> int | None:
        """The first step from which the distance is usually larger. One flip does not count."""
        found = []
        for gaps in self.result.gaps:
            flags = gaps.loss > loss
            if gaps.gradient is not None:
                flags |= gaps.gradient > gradient
            width = min(_STEPS_AVERAGED, len(flags))
            usual = np.convolve(flags, np.ones(width), "valid") >= width / 2
            if usual.any():
                found.append(int(gaps.steps[usual.argmax() + flags[usual.argmax() :].argmax()]))
        return min(found, default=None)

    def _of_training(self) -> Iterator[Finding]:
        runs = self._runs.values()
        moves = {attempt["after_step"] + 1 for run in runs for attempt in run.attempts}
        routes = self._says("model", "routes to experts")
        setting = Setting(self._precision, self._least_jump(), moves, routes)
        is_unsure = self._says("precision", "in the code") or not all(r.attempts for r in runs)
        is_guess = bool(self._judged) and not self._named(Kind.TRAINING_LOSS, Kind.SMOOTH)
        for gaps in self.result.gaps:
            found = jumps(gaps, setting)
            if is_unsure and self._precision is not BFLOAT16:
                # Its own `autocast` may or may not have been on.
                coarse = jumps(gaps, setting._replace(precision=BFLOAT16._replace(name="any")))
                found = coarse + [self._unless_narrow(each) for each in found]
            yield from (each._replace(is_proof=each.is_proof and not is_guess) for each in found)
        if not self.result.gaps:
            text = "The runs have no recorded update or logged value at a common step to compare."
            yield Finding(None, False, text)
        yield from self._updates.findings()

    def _least_jump(self) -> float:
        """Adam scales up a gradient that is all rounding. Others take signs, or work in 16 bits."""
        facts = (each for run in self._runs.values() for each in facts_of(run, "optimizer").items())
        kinds = {str(value) for name, value in facts if name.endswith("type")}
        return 3e-6 if kinds == {"SGD"} else 1e-4 if kinds <= _SMOOTH_OPTIMIZERS else 2e-3

    def _unless_narrow(self, finding: Finding) -> Finding:
        """Steps that agreed to float32's precision show that it is float32."""
        if finding.step is not None and finding.step > 1 and self._gradient_at(1) < 1e-4:
            return finding
        why = "16-bit rounding can do that, and the runs do not say that they used none."
        return Finding(finding.step, False, f"{finding.text} {why}")

    def _gradient_at(self, step: int) -> float:
        """The distance at the first point from that step on."""
        found = [0.0]
        for gaps in self.result.gaps:
            at = min(int(np.searchsorted(gaps.steps, step)), len(gaps.steps) - 1)
            found += [gaps.loss[at], 0.0 if gaps.gradient is None else gaps.gradient[at]]
        return max(found)

    def _shows_at(self, step: int) -> bool:
        """Whether the numbers there differ by more than plain rounding does."""
        return self._gradient_at(step) > max(5 * self._precision.gradient, 1e-4)

    def _of_settings(self) -> Iterator[Finding]:
        own = [each for each in self.result.differences if each.section == "optimizer"]
        if any(each.name.endswith("type") for each in own):
            own = []  # One name may mean two things.
        for _, name, a, b in own:
            is_covered = self._is_recorded and _IN_EVERY_ROW.fullmatch(name)
            if not is_covered and not _NOT_DECISIVE.fullmatch(name) and _set_of(a) != _set_of(b):
                yield Finding(None, True, f"The optimizer's `{name}` is {a} in A and {b} in B.")

    def _of_data(self) -> Iterator[Finding]:
        """A recorded difference proves another experiment if it shows in the numbers at once."""
        for column, name in (("indices", "sample indices"), ("contents", "samples' contents")):
            if step := self._updates.first_other(column):
                at = np.searchsorted(self._updates.steps, step)
                sums = (f"{rows[column][at]:08x}" for rows in (self._updates.a, self._updates.b))
                self.result.differences.append(
                    Difference("data", f"{name} at step {step:,}", *sums)
                )
                if self._shows_at(step):
                    same = "At the same indices, step" if column == "contents" else "Step"
                    yield Finding(step, True, f"{same} {step:,} holds other samples in B.")
                break
        for section, name, a, b in self.result.differences if self._shows_at(1) else ():
            if section == "weights":
                yield Finding(1, True, "The runs start from other weights.")
            elif (section == "model" and _SHAPES_THE_FIRST_STEP.fullmatch(name)) or (
                section == "plan" and name in ("seed", "size") and not self._is_recorded
            ):
                yield Finding(1, True, f"The {section}'s `{name}` is {a} in A and {b} in B.")

    def _of_logs(self) -> Iterator[Finding]:
        a, b = (run.log.curves for run in self._runs.values())
        # Under Adam, a bias before BatchNorm follows the rounding. Only evaluation sees it.
        floor = 3e-2 if self._says("model", "BatchNorm") else self._precision.worst_loss / 10
        floor = max(floor, 1e-4)
        for name, kind in self._kinds.items():
            if kind is Kind.RATE and not self._is_recorded:
                yield from logged.other_rate(name, a[name], b[name])
            is_result = kind in (Kind.SMOOTH, Kind.SCORE, Kind.OF_EVALUATION)
            if is_result or name in self._judged:
                yield from logged.not_finite(name, a[name], b[name], is_loss=name in self._judged)
            if name in self._judged or kind in (Kind.MACHINE, Kind.RATE, Kind.TRAINING_LOSS):
                continue
            found = list(
                logged.other_result(
                    name, a[name], b[name], self.result.gaps, kind=kind, floor=floor
                )
            )
            if is_result and self.result.gaps:
                steps, ours, theirs = paired(a[name], b[name])
                self._note_difference(steps[np.abs(ours - theirs) > 0])
                yield from found
            elif found and self.result.gaps:
                why = "It was passed over, since it is not named like an evaluation's result."
                self.result.notes.append(f"{found[0].text} {why}")

    def _of_ends(self) -> Iterator[Finding]:
        a, b = self._runs.values()
        for label, run in self._runs.items():
            other = b if run is a else a
            of = "".join(f" of {steps:,}" for steps in run.values("plan", "steps")[-1:])
            if run.has_ended is False or (not run.has_ended and run.last_step < other.last_step):
                yield Finding(
                    None,
                    False,
                    f"{label} has not finished: it is at step {run.last_step:,}{of}, and is still "
                    "going or was stopped. Compare again once it has ended.",
                )
            elif run.has_ended and run.last_step < other.last_step:
                text = f"{label} ends at step {run.last_step:,}, and the other goes on to step "
                yield Finding(run.last_step + 1, True, f"{text}{other.last_step:,}.")
            elif _is_cut_off(run, other):
                yield Finding(
                    None,
                    False,
                    f"{label}'s log ends at step {run.log.last_step:,}, though the run reached step "
                    f"{run.last_step:,}, so it was cut short. Copy it again.",
                )

    def _of_blind_spots(self) -> Iterator[Finding]:
        """What may differ between the runs, and could not have shown in their numbers."""
        result = self.result
        suspects = [each for each in result.differences if self._may_matter(each)]
        if suspects and (step := self._first_beyond(_COARSE_GRADIENT, _COARSE_LOSS)):
            names = ", ".join(f"{each.section}: {each.name}" for each in suspects[:3])
            yield Finding(
                step,
                False,
                f"From step {step:,} on the runs are too far apart to show whether a difference "
                f"matters ({names}{', ...' * (len(suspects) > 3)}).",
            )
        elif (step := result.drifted_at) and (why := self._not_covered()):
            text = f"From step {step:,} on the runs have drifted too far for a change to show"
            yield Finding(step, False, f"{text}, and {why}.")
        reached = max((int(gaps.steps[-1]) for gaps in result.gaps), default=self._last_step)
        if reached < 0.8 * self._last_step:
            yield Finding(None, False, f"Nothing after step {reached:,} can be compared.")

    def _may_matter(self, difference: Difference) -> bool:
        section, name, *values = difference
        if section == "config" and not all(facts_of(r, section) for r in self._runs.values()):
            return False  # Nothing is known of the other's.
        if section == "config":
            # A script's own name for its micro-batch, say, or for the run.
            return not all(map(_is_incidental, (name, name), values, self._runs.values()))
        if section in ("optimizer", "scheduler"):
            return not self._is_recorded or (section == "optimizer" and name.endswith("type"))
        if section == "plan" and name not in ("seed", "noise", "norm_group"):
            return name != "steps" and not self._is_recorded  # Or the indices would differ.
        # These act from the first step on.
        return section == "data" or (
            section in ("plan", "model", "weights") and self._gradient_at(1) > 1e-5
        )

    def _not_covered(self) -> str | None:
        if not self._is_recorded:
            return "they have no record of each step"
        if not all(run.values("code", "script") for run in self._runs.values()):
            return "their code is not known, as in a notebook"
        changed = [each.name for each in self.result.differences if each.section == "code"]
        files = [name for name in changed if name.startswith("module")]
        if "script" in changed and not _import_each_other(*self._runs.values()):
            files.insert(0, "script")
        return f"their code differs ({', '.join(files[:3])})" if files else None

    def _note_what_is_left_out(self) -> None:
        a, b = (run.log for run in self._runs.values())
        notes = self.result.notes
        for label, run in self._runs.items():
            if not run.has_record:
                notes.append(f"{label} has no record, so only logs and manifests were compared.")
        for what, names in {
            "Logged by one run only": sorted(a.curves.keys() ^ b.curves.keys()),
            "Not compared, since they follow the machine": self._named(Kind.MACHINE),
            "Not compared, since they are text": sorted(a.texts | b.texts),
        }.items():
            if names:
                shown = ", ".join(f'"{name}"' for name in names[:6])
                notes.append(f"{what}: {shown}{', ...' * (len(names) > 6)}.")


def _earliest(findings: list[Finding]) -> list[Finding]:
    """What follows a change is its effect, so later steps are left out."""
    first = min((each.step for each in findings if each.step is not None), default=None)
    own = [each for each in findings if each.step == first]
    return list(dict.fromkeys([*own, *(each for each in findings if each.step is None)]))


def _set_of(value: Any) -> set[Any]:
    """Whatever the order of the groups. Versions spell "off" as None, False or 0."""
    values = value.values() if isinstance(value, Stages) else [value]
    return {each or 0 for own in values for each in (own if isinstance(own, list) else [own])}


def _import_each_other(a: StoredRun, b: StoredRun) -> bool:
    """A process that a script has started knows it as a module."""
    return all(
        script in facts_of(other, "code").values()
        for run, other in ((a, b), (b, a))
        for script in run.values("code", "script")
    )


def _is_cut_off(run: StoredRun, other: StoredRun) -> bool:
    """Whether its log stops long before the run did, where the other's goes on."""
    if not run.log.curves or other.log.last_step <= run.log.last_step:
        return False
    steps = np.unique(np.concatenate([[0], *(curve.steps for curve in run.log.curves.values())]))
    return bool(run.last_step - run.log.last_step >= max(np.diff(steps), default=np.inf))


def _is_incidental(name: str, value: Any, run: StoredRun) -> bool:
    if isinstance(value, str) and _NAMES_THE_RUN.fullmatch(name):
        return True
    names = "processes", "micro_batch", "micro_tokens", "workers"
    layout = [each for name in names for each in run.values("layout", name)]
    values = value.values() if isinstance(value, Stages) else [value]
    return all(each in layout and type(each) is not bool and each != 0 for each in values)
