"""Saves, restores and shares the buffers that a forward pass may change."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import broadcast
from samestep.modules.wrappers import Modules


class Slot(NamedTuple):
    module: nn.Module
    name: str
    tensor: Tensor
    saved: Tensor

    @property
    def current(self) -> Tensor:
        tensor = self.module._buffers[self.name]
        return self.tensor if tensor is None else tensor

    @property
    def is_power_iteration(self) -> bool:
        """Whether this is one of spectral norm's vectors, which every forward pass advances."""
        return isinstance(self.module, _SpectralNorm) or any(
            isinstance(hook, SpectralNorm) and self.name in (f"{hook.name}_u", f"{hook.name}_v")
            for hook in self.module._forward_pre_hooks.values()
        )


def _persistent(modules: Modules) -> Iterator[tuple[nn.Module, str, Tensor]]:
    # The others are caches and masks, whose size may follow the batch; sparse ones are constants.
    for module in modules.all:
        for name, tensor in module._buffers.items():
            persists = name not in module._non_persistent_buffers_set
            if persists and tensor is not None and tensor.layout == torch.strided:
                yield module, name, tensor


class Buffers:
    """The persistent buffers of some modules, as they are now."""

    def __init__(self, modules: Modules) -> None:
        self.slots = [Slot(*found, found[2].detach().clone()) for found in _persistent(modules)]
        self._power_iterations = [slot for slot in self.slots if slot.is_power_iteration]

    def restore(self) -> None:
        _restore(self.slots)

    def restart_power_iterations(self) -> None:
        """Let every micro-batch see the spectral norm that one whole-batch pass would."""
        _restore(self._power_iterations)

    def shapes(self) -> int:
        """A number that is equal on ranks whose buffers have equal shapes."""
        return hash(tuple(tuple(slot.current.shape) for slot in self.slots))

    def share(self, comm: Communicator, source: int, *, same_shapes: bool) -> None:
        """Give all ranks the buffers of rank `source`."""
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
