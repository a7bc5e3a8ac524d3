"""Stops a run whose loop changes a module that it uses but that its checkpoints leave out.

A hand-made weight average, a target network or a queue is an ordinary module, so it is found
through the loss and the evaluations. A tensor that each step makes afresh is no loss.
"""

from collections.abc import Iterable, Iterator
from typing import NoReturn
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from samestep.data.batches import tensors_in
from samestep.devices.transfers import numbers_of
from samestep.distributed.tensors import local
from samestep.engine.evaluation import others_reached
from samestep.engine.findings import UNSAVED_STATE, how_to_accept
from samestep.errors import InputError, warn
from samestep.losses.terms import Loss
from samestep.modules.attributes import is_plain
from samestep.modules.checksums import checksum, mark_of
from samestep.training.state import State

_Key = tuple[str, torch.dtype, torch.Size]
"""With the type and the shape, so that a cast or a gathering of shards is no change."""
_Tensors = dict[_Key, Tensor]


class _Watch:
    """A module that a loss can reach, and the copies that replace it."""

    def __init__(self, module: nn.Module, number: int) -> None:
        self.module = ref(module)
        self.first = _checksums(_tensors_of(module))
        self.first_step = self.step = number
        self.marks: dict[_Key, tuple[int, int]] | None = None
        """As the step began. None if this step made the module."""
        self._carried_before: set[_Key] = set()
        self._carried_now = set(self.first)

    @property
    def is_known(self) -> bool:
        """False in its first step, whose start was not seen."""
        return self.step != self.first_step

    @property
    def carried(self) -> set[_Key]:
        """The tensors that some step has taken over from the step before."""
        return self._carried_before | self._carried_now

    def note_update(self, module: nn.Module, number: int, state: State) -> None:
        tensors = _tensors_of(module)
        if number != self.step:
            if self.is_known:
                self._carried_before = self.carried
            self.step, self._carried_now = number, tensors.keys() - self._carried_before
        self.first |= _checksums({k: t for k, t in tensors.items() if k not in self.first})
        if self.marks is not None:
            # A buffer may follow a schedule. A parameter that is written first may be an average.
            buffers = dict(module.named_buffers())
            self._carried_now -= {
                key
                for key, tensor in tensors.items()
                if key[0] in buffers and self.marks.get(key) != mark_of(tensor)
            }
        elif self.is_known:
            self._carried_now.clear()
        own = {key: tensors[key] for key in self._carried_now if key in tensors}
        self._carried_now = set(_not_in_state(own, state))


class UnsavedWeights:
    def __init__(self, state: State) -> None:
        self._state = state
        self._steps = 0
        self._watched_step = 0
        self._losses: dict[str, Loss] = {}
        self._watches: list[_Watch] = []
        self._evaluated = WeakKeyDictionary[nn.Module, dict[_Key, float]]()
        self._since_evaluated = WeakKeyDictionary[nn.Module, tuple[int, dict[_Key, float]] | None]()
        """The step after each one's last evaluation, and its checksums as that step began."""

    def begin_step(self, number: int) -> None:
        self._steps += 1
        # Steps 1 to 5, 8, 9, 16, 17 and so on: in pairs, since a loop may alternate two losses.
        if (self._steps // 2).bit_count() <= 1:
            self.check(number - 1, can_wait=True)
            self._watch_step(number)
        # Weights that change between evaluations are not made for one.
        for module, since in list(self._since_evaluated.items()) if self._since_evaluated else ():
            if since is None:
                self._since_evaluated[module] = number, _checksums(_tensors_of(module))
            elif (number - since[0]).bit_count() == 1 and (lost := self._lost(module, since[1])):
                _refuse(number - 1, "`evaluate`", module, lost)

    def note_update(self, number: int, name: str, loss: Loss) -> None:
        is_watched = number == self._watched_step
        is_first, self._losses[name] = name not in self._losses, loss
        if is_watched or is_first:
            for module, watch in self._reached(loss, number):
                if is_watched or watch.first_step == number:
                    watch.note_update(module, number, self._state)

    def note_evaluated(self, modules: Iterable[nn.Module], *, warns: bool) -> None:
        """Only a warning, since the loop may have computed the weights for this evaluation."""
        for module in modules:
            self._since_evaluated[module] = None
            now = _checksums(_tensors_of(module))
            if self._lost(module, self._evaluated.setdefault(module, now)) and warns:
                warn(
                    f"`evaluate` uses a {type(module).__name__} whose weights change during "
                    "the run but are not in its `state`, so a resume would lose them. Add it "
                    "there. If the loop computes them afresh each time, pass "
                    f'`accept=["{UNSAVED_STATE}"]`.'
                )
            # The loss may reach, through `self`, a model that is loaded for each evaluation.
            for watch in self._watches:
                if watch.module() is module and not self._lost(module, watch.first):
                    watch.first = now

    def check(self, number: int, *, can_wait: bool = False) -> None:
        """After a step, and before it is saved."""
        for name, loss in self._losses.items() if self._watches else ():
            for module, watch in self._reached(loss, None):
                carried = set() if can_wait and not watch.is_known else watch.carried
                tensors = {key: each for key, each in _tensors_of(module).items() if key in carried}
                if lost := _changed(tensors, watch.first):
                    _refuse(number, f'the loss of "{name}"', module, lost)

    def _watch_step(self, number: int) -> None:
        self._watched_step = number
        for watch in self._watches:
            watch.marks = None
            if (module := watch.module()) is not None:
                watch.marks = {key: mark_of(each) for key, each in _tensors_of(module).items()}

    def _reached(self, loss: Loss, number: int | None) -> Iterator[tuple[nn.Module, _Watch]]:
        """With no step's `number`, it leaves out the modules that have no watch yet."""
        for module in others_reached(loss, self._state.modules()):
            # `Unsaved` watches torch's averages, whether the loss reaches them or not.
            if isinstance(module, AveragedModel) or not (keys := _tensors_of(module).keys()):
                continue
            own = (each for each in self._watches if each.module() is module)
            gone = (each for each in self._watches if each.module() is None and each.is_known)
            gone = (each for each in gone if each.first.keys() == keys)
            if watch := next(own, None):
                yield module, watch
            elif watch := next(gone, None):
                watch.module, watch.marks = ref(module), None
                yield module, watch
            elif number is not None:
                self._watches.append(watch := _Watch(module, number))
                yield module, watch

    def _lost(self, module: nn.Module, before: dict[_Key, float]) -> _Tensors:
        return _not_in_state(_changed(_tensors_of(module), before), self._state)


def is_saved(module: nn.Module, state: State) -> bool:
    """Whether `state` gives any of its weights, perhaps through an object of the user's."""
    saved = set(map(_address, tensors_in(state.dump())))
    return not saved.isdisjoint(_address(p) for p in module.parameters() if local(p).numel())


def _refuse(number: int, user: str, module: nn.Module, lost: _Tensors) -> NoReturn:
    raise InputError(
        f"Step {number}: {user} uses a {type(module).__name__} that is not in the run's `state`, "
        f"and whose `{next(iter(lost))[0]}` has changed, so a resume would lose that. Make it "
        "before the run, change it only in place, and add it to `state`, in a new directory. "
        + how_to_accept(UNSAVED_STATE)
    )


def _tensors_of(module: nn.Module) -> _Tensors:
    """What a checkpoint would hold, but for what a frozen module changes by being called."""
    found = {}
    for path, part in module.named_modules():
        named: dict[str, Tensor] = {}
        if getattr(part, "max_norm", None) is None:
            named |= dict(part.named_parameters(path, recurse=False))
        if not hasattr(part, "running_mean"):
            named |= {
                name: buffer
                for name, buffer in part.named_buffers(path, recurse=False)
                if name.rpartition(".")[2] not in part._non_persistent_buffers_set
            }
        for name, tensor in named.items():
            if is_plain(own := local(tensor)) and own.numel():
                found[name, own.dtype, own.shape] = own
    return found


def _checksums(tensors: _Tensors) -> dict[_Key, float]:
    return dict(zip(tensors, numbers_of(list(map(checksum, tensors.values()))), strict=True))


def _changed(tensors: _Tensors, before: dict[_Key, float]) -> _Tensors:
    now = _checksums(tensors)
    return {key: tensors[key] for key, value in now.items() if before.get(key, value) != value}


def _not_in_state(tensors: _Tensors, state: State) -> _Tensors:
    """Those that are no saved tensor, nor a copy of one in any type."""
    if not tensors:
        return {}
    saved = [own for each in tensors_in(state.dump()) if is_plain(own := local(each))]
    addresses = set(map(_address, saved))
    tensors = {key: each for key, each in tensors.items() if _address(each) not in addresses}
    forms = {key[1:] for key in tensors}
    alike = [(form, each) for form in forms for each in saved if each.shape == form[1]]
    sums = numbers_of([checksum(each.to(dtype)) for (dtype, _), each in alike])
    known = {(*form, value) for (form, _), value in zip(alike, sums, strict=True)}
    own_sums = _checksums(tensors)
    return {key: each for key, each in tensors.items() if (*key[1:], own_sums[key]) not in known}


def _address(tensor: Tensor) -> int:
    return local(tensor).data_ptr() if tensor.layout == torch.strided else 0
