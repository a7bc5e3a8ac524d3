"""Tells rounding that grows from a change, by how the distance of two runs moves.

Rounding starts near the precision's epsilon and grows from what is there. A gradient may jump, when
a ReLU takes its other branch, but the loss is continuous: it can differ only as far as earlier
gradients have. A change moves the loss at once, by more than that, and goes on doing so.

The factors were chosen on the pairs of `tests/compare/calibrate.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.compare.log import Floats

_RECENT, _LASTING, _SHIFT = 32, 4, 16
"""How many points are looked back on; for how many a jump, and a smaller shift, must last."""
_GROWTH_PER_UNSEEN_STEP = 2.0
_UNSEEN_FLIP = 2e-3


class Precision(NamedTuple):
    """The relative distances that rounding alone gives to a step from equal weights."""

    name: str
    gradient: float
    loss: float
    worst_gradient: float
    """With branches that flip, and on another machine."""
    worst_loss: float


FLOAT32 = Precision("float32", 1e-6, 3e-7, 0.1, 1e-4)
FLOAT16 = Precision("float16", 1e-3, 3e-5, 0.3, 3e-3)
BFLOAT16 = Precision("bfloat16", 8e-3, 2e-4, 0.5, 2e-2)


class Setting(NamedTuple):
    """What the records say about the rounding to expect."""

    precision: Precision
    least_jump: float
    """What the optimizer can make of rounding in one update, as a distance of the losses."""
    is_linear: bool
    """Whether it is plain SGD, which makes nothing more of rounding."""
    moves: set[int]
    """The steps at which a run went on after a restart, perhaps on another machine."""
    routes: bool
    """Whether the model routes to experts, so that its loss is not continuous."""


@dataclass
class Gaps:
    """The relative distances of one learner's updates, or of one logged loss."""

    name: str
    steps: NDArray[np.int64]
    signed_loss: Floats
    gradient: Floats | None
    has_directions: bool
    """If not, `gradient` is only that of the norms."""
    sizes: Floats | None = None
    """Each step's tokens or samples."""
    stretch: Floats | None = None
    """The part of `gradient` that is the distance of the norms."""

    @cached_property
    def loss(self) -> Floats:
        return np.abs(self.signed_loss)


class Finding(NamedTuple):
    step: int | None
    is_proof: bool
    """Whether it shows another experiment. If not, it keeps the runs from being called the same."""
    text: str


def signed_gaps(a: Floats, b: Floats, least_scale: float = 0.0) -> Floats:
    """Relative to the values, but not to one that is passing through zero or has decayed to it."""
    size = np.maximum(np.abs(a), np.abs(b))
    usual = float(np.median(size[:_RECENT])) if len(size) else 0.0
    scale = np.maximum(size, max(0.1 * usual, least_scale, np.finfo(float).tiny))
    return b / scale - a / scale


def before(values: Floats, width: int = _RECENT) -> Floats:
    """The largest of the `width` values before each; `width` is a power of two."""
    most, reach = np.concatenate([[0.0], values[:-1]]), 1
    while reach < width:
        most[reach:] = np.maximum(most[reach:], most[:-reach])
        reach *= 2
    return most


def jumps(gaps: Gaps, setting: Setting) -> list[Finding]:
    early = _at_the_start, _stretched_from_the_start
    sudden = _of_the_loss, _of_one_step, _of_the_scale, _of_the_gradient
    tests = *early, *sudden, _creeps, _of_both, _shifts
    return [finding for test in tests for finding in test(gaps, setting)]


def _at_the_start(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    if (step := int(gaps.steps[0])) > 1:
        return
    precision, loss = setting.precision, gaps.loss[0]
    gradient = 0.0 if gaps.gradient is None else gaps.gradient[0]
    are_both_off = loss > 30 * precision.loss and gradient > 1000 * precision.gradient
    is_proof = loss > precision.worst_loss or (are_both_off and not setting.routes)
    if is_proof or (gradient > precision.worst_gradient and precision is FLOAT32):
        text = f"{_both(gaps, 0)} from the start, more than {precision.name} rounding explains."
        yield Finding(step, True, text)
    elif gradient > precision.worst_gradient:
        why = "In 16 bits, rounding does that only to a very deep network."
        yield Finding(step, False, f"{_both(gaps, 0)} from the start. {why}")


def _stretched_from_the_start(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """Rounding moves the first norms by chance amounts, and less than it turns the gradients."""
    if gaps.gradient is None or gaps.stretch is None or not gaps.has_directions:
        return
    first = gaps.stretch[: _LASTING - 1]
    least = max(setting.precision.gradient / 2, 1e-3, first.max() / 1.5)
    is_steady = len(first) == _LASTING - 1 and first.min() > least
    if gaps.steps[0] == 1 and is_steady and first[0] > gaps.gradient[0] / 2:
        name = gaps.name.replace("loss", "gradient", 1)
        text = f"In each of the first steps, the norms of the {name} are {first[0]:.0e} apart."
        if setting.precision is FLOAT32:
            yield Finding(1, True, text)
        else:
            yield Finding(1, False, f"{text} A change does that, but so can a long sum in 16 bits.")


def _of_the_loss(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """A loss that differs by far more than earlier gradients can account for."""
    loss, gradient, precision = gaps.loss, gaps.gradient, setting.precision
    earlier = np.maximum(before(loss), precision.loss)
    causes = earlier if gradient is None else np.maximum(earlier, before(gradient))
    least = setting.least_jump
    least = least if precision is FLOAT32 else max(least, precision.worst_loss)
    for at in _places(loss > np.maximum(np.maximum(30 * earlier, 10 * causes), least)):
        step = int(gaps.steps[at])
        unseen = step - int(gaps.steps[at - 1] if at else 0) - 1
        following = (gradient if gradient is not None and gaps.has_directions else loss)[at:]
        lasts = following[1:_LASTING].max(initial=0) > following[0] / 3 or len(following) == 1
        is_one_sample = gaps.sizes is not None and loss[at] * gaps.sizes[at] < 3
        is_new_machine = step in setting.moves and loss[at] < precision.worst_loss
        if step <= 1 or is_new_machine or (setting.routes and (is_one_sample or not lasts)):
            continue
        text = f"{_both(gaps, at)} at step {step:,}, up from {earlier[at]:.0e} for the loss."
        if loss[at] <= 30 * earlier[at] * _GROWTH_PER_UNSEEN_STEP ** min(unseen, 100):
            why = (
                f"Rounding can grow that much in the {unseen:,} steps before, which have no value."
            )
            yield Finding(step, False, f"{text} {why}")
        elif not gaps.has_directions and loss[at] < _UNSEEN_FLIP and not _is_abrupt(gaps, at):
            why = "A change does that, but so does a ReLU that rounding flips."
            yield Finding(step, False, f"{text} {why}")
        elif lasts:
            yield Finding(step, True, text)
        else:
            why = "One other sample does that, but so does an argmax or top-k that rounding flips."
            yield Finding(step, False, f"{text} The next steps are closer again. {why}")


def _of_one_step(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """A jump that a coarse optimizer could give the loss, but hardly the gradient with it."""
    loss, gradient, precision = gaps.loss, gaps.gradient, setting.precision
    if gradient is None or not gaps.has_directions or setting.routes or precision is not FLOAT32:
        return
    earlier = np.maximum(before(loss), precision.loss)
    usual = np.maximum(before(gradient), precision.gradient)
    is_jump = (loss > np.maximum(100 * earlier, precision.worst_loss)) & (gradient > 100 * usual)
    for at in _places(is_jump & (loss <= setting.least_jump) & (loss > 3 * usual), 1):
        step = int(gaps.steps[at])
        text = f"{_both(gaps, at)} at step {step:,}, up from {earlier[at]:.0e} and {usual[at]:.0e}."
        why = "One other sample does that, and this optimizer's own rounding seldom."
        yield Finding(step, False, f"{text} {why}")


def _is_abrupt(gaps: Gaps, at: int) -> bool:
    """Whether the norms agreed so well, up to the step before, that no branch had flipped."""
    if gaps.gradient is None or not at or gaps.steps[at] - gaps.steps[at - 1] > 1:
        return False
    return bool(gaps.loss[at] > 300 * gaps.gradient[:at][-_LASTING:].max())


def _of_the_scale(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """Rounding turns a gradient more than it stretches it."""
    if gaps.gradient is None or gaps.stretch is None or not gaps.has_directions:
        return
    earlier = np.maximum(before(gaps.gradient), setting.precision.gradient)
    is_stretched = gaps.stretch > np.maximum(0.99 * gaps.gradient, 1e-4)
    for at in _places(is_stretched & (gaps.stretch > 10 * earlier)):
        if gaps.stretch[at : at + _LASTING].min() > gaps.stretch[at] / 2:
            name = gaps.name.replace("loss", "gradient", 1)
            text = f"From step {gaps.steps[at]:,} on, the {name} has the same direction but "
            yield Finding(int(gaps.steps[at]), True, f"{text}a norm {gaps.stretch[at]:.0e} apart.")


def _of_the_gradient(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """A jump that is too large for a flipped branch, and stays."""
    if (gradient := gaps.gradient) is None:
        return
    precision = setting.precision
    earlier = np.maximum(before(gradient), precision.gradient)
    for at in _places(gradient > np.maximum(100 * earlier, precision.worst_gradient), 1):
        lasting, step = gradient[at : at + _LASTING], int(gaps.steps[at])
        is_next = step - gaps.steps[at - 1] <= 1
        if is_next and len(lasting) > 1 and lasting.min() > precision.worst_gradient:
            text = f"{_both(gaps, at)} at step {step:,}, up from {earlier[at]:.0e} for the latter."
            yield Finding(step, gaps.has_directions and not setting.routes, text)


def _creeps(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """A small jump that adds up with each step. A flip is larger, or is followed by a fall."""
    if (gradient := gaps.gradient) is None or not (gaps.has_directions and setting.is_linear):
        return
    earlier = np.maximum(before(gradient), setting.precision.gradient)
    for at in _places((gradient > 30 * earlier) & (gradient < 1e-3), 1, len(gradient) - _LASTING):
        if gradient[at + 1 : at + _LASTING].min() > gradient[at]:
            step = int(gaps.steps[at])
            text = f"{_both(gaps, at)} at step {step:,}, up from {earlier[at]:.0e} for the latter,"
            yield Finding(step, False, f"{text} and then by more. Rounding seldom does that.")


def _of_both(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """Loss and gradient leave a steady level in one step. In 16 bits no jump is much larger."""
    loss, gradient, precision = gaps.loss, gaps.gradient, setting.precision
    if gradient is None or not gaps.has_directions or setting.routes:
        return
    earlier = np.maximum(before(loss), max(precision.loss, setting.least_jump / 3))
    usual = np.maximum(before(gradient), precision.gradient)
    for at in _places((loss > 3 * earlier) & (gradient > 4 * usual), _SHIFT, len(loss) - _LASTING):
        next_ones, step = slice(at, at + 2 * _LASTING), int(gaps.steps[at])
        level = np.median(gradient[next_ones])
        stays = level > 4 * usual[at] and np.median(loss[next_ones]) > 3 * earlier[at]
        is_sharp = level / 3 < gradient[at] < level * 3 and not _was_rising(gaps, at)
        if stays and is_sharp and step not in setting.moves:
            text = f"{_both(gaps, at)} from step {step:,} on, up from {earlier[at]:.0e} and "
            yield Finding(step, True, f"{text}{usual[at]:.0e}.")


def _shifts(gaps: Gaps, setting: Setting) -> Iterator[Finding]:
    """One loss steps aside and stays there. It shows also after the runs have drifted."""
    loss, precision = gaps.loss, setting.precision
    earlier = np.maximum(before(loss), precision.loss)
    for at in _places(loss > 2 * earlier, _SHIFT, len(loss) - _SHIFT):
        signed, step = gaps.signed_loss[at : at + 2 * _SHIFT], int(gaps.steps[at])
        side = signed * np.sign(signed[0])
        least = precision.worst_loss if step in setting.moves else 10 * precision.loss
        level = np.median(side[:_SHIFT])
        if level <= max(3 * earlier[at], least, setting.least_jump) or _was_rising(gaps, at):
            continue
        if loss[at] > level / 3 and np.quantile(side, 0.1) > level / 4:
            yield Finding(
                step,
                gaps.has_directions and level > 10 * earlier[at],
                f"From step {step:,} on, {'B' if signed[0] > 0 else 'A'}'s {gaps.name} is higher "
                f"by about {level:.0e}, where the two had been within {earlier[at]:.0e}.",
            )


def _was_rising(gaps: Gaps, at: int) -> bool:
    """Whether the gradients had begun to part in the steps before, which moves the loss."""
    if gaps.gradient is None:
        return False
    recent = gaps.gradient[:at][-_RECENT:]
    return bool(recent[-_LASTING:].max() > 3 * recent[:-_LASTING].max())


def _places(flags: NDArray[np.bool_], first: int = 0, last: int | None = None) -> list[int]:
    places = np.flatnonzero(flags[: None if last is None else max(last + 1, 0)])
    found: list[int] = places[places >= first].tolist()
    return found


def _both(gaps: Gaps, at: int) -> str:
    text = f"The {gaps.name} differs by {gaps.loss[at]:.0e}"
    if gaps.gradient is None:
        return text
    what = "gradient" if gaps.has_directions else "gradient's norm"
    return f"{text} and the {what} by {gaps.gradient[at]:.0e}"
