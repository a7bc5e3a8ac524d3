"""Stands in for torch's random kernels. All its dropouts and random factories end in these."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samestep.noise import compat, samplers, versions
from samestep.noise.counters import Draw, working_type
from samestep.noise.draws import Draws

Given = dict[str, Any]
Values = Callable[[Draw, Given], Any]

_library = torch.library.Library("aten", "IMPL")
_eager_draws = compat.EagerDraws(lambda: Draws.current() is not None)


def install() -> None:
    """They last as long as the process, and outside `Draws` pass each call on to torch."""
    _register_all()
    versions.require_keyed_paths()
    _eager_draws.install()


@cache
def _register_all() -> None:
    kernels = {}
    for names, values in _KERNELS.items():
        for name in names.split():
            operation = compat.operator_named(name)
            if operation is not None and versions.has_known_arguments(operation):
                kernels[operation] = _kernel(operation, values)
    for operation in versions.unknown_operators(kernels):
        kernels[operation] = versions.refusing_kernel(operation)
    for operation, kernel in kernels.items():
        _library.impl(operation, kernel, compat.LAST_KEY, with_keyset=True)


def _kernel(operation: Any, values: Values) -> Callable[..., Any]:
    defaults, name = compat.arguments_of(operation), operation.overloadpacket.__name__

    @compat.never_compiled
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        with compat.without_function_modes():
            draws = None if kwargs.get("generator") else Draws.current()
            if draws is not None and not compat.is_compiling():
                given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
                first = next(each for each in given.values() if isinstance(each, Tensor))
                if (shape := _shape(name, given, first)) is not None:
                    draw = draws.draw(shape, first.device, name)
                    if draw is not None:
                        return _result(name, given, first, values(draw, given))
            return compat.on_backend(operation, keyset, *args, **kwargs)

    return kernel


def _shape(name: str, given: Given, first: Tensor) -> tuple[int, ...] | None:
    """That of the noise; None if there is none, or if torch is to refuse the arguments."""
    if given.get("generator") or first.is_meta or first.layout != torch.strided or first.is_nested:
        return None
    is_idle = given.get("train") is False or given.get("training") is False
    if is_idle or not _IS_VALID.get(name, _is_floating)(given, first):
        return None
    if name == "randperm":
        shape: tuple[int, ...] = (given["n"],)
    elif name == "multinomial":
        shape = (*first.shape[:-1], given["num_samples"] if _repeats(given) else first.shape[-1])
    elif name in ("normal", "binomial"):
        operands = [
            each for key, each in given.items() if isinstance(each, Tensor) and key != "out"
        ]
        shape = tuple(torch.broadcast_shapes(*(each.shape for each in operands)))
    else:
        shape = tuple(first.shape)
    return None if 0 in shape else shape


def _result(name: str, given: Given, first: Tensor, values: Any) -> Any:
    if (out := given.get("out")) is not None:
        return out.resize_(values.shape).copy_(values)
    if name.endswith("_"):
        return first.copy_(values)
    return values if name in ("native_dropout", "multinomial") else values.to(first.dtype)


def _is_floating(given: Given, first: Tensor) -> bool:
    widths = [given.get(name, 1) for name in ("std", "sigma", "lambd")]
    are_positive = all(isinstance(width, Tensor) or width > 0 for width in widths)
    is_ordered = given.get("from", 0) <= given.get("to", 1)
    return (first.is_floating_point() or first.is_complex()) and are_positive and is_ordered


def _is_probability(given: Given, _: Tensor) -> bool:
    return isinstance(given.get("p"), Tensor) or 0 <= given.get("p", 0) <= 1


def _range(given: Given) -> tuple[int, int]:
    dtype = given["self"].dtype
    if dtype.is_floating_point:
        most = int(2 / torch.finfo(dtype).eps)
    else:
        most = 1 if dtype == torch.bool else torch.iinfo(dtype).max
    return given.get("from", 0), most + 1 if given.get("to") is None else given["to"]


def _is_range(given: Given, first: Tensor) -> bool:
    low, high = _range(given)
    return low < high <= max(_range({"self": first})[1], high * first.is_floating_point())


def _repeats(given: Given) -> bool:
    return bool(given["replacement"] or given["num_samples"] == 1)


def _has_enough(given: Given, first: Tensor) -> bool:
    if not (first.is_floating_point() and first.ndim in (1, 2) and first.shape[-1]):
        return False
    return bool(
        given["num_samples"] > 0 and (_repeats(given) or given["num_samples"] <= first.shape[-1])
    )


_IS_VALID: dict[str, Callable[[Given, Tensor], bool]] = {
    "bernoulli": _is_probability,
    "bernoulli_": _is_probability,
    "native_dropout": _is_probability,
    "geometric_": lambda given, _: 0 < given["p"] < 1,
    "random_": _is_range,
    "randperm": lambda given, _: given["n"] > 0,
    "multinomial": _has_enough,
}


def _real_or_complex(make: Callable[[torch.dtype, int], Tensor], dtype: torch.dtype) -> Tensor:
    real = make(dtype.to_real(), 0)
    return torch.complex(real, make(dtype.to_real(), 1)) if dtype.is_complex else real


def _uniform(draw: Draw, given: Given) -> Tensor:
    low, high = given["from"], given["to"]

    def make(dtype: torch.dtype, stream: int) -> Tensor:
        values = draw.uniform(dtype, stream)
        if (low, high) == (0, 1):
            return values
        moved: Tensor = (values.to(working_type(dtype)) * (high - low) + low).to(dtype)
        return moved.masked_fill_(moved >= high, low)  # Rounding may reach the open end.

    return _real_or_complex(make, given["self"].dtype)


def _normal(draw: Draw, given: Given) -> Tensor:
    mean, deviation = given["mean"], given["std"]
    if isinstance(deviation, Tensor):
        compat.require(deviation >= 0, "normal expects all elements of std >= 0.0")
    dtype = next(each for each in given.values() if isinstance(each, Tensor)).dtype
    values = _real_or_complex(draw.normal, dtype)
    values.mul_(deviation / math.sqrt(1 + dtype.is_complex))
    return values.add_(mean)


def _whole(draw: Draw, given: Given) -> Tensor:
    low, high = _range(given)
    if high - low < 2**63:
        return draw.whole_numbers(63).remainder_(high - low).add_(low)
    # Nearly all of int64, as a seed is drawn.
    return (draw.bits() if low < 0 else draw.whole_numbers(63)).clamp_(low, high - 1)


def _bernoulli(draw: Draw, given: Given) -> Tensor:
    chance: Any = given.get("p", given["self"])
    if not isinstance(chance, Tensor):
        return draw.ones(chance)
    compat.require((chance >= 0) & (chance <= 1), "bernoulli expects probabilities in [0, 1]")
    values = draw.uniform(working_type(chance.dtype))
    return values < chance.to(values.device)


def _dropout(draw: Draw, given: Given) -> tuple[Tensor, Tensor]:
    keep = 1 - given["p"]
    mask = torch.empty_like(given["input"], dtype=torch.bool).copy_(draw.ones(keep))
    return (given["input"] * mask).mul_(1 / keep if keep else 0), mask


def _rrelu(draw: Draw, given: Given) -> Tensor:
    values, low = given["self"], given["lower"]
    slopes = draw.uniform(working_type(values.dtype)) * (given["upper"] - low) + low
    result: Tensor = values * given["noise"].copy_(torch.where(values <= 0, slopes, 1))
    return result


def _multinomial(draw: Draw, given: Given) -> Tensor:
    weights: Tensor = given["self"].to(working_type(given["self"].dtype))
    sums = weights.cumsum(-1)
    total = sums[..., -1:]
    is_valid = (weights >= 0) & total.isfinite() & (total > 0)
    compat.require(is_valid, "probability tensor contains either `inf`, `nan` or element < 0")
    uniform = draw.inside(weights.dtype)
    if _repeats(given):
        return torch.searchsorted(sums, uniform * total)
    return (weights / -uniform.log()).topk(given["num_samples"]).indices


def _gamma(draw: Draw, given: Given) -> Tensor:
    return (
        samplers.log_gamma(draw, given["self"]).exp().clamp_(torch.finfo(given["self"].dtype).tiny)
    )


def _dirichlet(draw: Draw, given: Given) -> Tensor:
    limits = torch.finfo(given["self"].dtype)
    shares = samplers.log_gamma(draw, given["self"]).softmax(-1)
    return shares.clamp_(limits.tiny, 1 - limits.eps / 2)


def _poisson(draw: Draw, given: Given) -> Tensor:
    compat.require(given["self"] >= 0, "invalid Poisson rate, expected rate to be non-negative")
    return samplers.poisson(draw, given["self"])


def _inside(draw: Draw, given: Given) -> Tensor:
    return draw.inside(given["self"].dtype)


_NORMALS = [f"normal.{kinds}" for kinds in ("Tensor_float", "float_Tensor", "Tensor_Tensor")]
_KERNELS: dict[str, Values] = {
    "uniform_": _uniform,
    " ".join(["normal_", *_NORMALS, *(f"{name}_out" for name in _NORMALS)]): _normal,
    "random_ random_.from random_.to": _whole,
    "bernoulli_.float bernoulli_.Tensor bernoulli.out": _bernoulli,
    "native_dropout": _dropout,
    "rrelu_with_noise rrelu_with_noise_ rrelu_with_noise.out": _rrelu,
    "multinomial multinomial.out": _multinomial,
    "randperm.generator_out": lambda draw, _: draw.bits().argsort(stable=True),
    "exponential_": lambda draw, given: _inside(draw, given).log_() / -given["lambd"],
    "geometric_": lambda draw, given: (
        _inside(draw, given).log_() / math.log1p(-given["p"])
    ).ceil_(),
    "log_normal_": lambda draw, given: _normal(draw, given).exp_(),
    "cauchy_": lambda draw, given: (
        (math.pi * (_inside(draw, given) - 0.5)).tan_() * given["sigma"] + given["median"]
    ),
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
    "poisson": _poisson,
    "binomial": lambda draw, given: samplers.binomial(draw, given["count"], given["prob"]),
}
