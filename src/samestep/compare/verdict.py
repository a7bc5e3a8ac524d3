"""Whether two runs are one experiment. The numbers decide, and the differences explain."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from samestep.compare import logged
from samestep.compare.agreement import without_cause
from samestep.compare.blind_spots import DRIFTED, blind_spots, listed, unless_drifted
from samestep.compare.differences import Difference
from samestep.compare.jumps import BFLOAT16, Finding, Gaps, jumps
from samestep.compare.log import paired
from samestep.compare.logged import Kind
from samestep.compare.pair import Pair
from samestep.compare.results import beyond_the_drift, on_other_samples, put_down_to_a_bias
from samestep.compare.settings import other_settings
from samestep.compare.stored import StoredRun
from samestep.record.files import FIRST_STEPS

SAME, OTHER, UNKNOWN = 0, 1, 2

_RESULTS = Kind.SMOOTH, Kind.SCORE, Kind.OF_EVALUATION
_DEALS_THE_SAMPLES = "seed", "size", "batch_size", "batch_tokens", "shuffle"
_SHAPES_THE_FIRST_STEP = re.compile(r"(.*: )?(dropout|parameters|trainable parameters)")


@dataclass
class Comparison:
    a: StoredRun
    b: StoredRun
    findings: list[Finding]
    """The earliest that decide."""
    differences: list[Difference]
    gaps: list[Gaps]
    notes: list[str]
    """What was not compared."""
    first_difference: int | None
    """The first step at which a compared number differs at all."""
    drifted_at: int | None
    """From where rounding has taken them so far apart that a change can hide."""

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
        pair = Pair(a, b)
        found = [*_of_training(pair), *_of_updates(pair), *other_settings(pair)]
        found += [*_of_the_start(pair), *_of_logs(pair), *on_other_samples(pair)]
        found += blind_spots(pair)
        found += _unless_told(list(without_cause(pair)), found)
        proofs = [finding for finding in found if finding.is_proof]
        found, drifted_at = _earliest(proofs or found), pair.first_beyond(*DRIFTED)
        is_effect = bool(proofs) and (found[0].step or 0) <= (drifted_at or 0)
        return Comparison(
            a,
            b,
            found,
            pair.differences,
            pair.gaps,
            list(_notes(pair, of_values=not proofs)),
            _first_difference(pair),
            None if is_effect else drifted_at,
        )


def _unless_told(own: list[Finding], found: list[Finding]) -> list[Finding]:
    """Another proof at that step says more."""
    told = {each.step for each in found if each.is_proof}
    return [each for each in own if each.step not in told]


def _earliest(findings: list[Finding]) -> list[Finding]:
    """What follows a change is its effect. Several tests may find one jump."""
    first = min((each.step for each in findings if each.step is not None), default=None)
    own = [each for each in findings if each.step == first]
    own += [each for each in findings if each.step is None]
    by_start = {each.text.partition(" differs by ")[0]: each for each in reversed(own)}
    return [each for each in dict.fromkeys(own) if each in by_start.values()]


def _of_training(pair: Pair) -> Iterator[Finding]:
    is_unsure = pair.may_be_narrow and pair.setting.precision is not BFLOAT16
    is_guess = bool(pair.stand_ins) and not pair.named(Kind.TRAINING_LOSS, Kind.SMOOTH)
    for gaps in pair.gaps:
        found = jumps(gaps, pair.setting)
        if is_unsure and found:
            coarse = jumps(gaps, pair.setting._replace(precision=BFLOAT16._replace(name="any")))
            found = coarse + [_unless_narrow(pair, each) for each in found]
        yield from (each._replace(is_proof=each.is_proof and not is_guess) for each in found)


def _unless_narrow(pair: Pair, finding: Finding) -> Finding:
    """Steps that agreed to float32's precision show that it is float32."""
    if (finding.step or 0) > 1 and pair.distance_at(1) < 1e-4:
        return finding
    why = "16-bit rounding can do that, and the runs do not say that they used none."
    return Finding(finding.step, False, f"{finding.text} {why}")


def _of_updates(pair: Pair) -> Iterator[Finding]:
    found = list(pair.updates.findings(has_same_order=pair.has_same_order))
    for name in () if pair.is_recorded else pair.named(Kind.RATE):
        found += logged.other_rate(name, pair.a.log.curves[name], pair.b.log.curves[name])
    follows_results = "Plateau" in str(pair.facts("scheduler", "type"))
    for finding in found:
        is_chosen = follows_results and re.search(r"\blr\b", finding.text)
        yield unless_drifted(pair, finding, "a plateau") if is_chosen else finding


def _of_the_start(pair: Pair) -> Iterator[Finding]:
    """A recorded difference proves another experiment if it shows in the numbers at once."""
    precision = pair.setting.precision
    plain = max(5 * precision.gradient, 1e-4)
    if pair.other_samples:
        column, step, *_ = pair.other_samples
        shows = pair.distance_at(step) > plain
        if column == "contents":
            # An augmentation is itself rounded, and a later sample may be made by the model.
            earlier = max((g.loss[g.steps < step].max(initial=0) for g in pair.gaps), default=0)
            least = 30 * max(precision.loss, earlier)
            shows = step <= FIRST_STEPS and pair.distance_at(step, of_loss=True) > least
        if shows:
            same = "At the same indices, step" if column == "contents" else "Step"
            yield Finding(step, True, f"{same} {step:,} holds other samples in B.")
    for section, name, a, b in pair.differences if pair.distance_at(1) > plain else ():
        is_ramp = isinstance(a, dict) or isinstance(b, dict)
        is_of_plan = section == "plan" and name in _DEALS_THE_SAMPLES and not is_ramp
        is_of_model = section == "model" and _SHAPES_THE_FIRST_STEP.fullmatch(name)
        if section == "weights":
            yield Finding(1, True, "The runs start from other weights.")
        elif is_of_model or is_of_plan:
            yield Finding(1, True, f"The {section}'s `{name}` is {a} in A and {b} in B.")


def _of_logs(pair: Pair) -> Iterator[Finding]:
    for name, kind in pair.kinds.items():
        curves = pair.a.log.curves[name], pair.b.log.curves[name]
        stands_in = name in pair.stand_ins
        if kind in _RESULTS or stands_in:
            yield from logged.not_finite(name, *curves, is_loss=stands_in)
        if kind in _RESULTS and not stands_in:
            yield from beyond_the_drift(pair, name)


def _first_difference(pair: Pair) -> int | None:
    found = [
        g.steps[(g.loss if g.gradient is None else g.loss + g.gradient) > 0] for g in pair.gaps
    ]
    for name in pair.named(*_RESULTS):
        steps, ours, theirs = paired(pair.a.log.curves[name], pair.b.log.curves[name])
        found.append(steps[np.abs(ours - theirs) > 0])
    return min((int(steps[0]) for steps in found if len(steps)), default=None)


def _notes(pair: Pair, *, of_values: bool) -> Iterator[str]:
    for label, run in zip("AB", pair.runs, strict=True):
        if not run.has_record:
            yield f"{label} has no record, so only logs and manifests were compared."
    for name in pair.named(Kind.OF_TRAINING, Kind.UNKNOWN) if of_values else ():
        for finding in [] if name in pair.stand_ins else beyond_the_drift(pair, name):
            yield f"{finding.text} It is not named like a result, so it decides nothing."
    for name in pair.named(Kind.SMOOTH) if of_values else ():
        if name not in pair.stand_ins and not beyond_the_drift(pair, name):
            yield from put_down_to_a_bias(pair, name)
    if other := pair.other_evaluation:
        who = f"{other.only} evaluates more samples than the other"
        yield f"{who if other.only else 'They evaluate other samples'}, from step {other.step:,}."
    a, b = pair.a.log, pair.b.log
    for what, names in {
        "Logged by one run only": sorted(a.curves.keys() ^ b.curves.keys()),
        "Not compared, since they follow the machine": pair.named(Kind.MACHINE),
        "Not compared, since they are text": sorted(a.texts | b.texts),
    }.items():
        if names:
            quoted = [f'"{name}"' for name in names]
            yield f"{what}: {listed(quoted, 6)}."
