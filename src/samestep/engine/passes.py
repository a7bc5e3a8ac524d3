"""What each kind of pass makes of a micro-batch, for a loss of `Mean`s and `Sum`s."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.data.batches import map_leaves
from samestep.data.step_input import MicroBatch
from samestep.devices.transfers import kept, numbers_of, upload
from samestep.engine.attempt import Attempt
from samestep.engine.graph import zero_gradients_of_empty
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.matching import Key, keys_of
from samestep.losses.terms import Part, parts_of
from samestep.losses.totals import (
    Summed,
    TermRecorder,
    Totals,
    exact_sum,
    named_terms,
    trained_term,
)

Counts = Callable[[Any], Any]

# A declared count may be a float32 sum of class weights.
_COUNT_TOLERANCE = 1e-5
# A few tokens may go to another expert where kernels do not repeat their rounding.
_MEANS_TOLERANCE = 0.01


class Roots(NamedTuple):
    """Where a micro-batch's backward pass starts, and with which gradients."""

    tensors: list[Tensor]
    gradients: list[Tensor]


class Pass:
    """One rank's side of a pass."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        """The user's, to be called on each batch."""
        self.recorder = TermRecorder()

    def take(self, micro_batch: MicroBatch, returned: Any) -> Roots | None:
        """Note what the function returned, and say where a backward pass is to start."""
        return None

    def report(self) -> Any:
        """What this rank tells the others at the end."""
        return self.recorder.read()

    def conclude(self, reports: list[Any]) -> Any:
        """What the pass has found, from all ranks' reports."""
        return Totals(reports)


class Evaluating(Pass):
    def take(self, micro_batch: MicroBatch, returned: Any) -> None:
        if not micro_batch.is_filler:
            terms = named_terms({} if returned is None else returned)
            self.recorder.add(terms, micro_batch.positions)
        elif returned is None or (isinstance(returned, Mapping) and not returned):
            raise InputError(
                "Under FSDP some batches are repeated, so a function that keeps its own results "
                "would count them twice. Return them in a `Collect`, which counts each once."
            )


class Declaring(Pass):
    """Finds the denominators that `counts` declares: a list in order, or a dict by name."""

    def __init__(self, counts: Counts) -> None:
        super().__init__(counts)
        self._declared: list[Any] = []

    def take(self, micro_batch: MicroBatch, returned: Any) -> None:
        if not micro_batch.is_filler:
            self._declared.append(map_leaves(returned, kept))

    def report(self) -> list[dict[Any, float]]:
        try:
            rows = list(map(_by_key, self._declared))
            numbers = iter(numbers_of([number for row in rows for number in row.values()]))
            return [{key: next(numbers) for key in row} for row in rows]
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"`counts` returned {self._declared[0]!r:.80}. Return one number for each `Mean` "
                "of the loss."
            ) from None

    def conclude(self, reports: list[Any]) -> "Declared":
        rows = [row for rank in reports for row in rank]
        keys = dict.fromkeys(key for row in rows for key in row)
        return Declared({key: exact_sum(row.get(key, 0) for row in rows) for key in keys})


class Declared(dict[Any, float]):
    """Denominators that hold by name where every mean has one of these names, else in order."""

    def for_means(self, keys: Sequence[Key]) -> list[float]:
        if self.names(keys):
            return [self[key] for key in keys]
        return [*self.values(), *[1.0] * len(keys)][: len(keys)]

    def names(self, keys: Sequence[Key]) -> bool:
        return all(isinstance(key, str) and key in self for key in keys)


def _by_key(declared: Any) -> dict[Any, Any]:
    if isinstance(declared, Mapping):
        return _by_key(declared["loss"]) if "loss" in declared else dict(declared)
    many = isinstance(declared, list | tuple) or getattr(declared, "ndim", 0) > 0
    return dict(enumerate(declared if many else [declared]))


class Counting(Pass):
    """Finds the denominators, unless they turn out to be one number."""

    def take(self, micro_batch: MicroBatch, returned: Any) -> None:
        term = trained_term(named_terms(returned))
        if not micro_batch.is_filler:
            self.recorder.add({"loss": term}, None)

    def conclude(self, reports: list[Any]) -> dict[Key, float] | None:
        loss = Totals(reports).terms.get("loss")
        return loss.denominators if loss and loss.common_denominator is None else None


class Training(Pass):
    def __init__(self, loss: Callable[[Any], Any], attempt: Attempt) -> None:
        super().__init__(loss)
        self._attempt = attempt

    def take(self, micro_batch: MicroBatch, returned: Any) -> Roots:
        attempt, terms = self._attempt, named_terms(returned)
        parts = parts_of(trained_term(terms))
        scale = 0.0
        if not micro_batch.is_filler:
            self.recorder.add(terms, micro_batch.positions)
            scale = attempt.loss_scale or 1
        if any(part.is_product for part in parts):
            parts = linearised(parts, getattr(attempt.known, "means", {}))
        if attempt.known is None:
            divisors = [attempt.guess] * len(parts)
        else:
            divisors = list(denominators_of(parts, attempt.known))
        return weighted(parts, divisors, scale, guards=attempt.guards_counts)


def linearised(parts: Sequence[Part], means: Mapping[Key, Any]) -> tuple[Part, ...]:
    """Products as sums. A pass that does not know their `means` yet will be made again."""

    def about(key: Key, total: Tensor) -> Tensor:
        known = torch.tensor(means.get(key, [[0], [0]]), dtype=total.dtype, device="cpu")
        return upload(known, total.device)

    pairs = zip(keys_of(parts), parts, strict=True)
    return tuple(p.linearised(about(key, p.total)) if p.is_product else p for key, p in pairs)


def denominators_of(parts: Sequence[Part], known: Mapping[Any, float]) -> Iterator[float]:
    means = keys_of([part for part in parts if part.divisor is not None])
    found = iter(
        known.for_means(means) if isinstance(known, Declared) else [known.get(k, 1) for k in means]
    )
    return (1.0 if part.divisor is None else next(found) for part in parts)


def weighted(parts: Sequence[Part], divisors: list[float], scale: float, *, guards: bool) -> Roots:
    """With `guards`, a mean whose count is on a device is guarded against a count of 0 too."""
    roots, counts = Roots([], []), list[Tensor | bool]()
    for part, divisor in zip(parts, divisors, strict=True):
        # A part that is empty over the whole step is left out, on every rank alike.
        if part.total.requires_grad and divisor:
            roots.tensors.append(part.total)
            roots.gradients.append(_constant(scale / divisor, part.total))
            if not isinstance(part.divisor, Tensor):
                counts.append(not part.divides_by_zero)
            else:
                counts.append(part.divisor != 0 if guards and part.divided else True)
    if any(each is not True for each in counts):
        zero_gradients_of_empty(roots.tensors, counts)
    return roots


def _constant(value: float, like: Tensor) -> Tensor:
    """Steps mostly want the same few, and making one shows in a tiny model's step."""
    cached = _kept_constant(value, like.dtype, like.device)
    # A hook may have written to it.
    return torch.full_like(like, value) if cached._version or type(like) is not Tensor else cached


@lru_cache(maxsize=64)
def _kept_constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


def require_denominators(title: str, known: Mapping[Any, float], loss: Summed) -> None:
    """Raise on every rank unless the loss divided by what its gradient was divided by."""
    used = loss.denominators
    if isinstance(known, Declared):
        source, assumed = "`counts` declared", known.for_means(list(used))
        fix = "Count what the loss counts; if the model shifts its labels, `labels[:, 1:]`."
        if not known.names(list(used)) and (len(known) != len(used) or not loss.is_regular):
            raise raised_on_all_ranks(
                InputError(
                    f"{title}: {source} {len(known)} denominator(s), but the loss has {len(used)} "
                    "`Mean`(s). There must be one for each, in the order they are added; where "
                    "micro-batches make different ones, return a dict by their `name`."
                )
            )
    else:
        source, assumed = "an earlier pass found", [known.get(key, 0) for key in used]
        fix = "The loss must repeat itself: draw masks from torch's global generator."
        for key, means in used.means.items():
            earlier = getattr(known, "means", {}).get(key, [[0.0] * len(means[0])] * 2)
            for old, new in zip(earlier, means, strict=True):
                if math.dist(old, new) > _MEANS_TOLERANCE * math.hypot(*new):
                    problem = "an earlier pass found other means for a `Product`"
                    raise raised_on_all_ranks(
                        InputError(f"{title}: {problem}, so its gradient would be wrong. {fix}")
                    )
    for nth, (count, real) in enumerate(zip(assumed, used.values(), strict=True), 1):
        if math.isfinite(real) and not math.isclose(count, real, rel_tol=_COUNT_TOLERANCE):
            effect = f"{real / count:.4g} times the true one" if count else "lost"
            raise raised_on_all_ranks(
                InputError(
                    f"{title}: {source} {count:,.10g} for mean {nth} but the loss used "
                    f"{real:,.10g}, so its gradient would be {effect}. {fix}"
                )
            )
