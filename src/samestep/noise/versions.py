"""Keeps a random operator of a later torch from drawing noise that follows the layout."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from samestep.errors import users_line
from samestep.noise import compat
from samestep.noise.draws import Draws
from samestep.rng.generators import preserved
from samestep.versions import unsupported

# All that the keyed kernels read. They would ignore any other.
_ARGUMENTS = {"self", "input", "out", "noise", "generator", "train", "training", "replacement"}
_ARGUMENTS |= {"p", "prob", "count", "n", "num_samples", "from", "to", "lower", "upper"}
_ARGUMENTS |= {"mean", "std", "median", "sigma", "lambd"}
# Marked as random, but on a CPU they take no dropout. The probe of attention sees to that.
_NOT_DRAWING = ("_fused_sdp_choice", "_scaled_dot_product_flash_attention_for_cpu")

_ON_A_CPU = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_aten = torch.ops.aten
_PROBES: dict[str, Callable[[Tensor], Any]] = {
    "dropout": lambda ones: _aten.dropout(ones, 0.5, True),
    "feature_dropout": lambda ones: _aten.feature_dropout(ones, 0.5, True),
    "alpha_dropout": lambda ones: _aten.alpha_dropout(ones, 0.5, True),
    "scaled_dot_product_attention": lambda ones: _aten.scaled_dot_product_attention(
        ones, ones, ones, dropout_p=0.5
    ),
    "bernoulli": _aten.bernoulli,
    "rand_like": _aten.rand_like,
    "randn_like": _aten.randn_like,
    "randint_like": lambda ones: _aten.randint_like(ones, 2),
    "rand": lambda ones: _aten.rand([2], device=ones.device),
    "randn": lambda ones: _aten.randn([2], device=ones.device),
    "randint": lambda ones: _aten.randint(2, [2], device=ones.device),
    "randperm": lambda ones: _aten.randperm(2, device=ones.device),
}


def has_known_arguments(operation: Any) -> bool:
    return compat.arguments_of(operation).keys() <= _ARGUMENTS


def unknown_operators(keyed: Collection[Any]) -> list[Any]:
    """Those that draw in a CPU kernel of their own. An accelerator's generator is watched."""
    found = (each for each in compat.random_cpu_operators() if each not in keyed)
    return [each for each in found if each.overloadpacket.__name__ not in _NOT_DRAWING]


def refusing_kernel(operation: Any) -> Callable[..., Any]:
    """It stops only the programs that draw with this operator."""
    defaults = compat.arguments_of(operation)
    if not compat.takes_a_tensor(operation):  # The place of our kernels is taken by torch's own.
        raise unsupported("torch", f"it has a random operator, `{operation}`, that is not keyed")

    @compat.never_compiled
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        is_idle = given.get("dropout_p") == 0 or given.get("generator") or compat.is_compiling()
        if Draws.current() is not None and not is_idle:
            raise unsupported(
                "torch",
                f"the draw at {users_line()} uses `{operation}`, which samestep cannot key, so the "
                'noise would follow the layout (`noise="micro_batch"` puts up with that)',
            )
        return compat.on_backend(operation, keyset, *args, **kwargs)

    return kernel


class _Listener(Draws):
    """Notes that a keyed kernel was reached, and leaves the draw to torch."""

    def __init__(self) -> None:
        self.was_asked = False

    def draw(self, *_: Any) -> None:
        self.was_asked = True


@cache
def require_keyed_paths() -> None:
    """torch's common draws must still end in the kernels that samestep stands in for."""
    ones = torch.ones(1, 1, 2, 2, dtype=torch.float32, device="cpu")
    for name, draw in _PROBES.items():
        with preserved(), sdpa_kernel(_ON_A_CPU), _Listener() as listener:
            draw(ones)
        if not listener.was_asked:
            raise unsupported("torch", f"`{name}` draws its noise where samestep cannot key it")
