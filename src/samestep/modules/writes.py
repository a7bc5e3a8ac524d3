"""Finds the parameters and buffers that a pass writes to, and whether the result follows the cut.

A write is harmless if repeating it changes nothing, as with a clamp, a mask or a cache. Any other
is applied once for each micro-batch, or depends on which samples came together.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import starmap
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.devices.transfers import Reader, fetch
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import broadcast
from samestep.modules.attributes import is_equal, is_plain
from samestep.modules.buffers import is_power_iteration
from samestep.modules.checksums import checksum, fingerprint, mark_of, ranks_agree
from samestep.modules.wrappers import Modules, entry_of, plain_name

# The first step copies all tensors, so that a write that nobody expected can be undone, up to here.
_COPIED_BYTES = 16 << 20
_VERSION = attrgetter("_version")
_NOTHING = torch.empty(0, device="cpu")


Name = tuple[int, bool, str]
"""A module's place among all, whether the tensor is a buffer, and its key there."""


@dataclass
class KnownWrites:
    """What earlier steps showed, by place among `names`. It holds no module."""

    modules: int = 0
    names: list[Name] = field(default_factory=list)
    """Equal on all ranks, though one that has run may have made a buffer that another lacks."""
    written: set[int] = field(default_factory=set)
    caches: set[int] = field(default_factory=set)
    """Those that a pass overwrites for its own use."""
    lines: dict[int, str] = field(default_factory=dict)

    def renamed(self, modules: Modules, names: list[Name]) -> "KnownWrites":
        same = self.names if self.modules == len(modules.all) else []
        places = {name: n for n, name in enumerate(names)}
        moved = {n: places[name] for n, name in enumerate(same) if name in places}
        written = {n for n, name in enumerate(names) if _slot(modules, name).is_renormed}
        return KnownWrites(
            len(modules.all),
            names,
            written | {moved[n] for n in self.written if n in moved},
            {moved[n] for n in self.caches if n in moved},
            {moved[n]: line for n, line in self.lines.items() if n in moved},
        )


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer."""

    module: nn.Module
    store: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Tensor:
        """An empty one, if it has been removed."""
        found: Tensor | None = entry_of(self.store, self.key)
        return _NOTHING if found is None else found

    @property
    def is_buffer(self) -> bool:
        return self.store is self.module._buffers

    @property
    def is_saved(self) -> bool:
        """Whether it is part of the state dict."""
        return not self.is_buffer or self.key not in self.module._non_persistent_buffers_set

    @property
    def is_renormed(self) -> bool:
        """Whether each lookup limits the norm of its rows, which any cut does alike."""
        is_table = isinstance(self.module, nn.Embedding | nn.EmbeddingBag)
        return is_table and self.module.max_norm is not None


def names_in(modules: Modules) -> list[Name]:
    """All but BatchNorm's statistics and spectral norm's vectors, which the engine looks after."""
    found: dict[int, Name] = {}
    for place, module in enumerate(modules.all):
        for is_buffer, store in ((False, module._parameters), (True, module._buffers)):
            for key, tensor in store.items():
                is_known = is_buffer and (
                    isinstance(module, _BatchNorm) or is_power_iteration(module, key)
                )
                # FSDP swaps whole copies in for its shards, and drops them with what was written.
                if tensor is not None and not is_known and is_plain(tensor):
                    found.setdefault(id(tensor), (place, is_buffer, key))
    return list(found.values())


def _slot(modules: Modules, name: Name) -> Slot:
    module = modules.all[name[0]]
    return Slot(module, module._buffers if name[1] else module._parameters, name[2])


def has_moved(before: Tensor, after: Tensor, *, exactly: bool = False) -> bool:
    """Normalising a weight again, say, moves it by rounding alone."""
    if exactly or before.shape != after.shape or not before.is_floating_point():
        return not is_equal(before, after)
    rounding = 4 * torch.finfo(before.dtype).eps if before.itemsize > 2 else 0
    return not torch.allclose(before, after.to(before), rounding, 0, equal_nan=True)


class Writes:
    """Watches some modules over many steps.

    Version counters show most writes at almost no cost. One through `.data` shows only in the
    values, so those are read for a tensor known to be written, and for all in a `thorough` step.
    A step that `defers` looks at a device's values only with its one read, in `read_hidden`.
    """

    def __init__(self, modules: Modules, known: KnownWrites, *, bitwise: bool) -> None:
        self.modules = modules
        self.slots = [_slot(modules, name) for name in known.names]
        self.known, self.written, self.caches = known, known.written, known.caches
        self._places = [(slot.store, slot.key) for slot in self.slots]
        self._bitwise = bitwise
        self._is_thorough = self._defers = False
        self._sums: dict[int, Tensor] = {}
        self._copied: dict[int, Tensor] = {}
        self._tables: dict[int, Tensor] = {}
        self._once: dict[int, Tensor] = {}
        self._spoiled: set[int] = set()
        self._again: set[int] = set()
        self._start: list[Any] = []
        self._shapes = [slot.tensor.shape for slot in self.slots]
        self._first: tuple[list[Any], dict[int, Tensor]] | None = None

    def describe(self, place: int) -> str:
        slot = self.slots[place]
        names = (
            plain_name(root, f"{prefix}.{slot.key}".lstrip("."))
            for root in self.modules.roots
            for prefix, module in root.named_modules()
            if module is slot.module
        )
        kind = "buffer" if slot.is_buffer else "parameter"
        return f"the {kind} `{next(names)}` ({type(slot.module).__name__})"

    def begin_step(self, *, thorough: bool, copies_all: bool, defers: bool = False) -> list[Tensor]:
        """The tensors that a snapshot must copy."""
        self._is_thorough, self._defers, self._spoiled = thorough, defers, set()
        chosen: Iterable[int] = self.written
        if copies_all and sum(slot.tensor.nbytes for slot in self.slots) <= _COPIED_BYTES:
            chosen = range(len(self.slots))
        self._copied, self._tables = {}, {}
        for n in chosen:
            if (tensor := self.slots[n].tensor).nbytes:
                self._copied[n] = tensor
                if self.slots[n].is_renormed:
                    self._tables[n] = tensor.detach().clone()
        return list(self._copied.values())

    def begin_pass(self) -> None:
        self._start, self._first = self._marks(), None
        self._sums = self._checksums(is_deferred=True) if self._is_thorough else {}
        if self._once or self._spoiled or self._again:
            places, self._again = self._spoiled | self._again, set()
            self._once = {n: self.slots[n].tensor.detach().clone() for n in places}

    def compare_next_pass(self) -> None:
        """The next one goes on from this one, rather than from the start of the step."""
        self._again = set(self._watched())

    def after_first_micro_batch(self) -> None:
        marks = self._marks()
        self._note(self._start, marks)
        self._first = marks, {n: self.slots[n].tensor.detach().clone() for n in self._watched()}

    def end_pass(self) -> dict[int, bool]:
        """What this rank wrote to, and for each whether it went on changing."""
        marks = self._marks()
        self._note(self._start if self._first is None else self._first[0], marks)
        found = {}
        for n in self._watched() if self.written else ():
            slot, earlier = self.slots[n], self._once.get(n)
            if earlier is None and self._first is not None:
                earlier = self._first[1].get(n)
            if slot.is_renormed and not self._bitwise:
                found[n] = False
            elif earlier is None:
                found[n] = self._first is not None  # A later micro-batch alone wrote to it.
            else:
                found[n] = has_moved(earlier, slot.tensor.detach(), exactly=self._bitwise)
        self._note_spoiled(found)
        return found

    def read_hidden(self, reader: Reader, hidden: set[int]) -> None:
        """Have `reader` add what this pass wrote to, unseen by `end_pass`."""
        if not self._sums:
            return
        after = self._checksums(is_deferred=True)
        places = sorted((self._sums.keys() & after.keys()) - self.written)

        def compare(*sums: Tensor) -> None:
            pairs = zip(places, sums, sums[len(places) :], strict=False)
            hidden.update(n for n, old, new in pairs if old != new)

        reader.add([each[n] for each in (self._sums, after) for n in places], compare)

    def note_hidden(self, places: set[int]) -> None:
        self.written.update(places)
        self._note_spoiled(places)

    def _note_spoiled(self, places: Iterable[int]) -> None:
        for n in places:
            if n not in self._copied and not (self.slots[n].is_buffer and self.slots[n].is_saved):
                self._spoiled.add(n)  # A repeated pass will find it written once already.

    def is_repeated(self, place: int) -> bool:
        """Whether an earlier pass of this step made a write that could not be undone."""
        return place in self._once

    def share(self, comm: Communicator, places: list[int], ran: list[int]) -> list[int]:
        """Make written tensors equal on all ranks. Returns those on which the ranks differed."""
        self.written.update(places)
        if comm.size == 1:
            return []
        for n in (n for n in places if n in self._tables):
            _merge_rows(comm, self.slots[n].tensor.detach(), self._tables[n])
        own = {n: (self.slots[n].tensor.shape, fingerprint([self.slots[n].tensor])) for n in places}
        answers = comm.exchange("what the forward pass wrote", own)
        self.caches.update(n for n in places if len({answer[n][0] for answer in answers}) > 1)
        places = [n for n in places if n not in self.caches]
        broadcast(comm, [self.slots[n].tensor.detach() for n in places], ran[0])
        first = answers[ran[0]]
        return [
            n for n in places if not all(ranks_agree(first[n][1], answers[r][n][1]) for r in ran)
        ]

    def _watched(self) -> list[int]:
        return [n for n in self.written - self.caches if self.slots[n].tensor.nbytes]

    def _note(self, before: list[Any], after: list[Any]) -> None:
        if before == after:
            return
        for n, (old, new) in enumerate(zip(before, after, strict=True)):
            if old != new:
                self.written.add(n)
                # A cache grows with the longest batch so far.
                if self.slots[n].tensor.shape != self._shapes[n]:
                    self.caches.add(n)

    def _marks(self) -> list[Any]:
        if not self._is_thorough:
            try:
                tensors: list[Any] = list(starmap(getitem, self._places))
                return list(zip(map(_VERSION, tensors), map(Tensor.data_ptr, tensors), strict=True))
            except (AttributeError, KeyError, RuntimeError, TypeError):
                pass  # One was removed, or was made under inference mode and has no version.
        sums = self._checksums(is_deferred=False) if self._is_thorough else {}
        read = dict(zip(sums, map(int, fetch(list(sums.values()))), strict=True))
        return [(*_mark(entry_of(*at)), read.get(n)) for n, at in enumerate(self._places)]

    def _checksums(self, *, is_deferred: bool) -> dict[int, Tensor]:
        tensors = enumerate(slot.tensor for slot in self.slots)
        return {
            n: checksum(t) for n, t in tensors if is_deferred == (self._defers and not t.is_cpu)
        }


def _mark(tensor: Tensor | None) -> tuple[int, ...]:
    return () if tensor is None else mark_of(tensor)


def _merge_rows(comm: Communicator, table: Tensor, before: Tensor) -> None:
    rows = (table != before).any(1).nonzero()[:, 0]
    for changed, values in comm.exchange("renormed rows", (rows.cpu(), table[rows].cpu())):
        table[changed.to(table.device)] = values.to(table.device)
