"""The gradient of one pass, as micro-batches and then ranks add to it."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from samestep.data.step_input import MicroBatch
from samestep.devices.transfers import Reader
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import distinct_shards, is_sharded, local, local_gradients
from samestep.engine.overlap import Schedule
from samestep.engine.plain_sum import PlainSum
from samestep.engine.tree_sum import TreeSum
from samestep.errors import InputError
from samestep.modules.wrappers import Modules

_CPU = torch.device("cpu")
_NARROW = {torch.bfloat16, torch.float16}
_DTYPE, _KIND = attrgetter("dtype"), attrgetter("device", "dtype")


class Gradients:
    """In a step that is cut, a 16-bit parameter has a float32 stand-in that holds its sum."""

    def __init__(
        self,
        comm: Communicator,
        modules: Modules,
        parameters: Sequence[Tensor],
        *,
        is_cut: bool,
        bitwise: bool,
        schedule: Schedule | None = None,
    ) -> None:
        self._comm = comm
        self._parameters = parameters
        self._holders, self._widened = parameters, []
        if is_cut and not _NARROW.isdisjoint(map(_DTYPE, parameters)):
            self._holders = [_stand_in(p) if p.dtype in _NARROW else p for p in parameters]
            self._widened = [
                (p, h) for p, h in zip(parameters, self._holders, strict=True) if h is not p
            ]
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._has_any = False
        self.reducer = (
            TreeSum(comm, modules, self._holders)
            if bitwise
            else PlainSum(comm, modules, parameters, self._holders, schedule)
        )

    def hide(self) -> None:
        """Take the sum so far out of `.grad`, where a loss that calls `zero_grad` would lose it."""
        if self._has_any:
            self._hidden = [(p, held) for p in self._parameters if (held := p.grad) is not None]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def add(self, roots: list[Tensor], gradients: list[Tensor], micro_batch: MicroBatch) -> None:
        """Run a micro-batch's backward pass."""
        self._show()
        if roots:
            with self.reducer.last_backward() if micro_batch.is_last else nullcontext():
                torch.autograd.backward(roots, gradients)
        self._widen()
        self.reducer.take(micro_batch)

    def _show(self) -> None:
        for parameter in [p for p in self._parameters if p.grad is not None]:
            if local(parameter.grad).any():
                raise InputError(
                    "The loss called `backward()` and left a gradient on the model, which would "
                    "be weighted wrongly. Return every term that is to be trained. For an input's "
                    "gradient use `torch.autograd.grad`, or call `model.zero_grad()` afterwards."
                )
            parameter.grad = None
        for parameter, held in self._hidden:
            parameter.grad = held

    def take_once(self, ordinal: int) -> None:
        """Note that `.grad` holds a gradient that every rank computed alike."""
        self._widen()
        self.reducer.take_once(ordinal)

    def has(self, parameter: Tensor) -> bool:
        holder = next((h for p, h in self._widened if p is parameter), parameter)
        return holder.grad is not None

    def norms(self, reader: Reader) -> list[float]:
        """The norm of each gradient's local part, in order, once `reader` has read."""
        found: list[float] = []
        norms = _norms(local_gradients(self._holders))
        reader.add(norms, lambda *read: found.extend(n for each in read for n in each.tolist()))
        return found

    def share_of_norm(self, norms: list[float]) -> float:
        """This rank's part, such that each distinct element counts once over all ranks."""
        holders: list[Any] = [holder for holder in self._holders if holder.grad is not None]
        rank, size = self._comm.job.rank, self._comm.job.size
        return math.hypot(
            *(
                norm * math.sqrt(distinct_shards(holder) / size)
                if is_sharded(holder)
                else (0.0 if rank else norm)
                for norm, holder in zip(norms, holders, strict=True)
            )
        )

    def by_parameter(self, norms: list[float]) -> dict[int, float]:
        """`norms`, by the index of each one's parameter."""
        used = [index for index, holder in enumerate(self._holders) if holder.grad is not None]
        return dict(zip(used, norms, strict=True))

    def finish(self, factor: float) -> None:
        """Leave the sum times `factor` in each parameter's `.grad`."""
        if factor != 1 and (gradients := local_gradients(self._holders)):
            _multiply(gradients, factor)
        for parameter, holder in self._widened:
            total, holder.grad = holder.grad, None
            if total is not None and total.is_sparse:
                parameter.grad = total.to(parameter.dtype)
            elif total is not None:
                parameter.grad = torch.empty_like(parameter).copy_(total)

    def _widen(self) -> None:
        self._has_any, self._hidden = True, []
        for parameter, holder in self._widened:
            own, total, parameter.grad = parameter.grad, holder.grad, None
            if own is None:
                continue
            if total is None:
                holder.grad = own.float()
            elif total.is_sparse:
                holder.grad = own.float().add_(total)
            else:
                total.add_(own)


def _stand_in(parameter: Tensor) -> Tensor:
    if is_sharded(parameter):
        return torch.empty_like(parameter, dtype=torch.float32)
    return torch.empty((), device=parameter.device, dtype=torch.float32).expand(parameter.shape)


def _multiply(gradients: list[Tensor], factor: float) -> None:
    if set(map(_KIND, gradients)) == {(_CPU, torch.float32)}:
        # torch would convert the number to this type once for each gradient.
        torch._foreach_mul_(gradients, torch.tensor(factor, dtype=torch.float32, device=_CPU))
    else:
        torch._foreach_mul_(gradients, factor)


def _norms(gradients: list[Tensor]) -> list[Tensor]:
    if not gradients:
        return []
    if len(set(map(_KIND, gradients))) > 1:
        return [norm for gradient in gradients for norm in _norms([gradient])]
    dtype = torch.promote_types(gradients[0].dtype, torch.float32)
    return [torch.stack(torch._foreach_norm(gradients, 2, dtype=dtype))]
