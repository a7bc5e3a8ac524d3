"""All that the audit's passes may change, so that each starts afresh and none leaves a trace."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.data.source import Source
from samestep.engine.audit.operations import Journal, memory_of
from samestep.engine.audit.variables import Variables
from samestep.engine.job import Job
from samestep.errors import users_line
from samestep.modules.attributes import Attributes, is_plain, is_users
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules, entry_of
from samestep.modules.writes import Writes

_LARGEST_FILL, _LARGEST_CUT = 0.04, 0.2


class Change(NamedTuple):
    """Something that a pass has changed. Its value is `store[key]`."""

    name: str
    store: Any
    key: Any
    line: str | None = None
    place: int | None = None
    """Among the modules' parameters and buffers."""

    @property
    def value(self) -> Any:
        return entry_of(self.store, self.key)


class IteratorUsed(BaseException):
    """With its name and the user's line. It passes a loop's own `except Exception`."""


class _Untouchable:
    """Stands in for an iterator, so that the audit uses up none of it."""

    def __init__(self, name: str, iterator: Any) -> None:
        self._name, self._iterator = name, iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> "_Untouchable":
        return self

    def __next__(self) -> NoReturn:
        raise IteratorUsed(f"the iterator {self._name}", users_line())


class State:
    def __init__(self, job: Job, function: Any, source: Source, writes: Writes) -> None:
        self.writes = writes
        self._job = job
        self._variables = Variables([*_methods_and_hooks(job.modules), source.collate, function])
        named = [v for v in vars(self._variables.mirror).values() if isinstance(v, nn.Module)]
        self.modules = Modules([*job.modules.roots, *named])
        others = [each for each in (source.dataset, source.collate) if hasattr(each, "__dict__")]
        self._others = Attributes([self._variables.mirror, *others])
        self._bound = [(slot.tensor, slot.tensor.detach()) for slot in writes.slots]
        self._places = {memory_of(alias): n for n, (_, alias) in enumerate(self._bound)}
        self.journal = Journal(self._places if self.modules.has_shards else None)

    @contextmanager
    def prepared(self, *, freezes: bool = True) -> Iterator[None]:
        """Set the modules up for the audit, and put everything back afterwards.

        `freezes` puts BatchNorm in eval mode.
        """
        with ExitStack() as undo:
            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self.modules.sharded:
                module.set_requires_gradient_sync(True, recurse=False)
            for layer in self.modules.of_type(_BatchNorm) if freezes else ():
                undo.callback(setattr, layer, "training", layer.training)
                layer.training = False
            # A model that still equals its frozen copy gets no gradient from their distance.
            for gains in (p.data for p in self._job.parameters if is_plain(p) and p.ndim == 1):
                undo.callback(gains.copy_, gains.clone())
                noise = torch.rand(gains.shape, generator=torch.Generator())
                gains.mul_((1 - _LARGEST_CUT * noise).to(gains.device))
            # Layers that start at zero, as LoRA's do, would hide what lies behind them.
            for zeros in (p.data for p in self._job.parameters if is_plain(p) and not p.any()):
                undo.callback(zeros.copy_, zeros.clone())
                zeros.copy_(_LARGEST_FILL * torch.rand(zeros.shape, generator=torch.Generator()))
            snapshot = Snapshot(self.modules, self._job.owners, thorough=True)
            self._snapshot = undo.enter_context(snapshot)
            self._iterators = [*snapshot.attributes.iterators(), *self._others.iterators()]
            undo.callback(self.restore)
            yield

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Wraps a pass, which goes on from the present state."""
        self._snapshot.buffers.restart_power_iterations()
        iterators = [(store, key, store.get(key)) for _, store, key in self._iterators]
        for name, store, key in self._iterators:
            store[key] = _Untouchable(_named(name), store.get(key))
        self._variables.write()
        try:
            yield
        finally:
            self._variables.read()
            for store, key, iterator in iterators:
                store[key] = iterator
            self.modules.reshard()

    def restore(self) -> None:
        for tensor, alias in self._bound:
            if tensor.data_ptr() != alias.data_ptr():
                tensor.data = alias
        self.journal.restore()
        self._snapshot.restore()
        self._others.restore()
        self._variables.write()

    def has_drawn(self) -> bool:
        """Whether a generator object has been used."""
        return self._snapshot.attributes.has_drawn() or self._others.has_drawn()

    def changes(self) -> list[Change]:
        """Since the last `restore`."""
        found, lines = [], dict[int, str | None]()
        for tensor, _, line in self.journal.writes.values():
            if (place := self._places.get(memory_of(tensor))) is None:
                found.append(Change("a tensor", {0: tensor}, 0, line))
            else:
                lines[place] = line
        for n, (slot, (_, alias)) in enumerate(zip(self.writes.slots, self._bound, strict=True)):
            now = entry_of(slot.store, slot.key)
            if n in lines or (now is not None and now.data_ptr() != alias.data_ptr()):
                found.append(Change(self.writes.describe(n), slot.store, slot.key, lines.get(n), n))
        for attributes in (self._snapshot.attributes, self._others):
            found += [Change(_named(n), store, key) for n, store, key, _ in attributes.replaced()]
            found += [Change(_named(name), {0: array}, 0) for name, array in attributes.rewritten()]
            found += [Change(_named(name), {}, None) for name in attributes.refilled()]
        return found

    def set(self, change: Change, value: Tensor) -> None:
        """Give something another value, until the next `restore`."""
        old = change.value
        if isinstance(old, Tensor) and (change.line or change.place is not None):
            self.journal.note_write(old)
            old.data.copy_(value)
        elif isinstance(old, Tensor):
            change.store[change.key] = value.to(old)
        elif isinstance(old, np.ndarray):
            old[...] = value.numpy()
        else:
            change.store[change.key] = type(old)(value.item())


def _named(attribute: str) -> str:
    return f"`{attribute.removeprefix('SimpleNamespace.')}`"


def _methods_and_hooks(modules: Modules) -> Iterator[Any]:
    for kind in filter(is_users, {base for each in modules.custom for base in type(each).__mro__}):
        yield from filter(inspect.isfunction, vars(kind).values())
    for module in modules.custom:
        yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
