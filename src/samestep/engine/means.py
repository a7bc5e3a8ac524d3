"""The gradient of a loss made of `Mean`s and `Sum`s.

One denominator needs no extra pass: every micro-batch is divided by a guess, and the sum is
corrected afterwards. Several must be known first, from `counts` or from a pass that counts.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from samestep.data.step_input import MicroBatch
from samestep.engine.graph import leaves_behind
from samestep.engine.passes import Gradient, Job, Passes
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.terms import Collect, Term
from samestep.losses.totals import Summed, TermRecorder, Totals, exact_sum, named_terms

Counts = Callable[[Any], Any]

# A declared count may be a float32 sum of class weights.
_COUNT_TOLERANCE = 1e-5


@dataclass
class Expectations:
    """What earlier updates showed of a loss. They save work; a wrong one is corrected."""

    count_per_unit: float = 1.0
    several_denominators: bool = False
    encode_repeats: bool = False
    divides_by_zero: bool = False
    """Whether a mean over nothing has spoiled a gradient, so that counts must be waited for."""

    def guess(self, size: int) -> float:
        # With a power of two the bits ignore the guess, and so what earlier steps showed.
        return 2.0 ** round(math.log2(self.count_per_unit * size))


def mean_gradient(
    passes: Passes, loss: Callable[[Any], Any], counts: Counts | None, expected: Expectations
) -> Gradient:
    if counts is not None:
        return _with_denominators(passes, loss, expected, _declared(passes, counts), declared=True)
    if expected.several_denominators:
        counted = _counted(passes, loss)
        expected.several_denominators = _common_denominator(counted) is None
        if expected.several_denominators:
            return _with_denominators(passes, loss, expected, counted.denominators)
    return _with_guess(passes, loss, expected)


def _with_guess(passes: Passes, loss: Callable[[Any], Any], expected: Expectations) -> Gradient:
    job = passes.job
    guess = expected.guess(job.share.size)
    gradient = _backward_pass(passes, loss, expected, None, guess)
    summed = gradient.totals.terms["loss"]
    count = _common_denominator(summed)
    if count is None:
        expected.several_denominators = True
        return _with_denominators(passes, loss, expected, summed.denominators)
    if not 0 < count < math.inf:
        return gradient
    expected.count_per_unit = count / job.share.size
    overflowed = count > 2 * guess and not math.isfinite(gradient.raw_norm)
    if (overflowed or count < guess / 16) and (
        job.loss_scale or any(parameter.dtype == torch.float16 for parameter in job.parameters)
    ):
        return _with_guess(passes, loss, expected)  # float16 has too little range for a bad guess.
    return gradient._replace(factor=guess / count / (job.loss_scale or 1))


def _common_denominator(summed: Summed) -> float | None:
    if not all(math.isfinite(count) for count in summed.denominators):
        return math.nan
    distinct = {1.0 if count is None else count for count in summed.counts}
    return distinct.pop() if len(distinct) == 1 else None


def _with_denominators(
    passes: Passes,
    loss: Callable[[Any], Any],
    expected: Expectations,
    denominators: list[float],
    *,
    declared: bool = False,
) -> Gradient:
    gradient = _backward_pass(passes, loss, expected, denominators, 1.0)
    used = gradient.totals.terms["loss"].denominators
    label = passes.job.title
    source = "`counts` declared" if declared else "an earlier pass found"
    if len(used) != len(denominators):
        raise raised_on_all_ranks(
            InputError(
                f"{label}: {source} {len(denominators)} denominator(s), but the loss has "
                f"{len(used)} `Mean`(s). There must be one for each, in the order they are added."
            )
        )
    for nth, (assumed, real) in enumerate(zip(denominators, used, strict=True), 1):
        if math.isfinite(real) and not math.isclose(assumed, real, rel_tol=_COUNT_TOLERANCE):
            effect = f"{real / assumed:.4g} times the true one" if assumed else "lost"
            fix = (
                "Count what the loss counts; if the model shifts its labels, `labels[:, 1:]`."
                if declared
                else "The loss must repeat itself: draw masks from torch's global generator."
            )
            raise raised_on_all_ranks(
                InputError(
                    f"{label}: {source} {assumed:,.10g} for mean {nth} but the loss used "
                    f"{real:,.10g}, so its gradient would be {effect}. {fix}"
                )
            )
    return gradient._replace(factor=1 / (passes.job.loss_scale or 1))


def _backward_pass(
    passes: Passes,
    loss: Callable[[Any], Any],
    expected: Expectations,
    denominators: list[float] | None,
    guess: float,
) -> Gradient:
    """Divide each mean by its denominator; with none given, divide every part by `guess`."""
    job, recorder = passes.job, TermRecorder()
    scale = (job.loss_scale or 1) / guess
    in_lockstep = job.modules.in_lockstep
    # The bits must not depend on what earlier steps showed.
    waits_for_counts = expected.divides_by_zero or job.bitwise

    def work(call: MicroBatch, batch: Any) -> None:
        with job.autocast():
            terms = named_terms(loss(batch))
        parts = trained_term(terms)._parts
        if not call.is_filler:
            recorder.add(terms, call.positions)
        remaining = repeat(1.0) if denominators is None else iter(denominators)
        by_part = [1.0 if part.divisor is None else next(remaining, 1.0) for part in parts]
        roots, weights, divides_by_zero = [], [], []
        for part, denominator in zip(parts, by_part, strict=True):
            # A part that is empty over the whole step is left out, on every rank alike.
            if not part.total.requires_grad or not denominator:
                continue
            is_known = waits_for_counts or not isinstance(part.divisor, Tensor)
            if is_known and not in_lockstep and part.divides_by_zero:
                divides_by_zero.append(part.total)
            else:
                roots.append(part.total)
                weights.append(
                    torch.full_like(part.total, 0 if call.is_filler else scale / denominator)
                )
        if divides_by_zero:
            _mark_as_used(job, divides_by_zero)
        if roots:
            torch.autograd.backward(roots, weights)

    passes.reset()
    passes.visit_backward(work)
    gradient = passes.reduce(recorder)
    if waits_for_counts or math.isfinite(gradient.raw_norm) or not gradient.totals.has_zero_count():
        return gradient
    expected.divides_by_zero = True
    return _backward_pass(passes, loss, expected, denominators, guess)


def _mark_as_used(job: Job, roots: list[Tensor]) -> None:
    """Give a zero gradient, as one whole-batch pass would; an optimizer skips only None."""
    embeddings = job.modules.of_type((nn.Embedding, nn.EmbeddingBag))
    dense = set(map(id, job.parameters)) - {id(each.weight) for each in embeddings if each.sparse}
    for leaf in leaves_behind(roots):
        if id(leaf) in dense and leaf.grad is None:
            leaf.grad = torch.zeros_like(leaf)


def trained_term(terms: Mapping[str, Term | Collect]) -> Term:
    term = terms.get("loss")
    if not isinstance(term, Term):
        raise InputError(
            f"The loss function returned {list(terms)}, with nothing to train. "
            'Return a `Mean` or `Sum`, alone or in a dict under the key "loss".'
        )
    for name in ("grad_norm", "lr"):
        if name in terms:
            raise InputError(f'"{name}" is a name that the update reports. Rename that term.')
    return term


def _counted(passes: Passes, loss: Callable[[Any], Any]) -> Summed:
    job, recorder = passes.job, TermRecorder()

    def work(call: MicroBatch, batch: Any) -> None:
        # Autograd stays on for losses that use it, such as a gradient penalty. FSDP would then
        # wait for a backward pass.
        with job.autocast(), torch.set_grad_enabled(not job.modules.sharded):
            term = trained_term(named_terms(loss(batch)))
        if not call.is_filler:
            recorder.add({"loss": term}, None)

    passes.reset()
    passes.visit(work)
    terms = Totals(passes.exchange(" (counting)", recorder.read()[0])).terms
    return terms.get("loss", Summed([], [1.0], 0.0))


def _declared(passes: Passes, counts: Counts) -> list[float]:
    own: list[list[Any]] = []

    def work(call: MicroBatch, batch: Any) -> None:
        if not call.is_filler:
            own.append(_as_list(counts(batch)))

    passes.visit(work)
    try:
        numbers = [[float(count) for count in row] for row in own]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"`counts` returned {own[0]!r:.80}. Return one number for each `Mean` of the loss."
        ) from None
    rows = [row for rank in passes.exchange(" (its counts)", numbers) for row in rank]
    width = max(map(len, rows), default=0)
    return [exact_sum(row[place] for row in rows if place < len(row)) for place in range(width)]


def _as_list(declared: Any) -> list[Any]:
    if isinstance(declared, Mapping):
        return _as_list(declared["loss"]) if "loss" in declared else list(declared.values())
    many = isinstance(declared, list | tuple) or getattr(declared, "ndim", 0) > 0
    return list(declared) if many else [declared]
