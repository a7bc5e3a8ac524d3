"""Sees every tensor operation of the audit's passes."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samestep.engine.audit.noise import Noise, may_draw
from samestep.engine.audit.rounding import Rounding
from samestep.errors import users_line
from samestep.modules.attributes import is_plain, restore_tensor

_STATISTICS = ("running_mean", "running_var")


class Write(NamedTuple):
    tensor: Tensor
    saved: Tensor
    line: str


def memory_of(tensor: Tensor) -> int:
    """Equal for all views of one storage."""
    return int(tensor.untyped_storage()._cdata)


class Journal:
    """Saves each tensor that existed before the audit, just before it is written in place."""

    def __init__(self, only: Collection[int] | None) -> None:
        """`only` limits it to some memory, since FSDP rewrites its own in every pass."""
        self.writes: dict[Any, Write] = {}
        self._only = only
        self._new: set[int] = set()

    def note_new(self, tensor: Tensor) -> None:
        self._new.add(memory_of(tensor))

    def note_write(self, tensor: Tensor) -> None:
        memory = memory_of(tensor)
        if memory in self._new or (self._only is not None and memory not in self._only):
            return
        view = (memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        if view not in self.writes:
            self.writes[view] = Write(tensor, tensor.detach().clone(), users_line())

    def restore(self) -> None:
        while self.writes:
            tensor, saved, _ = self.writes.popitem()[1]
            restore_tensor(tensor if tensor.shape != saved.shape else tensor.data, saved)


class Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, noise: Noise, rounding: Rounding, journal: Journal) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._noise = noise
        self._rounding = rounding
        self._journal = journal
        self.new_bytes = 0
        self.has_zero_weight = False
        """Whether something that trains was multiplied by 0, as at the start of a warm-up."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import dynamo, which takes seconds. Nothing compiles in here.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        name, written, is_new, draws = _traits(func)
        for index, key in written:
            for tensor in _plain_tensors(args[index] if index < len(args) else kwargs.get(key)):
                self._journal.note_write(tensor)
        if name == "aten::mul" and torch.is_grad_enabled():
            self.has_zero_weight |= _switches_off(*args[:2]) or _switches_off(*args[1::-1])
        args = self._rounding.operands(name, args)
        result = self._noise.run(func, args, kwargs) if draws else func(*args, **kwargs)
        for tensor in _plain_tensors(result) if is_new else ():
            self._rounding.note(tensor)
            self._journal.note_new(tensor)
            self.new_bytes += tensor.nbytes
        return result


@cache
def _traits(operation: Any) -> tuple[str, list[tuple[int, str]], bool, bool]:
    """Its name, the arguments that it writes to, whether its results are new, and if it draws."""
    name, arguments = operation._schema.name, operation._schema.arguments
    # BatchNorm's schema does not own up to its writes.
    written = [(n, a.name) for n, a in enumerate(arguments) if a.is_write or a.name in _STATISTICS]
    is_view = "_unsafe_view" in name or any(each.alias_info for each in operation._schema.returns)
    return name, written, "lift" in name or not is_view, may_draw(operation)


def _switches_off(weight: Any, value: Any) -> bool:
    if isinstance(weight, Tensor) and (weight.ndim or weight.requires_grad or not is_plain(weight)):
        return False
    return isinstance(value, Tensor) and value.requires_grad and bool(weight == 0)


def _plain_tensors(value: Any) -> list[Tensor]:
    leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and is_plain(leaf)]
