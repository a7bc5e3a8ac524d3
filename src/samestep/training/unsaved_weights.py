"""Stops a run whose loop changes a model that it uses but that its checkpoints leave out.

A hand-made weight average or a target network is an ordinary module, so it is found by its use.
Weights that only repeat saved ones are no loss.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from samestep.data.batches import tensors_in
from samestep.devices.transfers import numbers_of
from samestep.distributed.tensors import local
from samestep.engine.evaluation import others_reached
from samestep.engine.findings import UNSAVED_STATE, how_to_accept
from samestep.errors import InputError, warn
from samestep.losses.terms import Loss
from samestep.modules.attributes import is_plain
from samestep.modules.checksums import checksum, fingerprint
from samestep.training.state import State

_Checksums = dict[tuple[Any, ...], float]


class UnsavedWeights:
    def __init__(self, state: State) -> None:
        self._state = state
        self._updates = Counter[str]()
        self._in_loss = WeakKeyDictionary[nn.Module, _Checksums]()
        self._evaluated = WeakKeyDictionary[nn.Module, _Checksums]()
        self._since_evaluated = WeakKeyDictionary[nn.Module, tuple[int, _Checksums] | None]()
        """The first update's step after each one's last evaluation, and its weights then."""

    def note_evaluated(self, modules: Iterable[nn.Module], *, warns: bool) -> None:
        """Only a warning, since the loop may have computed the weights for this evaluation."""
        for module in modules:
            self._since_evaluated[module] = None
            if self._has_changed(module, self._evaluated) and warns:
                warn(
                    f"`evaluate` uses a {type(module).__name__} whose weights change during "
                    "the run but are not in its `state`, so a resume would lose them. Add it "
                    "there. If the loop computes them afresh each time, pass "
                    f'`accept=["{UNSAVED_STATE}"]`.'
                )

    def check_evaluated(self, number: int) -> None:
        """Before an update. Weights that change between evaluations are not made for one."""
        for module, since in list(self._since_evaluated.items()) if self._since_evaluated else ():
            if since is None:
                self._since_evaluated[module] = number, _checksums(module)
            elif (number - since[0]).bit_count() == 1 and self._would_lose(
                module, since[1], _checksums(module)
            ):
                _refuse(number, "`evaluate`", module)

    @contextmanager
    def checking_loss(self, number: int, name: str, loss: Loss) -> Iterator[None]:
        """Around a gradient. A module that the loss could reach counts only if it is called."""
        self._updates[name] += 1
        # Updates 1 to 5, 8, 9, 16, 17 and so on: in pairs, since a loop may alternate two losses.
        if (self._updates[name] // 2).bit_count() > 1:
            yield
            return
        with ExitStack() as hooks:
            for module in others_reached(loss, self._state.modules()):
                if self._has_changed(module, self._in_loss):
                    refuse = partial(_refuse, number, f'the loss of "{name}"', module)
                    for part in module.modules():
                        if not isinstance(part, torch.jit.ScriptModule):  # It takes no hooks.
                            hooks.enter_context(part.register_forward_pre_hook(refuse))
            yield

    def _has_changed(
        self, module: nn.Module, seen: WeakKeyDictionary[nn.Module, _Checksums]
    ) -> bool:
        now = _checksums(module)
        seen[module] = first = now | seen.get(module, {})
        return self._would_lose(module, first, now)

    def _would_lose(self, module: nn.Module, before: _Checksums, now: _Checksums) -> bool:
        weights = _weights(module)
        changed = [weights[key] for key, value in now.items() if before.get(key, value) != value]
        if not changed or is_saved(module, self._state):
            return False
        return not _values_of(changed) <= _values_of(tensors_in(self._state.dump()))


def is_saved(module: nn.Module, state: State) -> bool:
    """Whether `state` gives any of its weights, perhaps through an object of the user's."""
    saved = set(map(_address, tensors_in(state.dump())))
    return not saved.isdisjoint(_address(p) for p in module.parameters() if local(p).numel())


def _refuse(number: int, user: str, module: nn.Module, *_: Any) -> None:
    raise InputError(
        f"Step {number}: {user} uses a {type(module).__name__} whose weights the loop changes, but "
        "which is not in the run's `state`, so a resume would lose them. Make it before the run, "
        f'and add it: `state={{..., "average": ema}}`. {how_to_accept(UNSAVED_STATE)}'
    )


def _weights(module: nn.Module) -> dict[tuple[Any, ...], Tensor]:
    """Keyed so that a cast or a gathering of shards is no change."""
    return {
        (path, name, own.dtype, own.shape): own
        for path, part in module.named_modules()
        if getattr(part, "max_norm", None) is None  # Such an embedding rescales its own rows.
        for name, parameter in part.named_parameters(recurse=False)
        if is_plain(own := local(parameter))
    }


def _checksums(module: nn.Module) -> _Checksums:
    weights = _weights(module)
    return dict(zip(weights, numbers_of(list(map(checksum, weights.values()))), strict=True))


def _values_of(tensors: Iterable[Tensor]) -> set[float]:
    return set(filter(math.isfinite, fingerprint(map(local, tensors))))


def _address(tensor: Tensor) -> int:
    return local(tensor).data_ptr() if tensor.layout == torch.strided else 0
