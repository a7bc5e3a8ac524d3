"""Stops ranks that run different FSDP2 submodules, whose collectives would not pair up."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from samestep.distributed.communicator import Communicator
from samestep.errors import InputError, is_raised_on_all_ranks, raised_on_all_ranks
from samestep.modules.wrappers import Modules

_TAG, _FAILED = "a forward pass under FSDP", -1


@contextmanager
def same_shards(comm: Communicator, modules: Modules, *, may_fail: bool = False) -> Iterator[None]:
    """Wraps a forward pass. The ranks meet before each sharded module, and at the end.

    If the pass `may_fail`, an error on one rank makes it fail on all, and they can go on together.
    """

    def meet(place: int | None, *_: Any) -> None:
        places = comm.exchange(_TAG, place)
        if len(set(places)) > 1:
            first, other = (_name(modules, each) for each in list(dict.fromkeys(places))[:2])
            raise raised_on_all_ranks(
                InputError(
                    f"Under FSDP every rank must run the same sharded submodules, but one is at "
                    f"{first} and another at {other}. Shard only those that every batch passes "
                    "through: a submodule with no `fully_shard` of its own may be skipped."
                )
            )

    with ExitStack() as undo:
        for place, module in enumerate(modules.sharded):
            hook = torch.compiler.disable(partial(meet, place))
            undo.enter_context(module.register_forward_pre_hook(hook, prepend=True))
        try:
            yield
        except Exception as error:
            if may_fail and not is_raised_on_all_ranks(error):
                comm.exchange(_TAG, _FAILED)
            raise
    meet(None)


def _name(modules: Modules, place: int | None) -> str:
    if place is None or place == _FAILED:
        return "an error" if place else "the end of the loss"
    named = (pair for root in modules.roots for pair in root.named_modules())
    return next(f"`{name or 'the model'}`" for name, m in named if m is modules.sharded[place])
