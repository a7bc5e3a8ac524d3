"""Saves, restores and shares the buffers of modules."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import broadcast
from samestep.modules.wrappers import Modules, entry_of


class Slot(NamedTuple):
    module: nn.Module
    name: str
    tensor: Tensor
    saved: Tensor

    @property
    def current(self) -> Tensor:
        tensor = entry_of(self.module._buffers, self.name)
        return self.tensor if tensor is None else tensor


def is_power_iteration(module: nn.Module, name: str) -> bool:
    """Whether a buffer is one of spectral norm's vectors, which every forward pass advances."""
    return isinstance(module, _SpectralNorm) or any(
        isinstance(hook, SpectralNorm) and name in (f"{hook.name}_u", f"{hook.name}_v")
        for hook in module._forward_pre_hooks.values()
    )


class Buffers:
    """Which buffers some modules hold now, and the values of the persistent ones.

    The others are mostly large caches and masks; `Writes` copies those that a pass writes to.
    """

    def __init__(self, modules: Modules) -> None:
        self._held = [(module, dict(module._buffers.items())) for module in modules.with_buffers()]
        self._modules = modules
        self.slots = [
            Slot(module, name, tensor, tensor.detach().clone())
            for module, buffers in self._held
            for name, tensor in buffers.items()
            if name not in module._non_persistent_buffers_set
            and tensor is not None
            and tensor.layout == torch.strided
            and (tensor.is_contiguous() or 0 not in tensor.stride())  # An expanded one is constant.
        ]
        self._power_iterations = [s for s in self.slots if is_power_iteration(s.module, s.name)]

    def restore(self) -> None:
        for module in self._modules.changeable:
            module._buffers.clear()
        for module, buffers in self._held:
            for name, tensor in buffers.items():
                module._buffers[name] = tensor
        _restore(self.slots)

    def restart_power_iterations(self) -> None:
        """Let every micro-batch see the spectral norm that one whole-batch pass would."""
        _restore(self._power_iterations)

    def shapes(self) -> int:
        """A number that is equal on ranks whose buffers have equal shapes."""
        return hash(tuple(tuple(slot.current.shape) for slot in self.slots))

    def share(self, comm: Communicator, source: int, *, same_shapes: bool) -> None:
        """Give all ranks the persistent buffers of rank `source`."""
        if comm.size == 1 or not self.slots:
            return
        if not same_shapes:
            own = [slot.current.shape for slot in self.slots]
            for slot, shape in zip(self.slots, comm.exchange("buffers", own)[source], strict=True):
                if slot.current.shape != shape:
                    slot.module._buffers[slot.name] = slot.current.new_empty(shape)
        broadcast(comm, [slot.current for slot in self.slots], source)


def _restore(slots: list[Slot]) -> None:
    if not slots:
        return
    with torch.no_grad():
        for slot in slots:
            slot.module._buffers[slot.name] = slot.tensor
            if slot.tensor.shape != slot.saved.shape:
                slot.tensor.resize_(slot.saved.shape)
        torch._foreach_copy_([slot.tensor for slot in slots], [slot.saved for slot in slots])
