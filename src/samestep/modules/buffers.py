"""Saves, restores and shares the buffers of modules."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from samestep.devices.transfers import Reader
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import broadcast
from samestep.modules.checksums import checksum, mark_of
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

    def marks(self) -> list[tuple[int, int]]:
        return [mark_of(slot.current) for slot in self.slots]

    def read_checksums(self, marks: list[Any], reader: Reader, found: dict[int, int]) -> None:
        """Have `reader` add the checksum of each buffer that seems to be as it was at `marks`."""
        if len(marks) != len(self.slots):
            return
        places = [
            n
            for n, (slot, mark) in enumerate(zip(self.slots, marks, strict=True))
            # BatchNorm's kernels leave no mark.
            if mark_of(slot.current) == mark
            and not (isinstance(slot.module, _BatchNorm) and slot.module.training)
        ]
        sums = [checksum(self.slots[n].current) for n in places]
        reader.add(sums, lambda *read: found.update(zip(places, map(int, read), strict=True)))

    def share(
        self,
        comm: Communicator,
        source: int,
        *,
        same_shapes: bool,
        checksums: Sequence[Mapping[int, int]] = ({},),
    ) -> None:
        """Give all ranks those of rank `source`, unless all their `checksums` show them equal."""
        if comm.size == 1 or not self.slots:
            return
        if not same_shapes:
            own = [slot.current.shape for slot in self.slots]
            for slot, shape in zip(self.slots, comm.exchange("buffers", own)[source], strict=True):
                if slot.current.shape != shape:
                    slot.module._buffers[slot.name] = slot.current.new_empty(shape)
        first = checksums[0] if same_shapes else {}
        equal = {n for n in first if all(each.get(n) == first[n] for each in checksums)}
        broadcast(comm, [s.current for n, s in enumerate(self.slots) if n not in equal], source)


def _restore(slots: list[Slot]) -> None:
    if not slots:
        return
    with torch.no_grad():
        for slot in slots:
            slot.module._buffers[slot.name] = slot.tensor
            if slot.tensor.shape != slot.saved.shape:
                slot.tensor.resize_(slot.saved.shape)
        # Through `.data`, so that a buffer which nothing else wrote to keeps its mark.
        torch._foreach_copy_([slot.tensor.data for slot in slots], [slot.saved for slot in slots])
