"""What a loss function returns: sums that travel with their counts."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from samestep.devices.transfers import upload
from samestep.errors import InputError
from samestep.losses.balance import Balance, parts_in, scaled_factors
from samestep.losses.origin import Origin, origin_of_caller

BARE_TENSOR_FIX = (
    "Return `Mean(values)` of the unreduced values, as in `Mean(F.cross_entropy(logits, y, "
    'reduction="none"), where=y != -100)`, or `Mean.from_mean(loss, count)` if it is already a '
    "mean over `count` things."
)


class Check(NamedTuple):
    """A test of values on a device, which is put off until they are read with all the others."""

    tensors: Sequence[Tensor]
    test: Callable[..., None]


class Part(NamedTuple):
    """One sum of a term, on one micro-batch."""

    total: Tensor
    """A number; for a `Product`, its two sums, stacked."""
    divisor: Tensor | float | None
    """What the step's total is divided by, once summed over the step; None for a `Sum`."""
    origin: Origin
    name: str | None = None
    declared: bool = False
    """Whether the count is the user's word."""
    added: bool = False
    """Whether it went through `+`, so that other micro-batches may have other parts."""
    divided: bool = False
    """Whether the user's own code divided by the count."""
    checks: tuple[Check, ...] = ()

    @property
    def divides_by_zero(self) -> bool:
        """Whether its backward pass may divide by zero. A count on a device is waited for."""
        return self.divided and not self.divisor

    @property
    def is_product(self) -> bool:
        return self.total.ndim > 0

    def scaled(self, factor: float | Tensor) -> "Part":
        total = scaled_factors(self.total, factor) if self.is_product else self.total * factor
        return self._replace(total=total)

    def linearised(self, means: Tensor) -> "Part":
        """A sum with a product's gradient, given the step's two means."""
        return self._replace(total=(self.total * means.flip(0)).sum())


class Term:
    """A sum of `Mean`s and `Sum`s, each with its own denominator."""

    # Makes `numpy_scalar * term` call __rmul__ rather than build an array.
    __array_ufunc__ = None

    _parts: tuple[Part, ...]
    _offset: float = 0.0

    def __add__(self, other: "Term | float") -> "Term":
        if isinstance(other, Term):
            return _term(self._parts + other._parts, self._offset + other._offset)
        if isinstance(other, numbers.Real):
            parts = tuple(part._replace(added=True) for part in self._parts)
            return _term(parts, self._offset + float(other))
        raise InputError(
            f"A {type(other).__name__} was added to a term, so it would count once for every "
            "micro-batch. Wrap per-sample values in `Mean` or `Sum`; for a penalty on the weights "
            "add `Mean.from_mean(penalty, len(x))`."
        )

    def __mul__(self, factor: float | Tensor) -> "Term":
        scalar = _factor(factor)
        if isinstance(scalar, Tensor) and self._offset:
            raise InputError("Multiply a term by a tensor before adding a constant to it.")
        parts = tuple(part.scaled(scalar) for part in self._parts)
        return _term(parts, self._offset * scalar if isinstance(scalar, float) else 0.0)

    def __truediv__(self, divisor: float | Tensor) -> "Term":
        return self * (1 / _factor(divisor))

    def __neg__(self) -> "Term":
        return self * -1

    def __sub__(self, other: "Term | float") -> "Term":
        return self + -other

    def __rsub__(self, other: float) -> "Term":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


class Mean(Term):
    """The sum of `values * weight` over the sum of `weight`, where `where` holds, over the step.

    `values` are unreduced and unweighted. `where` and `weight` have the shape of `values`, or
    size 1 in some of its dimensions. `name` matches it with the same part of a sum in other
    micro-batches, which a loop or a branch may build differently.
    """

    def __init__(
        self, values: Any, *, where: Any = None, weight: Any = None, name: str | None = None
    ) -> None:
        values = _summable(values, "Mean")
        if values.ndim == 0:
            raise InputError(
                "`Mean` was given a single number. If that is a mean already, averaging it would "
                f"weigh micro-batches alike, whatever they hold. {BARE_TENSOR_FIX}"
            )
        count: Tensor | float = values.numel()
        checks: tuple[Check, ...] = ()
        if where is not None:
            mask, checks = _mask(where, values)
            values, count = torch.where(mask, values, 0), mask.sum()
        if weight is not None:
            weights = _without_gradient(_matching("weight", weight, values), "`weight`")
            weights = weights if where is None else torch.where(mask, weights, 0)
            values = values * weights
            wide = torch.float64 if weights.is_cpu else values.dtype  # Not all devices have it.
            count = weights.sum(dtype=wide)
        self._parts = (Part(values.sum(), count, origin_of_caller(), _name(name), checks=checks),)

    @classmethod
    def from_sum(cls, total: Any, count: Any, *, name: str | None = None) -> Self:
        """A micro-batch's `total` over `count` things."""
        total = _single(total, "from_sum")
        return cls._of(
            Part(total, _count(count), origin_of_caller(count), _name(name), declared=True)
        )

    @classmethod
    def from_mean(cls, mean: Any, count: Any, *, name: str | None = None) -> Self:
        """A micro-batch's `mean` over `count` things, such as a Hugging Face model's own loss."""
        origin = origin_of_caller(count)
        mean, balances = parts_in(mean)
        mean, count = _single(mean, "from_mean"), _count(count)
        if isinstance(count, Tensor):
            count = count.to(mean.device)
            total = torch.where(count != 0, mean * count, 0)  # A mean over nothing is NaN.
        elif not count:
            total = torch.where(torch.zeros_like(mean, dtype=torch.bool), mean * count, 0)
        elif mean.is_cpu:
            # torch would convert a Python number, in the backward pass too. The bits are the same.
            total = mean * torch.scalar_tensor(count, dtype=mean.dtype, device="cpu")
        else:
            total = mean * count
        own = Part(total, count, origin, _name(name), declared=True, divided=True)
        return cls._of(own, *(_balance(each, own, n) for n, each in enumerate(balances, 1)))

    @classmethod
    def _of(cls, *parts: Part) -> Self:
        mean = cls.__new__(cls)
        mean._parts = parts
        return mean


class Product(Term):
    """The step's mean of `first` times its mean of `second`, added up over their last dimension.

    Both have one shape, such as (rows, tokens, experts); with one dimension they are one column.
    `where` says which rows count, and lacks the last dimension. It costs a forward pass more.
    """

    def __init__(
        self, first: Any, second: Any, *, where: Any = None, name: str | None = None
    ) -> None:
        first, second = _summable(first, "Product"), _summable(second, "Product")
        if first.shape != second.shape or first.ndim == 0:
            raise InputError(
                f"`Product` was given shapes {tuple(first.shape)} and {tuple(second.shape)}. Pass "
                "the unreduced values of both means, in one shape such as (tokens, experts)."
            )
        wide = first.dtype if first.is_floating_point() else torch.float32
        wide = torch.promote_types(wide, second.dtype)
        values = torch.stack([first.to(wide), second.to(wide)])
        values = values[..., None] if first.ndim == 1 else values
        rows = values.new_empty(values.shape[1:-1])
        count: Tensor | float = rows.numel()
        checks: tuple[Check, ...] = ()
        if where is not None:
            mask, checks = _mask(where, rows)
            values, count = torch.where(mask[..., None], values, 0), mask.sum()
        total = values.flatten(1, -2).sum(1)
        self._parts = (Part(total, count, origin_of_caller(), _name(name), checks=checks),)


class Sum(Term):
    """The total of `values` over the step."""

    def __init__(self, values: Any) -> None:
        self._parts = (Part(_summable(values, "Sum").sum(), None, origin_of_caller()),)


class Collect:
    """One row for each sample, gathered over the step or the evaluation on every rank."""

    def __init__(self, values: Any) -> None:
        if hasattr(values, "__array__") and getattr(values, "ndim", 0) > 0:
            numeric = isinstance(values, Tensor) or values.dtype.kind in "biufc"
            values = whole(torch.as_tensor(values)) if numeric else list(values)
        elif isinstance(values, Sequence) and not isinstance(values, str | bytes):
            values = list(values)
        else:
            raise InputError(
                f"`Collect` was given {values!r:.60}. Pass a tensor or list with a row per sample."
            )
        self._rows: Tensor | list[Any] = values


class Kept(Collect):
    """Anything at all, once for each micro-batch. An adapter's; `Totals.kept` gives them back."""

    def __init__(self, value: Any) -> None:
        self._rows = [value]


class Joint:
    """A loss that couples samples, computed over the whole step on any layout.

    `encode(batch)` returns a tensor, or a tuple of them, with a row per sample. `combine` gets
    the whole step's rows of each, and returns the loss as a scalar tensor.
    """

    def __init__(
        self, encode: Callable[[Any], Tensor | Sequence[Tensor]], combine: Callable[..., Tensor]
    ) -> None:
        if not callable(encode) or not callable(combine):
            raise InputError("`Joint` takes two functions: `encode(batch)` and `combine(*rows)`.")
        self._encode = encode
        self._combine = combine


Loss = Callable[[Any], Any] | Joint


def parts_of(term: Term) -> tuple[Part, ...]:
    return term._parts


def checked(mean: Mean, checks: Sequence[Check]) -> Mean:
    part, *others = mean._parts
    return Mean._of(part._replace(checks=(*part.checks, *checks)), *others) if checks else mean


def alone(part: Part) -> Term:
    """One part as a term that matches the same part of any other micro-batch."""
    return _term((Part(part.total.detach(), part.divisor, Origin()),), 0.0)


def offset_of(term: Term) -> float:
    return term._offset


def rows_of(collect: Collect) -> Tensor | list[Any]:
    return collect._rows


def functions_of(joint: Joint) -> tuple[Callable[[Any], Any], Callable[..., Any]]:
    """`encode` and `combine`."""
    return joint._encode, joint._combine


def require_loss(loss: object) -> None:
    if not callable(loss) and not isinstance(loss, Joint):
        raise InputError(
            f"The loss is a {type(loss).__name__}. Pass a function that takes a batch and returns "
            "a `Mean`: samestep calls it once for each micro-batch."
        )


def _term(parts: tuple[Part, ...], offset: float) -> Term:
    term = Term()
    term._parts, term._offset = parts, offset
    return term


def _balance(balance: Balance, mean: Part, nth: int) -> Part:
    name = mean.name and f"{mean.name}, balance {nth}"
    return Part(balance.factors, balance.count, mean.origin, name)


def _name(name: Any) -> str | None:
    if name is not None and not isinstance(name, str):
        raise InputError(f'`name` is {name!r:.60}. Pass a string, such as `f"task {{int(task)}}"`.')
    return name


def _factor(value: Any) -> float | Tensor:
    if isinstance(value, Term):
        raise InputError(
            "A product or ratio of two terms is not a sum over samples, so it would change with "
            "the cut. Use `Product` for two means over the same rows, or `Joint(encode, combine)`, "
            "whose `combine` sees the whole step."
        )
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        single: Tensor = whole(value).reshape(())
        return single
    raise InputError(
        f"A term can be scaled by one number only, not by {value!r:.60}. "
        "Pass per-sample weights as `Mean(values, weight=...)`."
    )


def whole(tensor: Any) -> Any:
    """A DTensor's own numbers are those of one part."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "full_tensor", lambda: tensor)()


def _tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return cast(Tensor, whole(values))
    try:
        if isinstance(values, list | tuple) and any(isinstance(item, Tensor) for item in values):
            return torch.stack([torch.as_tensor(item) for item in values])  # Keeps the graph.
        return torch.as_tensor(values, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"`{name}` needs numbers, but got {values!r:.60} ({error}).") from None


def _summable(values: Any, name: str) -> Tensor:
    """`values` in a type that a long sum does not spoil."""
    tensor = _tensor(values, name)
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    if tensor.is_floating_point():
        return tensor.float()
    return tensor.double() if tensor.is_cpu else tensor.long()  # Not all devices have float64.


def _single(value: Any, name: str) -> Tensor:
    tensor = _summable(value, f"Mean.{name}")
    if tensor.numel() != 1:
        raise InputError(
            f"`Mean.{name}` takes one number, but got shape {tuple(tensor.shape)}. Pass unreduced "
            "values to `Mean` itself. From DataParallel, return sums and add them up."
        )
    return tensor.reshape(()) if tensor.ndim else tensor


def _count(value: Any) -> Tensor | float:
    if isinstance(value, int | float):
        return float(value)
    count = _without_gradient(_tensor(value, "count"), "`count`")
    if count.numel() != 1:
        raise InputError(f"`count` has shape {tuple(count.shape)}. Pass one number: `mask.sum()`.")
    return float(count) if count.is_cpu else count.reshape(()).clone()  # It may be reused.


def _without_gradient(tensor: Tensor, name: str) -> Tensor:
    if tensor.requires_grad:
        raise InputError(
            f"{name} depends on the parameters, so the denominator would couple the samples. "
            "Detach it, or use `Joint(encode, combine)` to train through it."
        )
    return tensor


def _matching(name: str, given: Any, values: Tensor) -> Tensor:
    tensor = _tensor(given, name)
    if tensor.device != values.device:
        is_too_wide = tensor.dtype == torch.float64 != values.dtype
        tensor = upload(tensor.float() if is_too_wide else tensor, values.device)
    if tensor.shape == values.shape:
        return tensor
    # Ordinary broadcasting would line a per-sample mask up with the last dimension.
    if tensor.ndim and (
        tensor.ndim != values.ndim
        or any(size not in (1, full) for size, full in zip(tensor.shape, values.shape, strict=True))
    ):
        fix = "Give it their shape, or size 1 in the dimensions it spans, as `mask[:, None]` has."
        raise InputError(
            f"`{name}` has shape {tuple(tensor.shape)}, but the values have shape "
            f"{tuple(values.shape)}. {'Flatten both.' if tensor.numel() == values.numel() else fix}"
        )
    return tensor.expand_as(values)


def _mask(where: Any, values: Tensor) -> tuple[Tensor, tuple[Check, ...]]:
    mask = _matching("where", where, values)
    if mask.dtype == torch.bool:
        return mask, ()
    has_others = ((mask != 0) & (mask != 1)).any()
    if not mask.is_cpu:
        return mask.bool(), (Check([has_others], _refuse_other_values),)
    _refuse_other_values(has_others)
    return mask.bool(), ()


def _refuse_other_values(found: Tensor) -> None:
    if found:
        raise InputError(
            "`where` holds values other than 0 and 1. Pass a boolean mask, such as "
            "`labels != -100`, or pass weights as `weight=`."
        )
