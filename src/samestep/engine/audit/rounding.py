"""How far rounding alone can move a gradient."""

from typing import Any

import torch
from torch import Tensor

from samestep.modules.attributes import is_plain

# By the coarsest type in use: the relative gap that always passes, and that of a jittered operand.
_LIMITS = {
    torch.float64: (1e-5, 2.0**-48),
    torch.float32: (3e-4, 2.0**-20),
    torch.float16: (5e-3, 2.0**-10),
    torch.bfloat16: (2e-2, 2.0**-8 * 1.01),
}
_PRODUCTS = ("mm", "mv", "convolution", "attention", "rnn")
_INSIDE_FLOAT32 = {"tf32": torch.float16, "bf16": torch.bfloat16}


class Rounding:
    """Notes the coarsest type that the operations use, and can jitter the operands of products.

    Kernels round differently for other shapes. A ReLU near zero or a close choice of experts can
    magnify that without limit, and then does the same to the jitter.
    """

    def __init__(self) -> None:
        self.tolerance = _LIMITS[torch.float64][0]
        self.jitter = 0
        """1 or -1 moves each operand one way or the opposite."""
        self._on_cpu = _INSIDE_FLOAT32.get(torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]

    def note(self, tensor: Tensor) -> None:
        self.tolerance = max(self.tolerance, self._limits(tensor)[0])

    def operands(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.jitter or not any(product in name for product in _PRODUCTS):
            return args
        is_copy = name.endswith("_") or "backward" in name
        return args if is_copy else (*map(self._jittered, args[:3]), *args[3:])

    def _jittered(self, operand: Any) -> Any:
        if not (isinstance(operand, Tensor) and is_plain(operand) and operand.is_floating_point()):
            return operand
        generator = torch.Generator(operand.device).manual_seed(0)
        signs = torch.empty_like(operand).bernoulli_(generator=generator).mul_(2).sub_(1)
        moved = torch.addcmul(operand, operand, signs, value=self.jitter * self._limits(operand)[1])
        return torch.where(moved.isfinite(), moved, operand)

    def _limits(self, tensor: Tensor) -> tuple[float, float]:
        dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        if dtype == torch.float32:
            # A GPU's convolutions use TF32 by default, which has the precision of float16.
            dtype = (self._on_cpu or dtype) if tensor.is_cpu else torch.float16
        return _LIMITS.get(dtype, (0.0, 0.0))
