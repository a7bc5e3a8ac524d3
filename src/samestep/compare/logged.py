"""Compares what two loops logged. A name is all that tells a result from a wall time."""

import re
from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from samestep.compare.jumps import Finding, Gaps, before, signed_gaps
from samestep.compare.log import Curve, Floats, paired
from samestep.compare.updates import differ

_WORDS = {
    "machine": "time[a-z]*|.*seconds?|secs?|ms|elapsed|duration|wall.*|latency|speed|throughput"
    "|runtime|took|mem|memory|rss|[kmg]i?b|gpus?|cpu|util.*|mfu|.*flops|rank|local|micro.*|pid",
    "unit": "s|[mun]s|mins|minutes?|h|hrs?|hours?|eta|clock|hz|[fiqrstw]ps|bytes|v?ram|watts?",
    "smooth": "loss|nll|ppl|perplexity|bpb|bpc|r?mse|mae|entropy|kl|elbo",
    "score": "acc|accuracy|error|f1|auc|auroc|bleu|rouge.*|top\\d*|em|[wc]er|mrr|ndcg|map|m?iou"
    "|precision|recall|score|reward|r2|psnr|ssim|fid|mcc|spearman|pearson",
    "evaluation": "e?val|valid|validation|evaluation|dev|test",
}
_SMOOTH_FACTOR, _SCORE_FACTOR = 30, 1000


class Kind(Enum):
    MACHINE = auto()
    RATE = auto()
    TRAINING_LOSS = auto()
    OF_TRAINING = auto()
    """Another value of the updates, which their record covers."""
    SMOOTH = auto()
    SCORE = auto()
    """A result that moves in leaps, as an accuracy does."""
    OF_EVALUATION = auto()
    UNKNOWN = auto()


def kind_of(name: str, curves: dict[str, Curve], last_step: int) -> Kind:
    words = re.findall("[a-z0-9]+", name.lower()) or [""]
    has = {kind: any(re.fullmatch(p, word) for word in words) for kind, p in _WORDS.items()}
    group = name.rpartition("/")[0]
    if re.search("(?i)micro.?(f1|prec|rec|auc)|(f1|precision|recall|auc).?micro", name):
        has["machine"] = False  # A way to average a score, and no micro-batch.
    if has["machine"] and (words[-1] != "loss" or re.search("micro|local|rank", name)):
        return Kind.MACHINE
    # Beside a result's name these are more likely a part of it, as the student is in `loss_s`.
    if has["unit"] and not (has["smooth"] or has["score"] or "lr" in words):
        return Kind.MACHINE
    if "lr" in words or words[-2:] == ["learning", "rate"]:
        return Kind.RATE
    is_frequent = len(curves[name].steps) > last_step / 2
    is_update = words[0].startswith("train") or (group and f"{group}/grad_norm" in curves)
    if (is_update or is_frequent or name == "loss") and not has["evaluation"]:
        if words[-1] == "loss":
            return Kind.TRAINING_LOSS
        if is_update or has["smooth"] or has["score"]:
            return Kind.OF_TRAINING
    if has["smooth"] or has["score"]:
        return Kind.SMOOTH if has["smooth"] else Kind.SCORE
    return Kind.OF_EVALUATION if has["evaluation"] else Kind.UNKNOWN


def finite_pairs(a: Curve, b: Curve) -> tuple[Curve, Floats]:
    """A's curve where both have a finite value, and B's values there."""
    steps, ours, theirs = paired(a, b)
    both = np.isfinite(ours) & np.isfinite(theirs)
    return Curve(steps[both], ours[both]), theirs[both]


def loss_gaps(name: str, a: dict[str, Curve], b: dict[str, Curve]) -> Gaps:
    """With the gaps of the norm that was logged beside it, if any."""
    (steps, ours), theirs = finite_pairs(a[name], b[name])
    norm, of_norms, least = name.removesuffix("loss") + "grad_norm", None, 0.0
    if norm in a and norm in b:
        (own_steps, own), other = finite_pairs(a[norm], b[norm])
        if len(own) and np.array_equal(own_steps, steps):
            of_norms, least = np.abs(signed_gaps(own, other)), 1e-2 * float(np.median(own[:8]))
    return Gaps(f'"{name}"', steps, signed_gaps(ours, theirs, least), of_norms, False)


def other_rate(name: str, a: Curve, b: Curve) -> Iterator[Finding]:
    (steps, ours), theirs = finite_pairs(a, b)
    if (flags := differ(ours, theirs)).any():
        at = flags.argmax()
        text = f'At step {steps[at]:,}, "{name}" is {ours[at]:.6g} in A and {theirs[at]:.6g} in B.'
        yield Finding(int(steps[at]), True, text)


def not_finite(name: str, a: Curve, b: Curve, *, is_loss: bool) -> Iterator[Finding]:
    steps, ours, theirs = paired(a, b)
    if (flags := np.isnan(ours) != np.isnan(theirs)).any():
        step, which = int(steps[flags.argmax()]), "A" if np.isnan(ours[flags.argmax()]) else "B"
        yield Finding(step, False, f'At step {step:,}, "{name}" is not finite in {which} alone.')
    elif is_loss and len(steps) and np.isnan(ours[-1]):
        yield Finding(None, False, f'In both runs, "{name}" ends on a value that is not finite.')


def other_result(
    name: str, a: Curve, b: Curve, training: list[Gaps], *, kind: Kind, floor: float, is_wary: bool
) -> Iterator[Finding]:
    """A value that differs by more than the runs' training does, and goes on doing so.

    With `is_wary`, there is a reason to expect that, so less will do, and once.
    """
    (steps, ours), theirs = finite_pairs(a, b)
    drift = np.zeros(len(steps))
    for gaps in training:
        # An evaluation sees the weights that the next steps begin with.
        places = np.minimum(np.searchsorted(gaps.steps, steps, "right") + 1, len(gaps.steps) - 1)
        moved = gaps.loss if gaps.gradient is None else np.maximum(gaps.loss, gaps.gradient / 30)
        drift = np.maximum(drift, np.maximum(before(moved), moved)[places])
    factor = _SMOOTH_FACTOR if kind is Kind.SMOOTH else _SCORE_FACTOR
    factor //= 10 if is_wary else 1
    gap = np.abs(signed_gaps(ours, theirs))
    flags = gap > np.maximum(factor * drift, floor)
    if flags.any():
        at = int(flags.argmax())
        # One prediction that rounding flips moves a score once, and other data move it each time.
        lasts = is_wary or kind is Kind.SMOOTH or flags[at:].mean() >= 0.5
        text = (
            f'At step {steps[at]:,}, "{name}" is {ours[at]:.6g} in A and {theirs[at]:.6g} in B, '
            f"while their training agrees to {max(drift[at], 1e-7):.0e}."
        )
        if lasts:
            yield Finding(int(steps[at]), kind in (Kind.SMOOTH, Kind.SCORE), text)
