"""Lets the ranks of an FSDP2 module use different parameters, and tracks which were used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.distributed.tensors import is_sharded
from samestep.errors import InputError
from samestep.modules.wrappers import fsdp_groups

Slot = tuple[nn.Module, str, int]
"""A parameter's owner, its name there, and its index among those being trained."""


class ShardUsage:
    """The shards get zeros if unused, so use is seen on the whole copies that FSDP swaps in."""

    def __init__(self, sharded: Sequence[Any], parameters: Sequence[Tensor], replicas: int) -> None:
        self._sharded = sharded
        self._replicas = replicas
        self._parameters = parameters
        self._watched: set[int] = set()
        self._used: set[int] = set()

    @property
    def unused(self) -> set[int]:
        return self._watched - self._used

    @contextmanager
    def watching(self) -> Iterator[None]:
        index_of = {id(p): index for index, p in enumerate(self._parameters) if is_sharded(p)}
        hooked: set[int] = set()

        def watch(slots: list[Slot], *_: Any) -> None:
            for owner, name, index in slots:
                whole = owner._parameters[name]
                if whole is not None and index not in hooked and not is_sharded(whole):
                    hooked.add(index)
                    self._watched.add(index)
                    mark = partial(self._mark_used, index)
                    undo.enter_context(whole.register_post_accumulate_grad_hook(mark))

        with ExitStack() as undo:
            for module in self._sharded:
                for group in fsdp_groups(module) if self._replicas > 1 else ():
                    for each in group.fsdp_params:
                        if each.sharded_param.requires_grad:
                            undo.enter_context(each.sharded_param.register_hook(_refuse_shard))
                _reduce_unused_too(module, undo)
                module.set_requires_gradient_sync(True, recurse=False)
                slots = [
                    (owner, name, index_of[id(parameter)])
                    for owner in module.modules()
                    for name, parameter in owner._parameters.items()
                    if id(parameter) in index_of
                ]
                undo.enter_context(module.register_forward_pre_hook(partial(watch, slots)))
            yield

    def _mark_used(self, index: int, _: Tensor) -> None:
        self._used.add(index)


def _refuse_shard(_: Tensor) -> None:
    """FSDP's own gradients never pass this hook."""
    raise InputError(
        "The loss uses a parameter that FSDP has sharded outside its module's forward pass, as a "
        "penalty on the weights does. Each shard would get the gradient of one rank's samples "
        "only. Compute that term inside the module's `forward`, or use the optimizer's "
        "`weight_decay`."
    )


def _reduce_unused_too(module: Any, undo: ExitStack) -> None:
    """Otherwise each rank sends only the gradients that it has, and they are added as if alike."""
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in fsdp_groups(module):  # An older torch has no such setting.
        group.post_backward = partial(_with_zeros, group, group.post_backward)
        undo.callback(delattr, group, "post_backward")


def _with_zeros(group: Any, post_backward: Callable[..., None], *arguments: Any) -> None:
    for each in group.fsdp_params:
        whole = getattr(each, "_unsharded_param", None)
        if whole is not None and whole.requires_grad and whole.grad is None:
            whole.grad = torch.zeros_like(whole)
    post_backward(*arguments)
