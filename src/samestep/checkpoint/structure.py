"""What training does to a module's tensors, and `load_state_dict` does not repeat.

It may add, remove, resize or retype a buffer, and make two tensors share memory or cease to.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.sharing import place
from samestep.checkpoint.tree import dtype_named
from samestep.distributed.tensors import is_sharded
from samestep.modules.wrappers import Modules, plain_name

Forms = Mapping[str, list[Any]]
"""Each buffer's type and shape."""


def buffer_forms(model: nn.Module) -> dict[str, list[Any]]:
    saved = {plain_name(model, name) for name in model.state_dict()}
    return {
        plain: [str(buffer.dtype), *buffer.shape]
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if (plain := plain_name(model, name)) in saved
        and buffer.layout == torch.strided
        and not is_sharded(buffer)
    }


def reform_buffers(model: nn.Module, first: Forms, saved: Forms) -> None:
    """Give the saved form to each buffer that the script makes as it did when the run began."""
    if first == saved:
        return
    current, device = buffer_forms(model), Modules([model]).device
    modules = {plain_name(model, name): module for name, module in model.named_modules()}
    for name in [*saved, *(first.keys() - saved.keys())]:
        owner, _, attribute = name.rpartition(".")
        if current.get(name) == first.get(name) != saved.get(name) and owner in modules:
            form = saved.get(name)
            room = form and torch.zeros(form[1:], dtype=dtype_named(form[0]), device=device)
            modules[owner].register_buffer(attribute, room if form else None)


Saved = Iterable[tuple[nn.Module, Mapping[str, Any]]]
"""Models with their saved weights, in which tensors that shared memory are one object."""


def tied_differences(models: Saved) -> list[str]:
    """Names that hold one parameter now, and were saved with different values."""
    found = []
    first: dict[int, tuple[str, Tensor]] = {}
    for model, name, tensor, saved in _pairs(models):
        if isinstance(tensor, nn.Parameter):
            other, value = first.setdefault(id(tensor), (plain_name(model, name), saved))
            if value is not saved and not value.equal(saved):
                found.append(f"`{plain_name(model, name)}` is `{other}` now, but they differed")
    return found


def share_as_saved(models: Saved) -> None:
    owners: dict[int, Tensor] = {}
    taken: dict[Any, Tensor] = {}
    for model, name, tensor, saved in list(_pairs(models)):
        owner = owners.get(id(saved))
        if owner is not None and owner.device == tensor.device and place(owner) != place(tensor):
            tensor = _moved(model, name, tensor, owner.detach())
        elif owner is None and (other := taken.get(place(tensor))) is not None:
            is_tied = other is tensor and isinstance(tensor, nn.Parameter)  # FSDP2 stores it twice.
            tensor = tensor if is_tied else _moved(model, name, tensor, tensor.detach().clone())
        owners.setdefault(id(saved), tensor)
        taken.setdefault(place(tensor), tensor)


def _moved(model: nn.Module, name: str, tensor: Tensor, memory: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        tensor.data = memory
        return tensor
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, memory)
    return memory


def _pairs(models: Saved) -> Iterator[tuple[nn.Module, str, Tensor, Tensor]]:
    for model, weights in models:
        for named in (model.named_parameters, model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                saved = weights.get(plain_name(model, name))
                is_plain = not is_sharded(tensor) and tensor.layout == torch.strided
                if is_plain and isinstance(saved, Tensor) and saved.shape == tensor.shape:
                    yield model, name, tensor, saved
