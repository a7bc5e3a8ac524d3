"""Lets a loss gather its metrics across processes, and gives them the whole step's values.

Ranks run different numbers of micro-batches, so nothing can be gathered inside one. Each keeps what
it would have sent. Afterwards the trainer's attributes are put back, and the loss is called once
more, on one short sample, with the whole step's values as the result of every gather.
"""

import numbers
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.arguments import Integers
from samestep.data.batches import map_leaves, stack, tensors_in, to_device
from samestep.data.pack import Packer
from samestep.data.prefetch import Workers
from samestep.data.source import Request, Source
from samestep.engine.audit.noise import Noise
from samestep.engine.audit.operations import Journal, Operations
from samestep.engine.audit.rounding import Rounding
from samestep.engine.audit.samples import read_samples
from samestep.engine.experts import Experts
from samestep.errors import InputError, line_of
from samestep.losses.balance import WithBalance
from samestep.losses.terms import Kept, Mean, rows_of
from samestep.losses.totals import on_host
from samestep.modules.attributes import is_users_object
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules
from samestep.rng.generators import preserved, seed_all
from samestep.transformers import compat
from samestep.transformers.gathered import Record, Rules, uneven_calls

GATHERED = "samestep: gathered"
_DEPTH, _LATEST_ITEMS = 4, 8


class Samples(NamedTuple):
    """Those of a step or an evaluation."""

    source: Source
    workers: Workers
    request: Callable[[Integers], Request]
    """For some positions."""
    size: int
    lengths: Integers | None = None

    def read(self, positions: Integers) -> Any:
        with preserved():
            return read_samples(self.source, self.workers, self.request(positions))

    def collated(self, samples: Any) -> Any:
        with Packer(None, len(samples)):
            return (self.source.collate or stack)(samples)

    def load(self, positions: Integers) -> Any:
        with preserved():
            seed_all(0)
            return self.collated(self.read(positions))


class Gathering:
    """One for each trainer."""

    def __init__(self, trainer: Any, files_of_sums: tuple[str, ...]) -> None:
        self._trainer = trainer
        self._files_of_sums = files_of_sums
        self._processes = trainer.args.world_size
        self._lines: list[str] = []
        self._values: list[Any] = []
        self._padding: float | None = None
        self._answers: Iterator[Any] | None = None
        self._logs: list[partial[None]] = []
        """The latest call's calls of `log`."""
        self._known: dict[tuple[str, ...], tuple[Rules, Any]] = {}
        """For each sequence of calls, its rules and a batch to call the loss on."""

    @contextmanager
    def watching(self) -> Iterator[Snapshot]:
        """Wraps a step or an evaluation, and gives what the trainer held before it."""
        own = {
            "gather": self._gather,
            "gather_for_metrics": self._gather,
            "reduce": self._reduce,
            "pad_across_processes": self._pad,
        }
        with ExitStack() as undo:
            for name, function in own.items():
                undo.enter_context(compat.replaced(self._trainer.accelerator, name, function))
            self.begin()
            yield undo.enter_context(Snapshot(Modules([]), [self._trainer]))

    def begin(self) -> None:
        """Before each call of the loss."""
        self._lines, self._values, self._logs = [], [], []

    def terms(self, count: Any) -> dict[str, Any]:
        """After each call of the loss: what it gathered, to go with its terms."""
        terms: dict[str, Any] = {}
        for n, value in enumerate(self._values):
            if isinstance(value, WithBalance):
                terms[f"{GATHERED} {n}"] = Mean.from_mean(value, 1 if count is None else count)
                self._values[n] = []
        if self._values:
            terms[GATHERED] = Kept((self._lines, self._values, count, self._padding))
        self._values = []
        return terms

    def puts_off(self, log: partial[None]) -> bool:
        """Whether the loss has gathered, so that only its last call's `log` is to take effect."""
        if self._lines:
            self._logs.append(log)
        return bool(self._lines)

    def settle(
        self,
        result: Mapping[str, Any],
        before: Snapshot,
        loss: Callable[[Any], Mapping[str, Any]],
        modules: Modules,
        samples: Samples,
    ) -> None:
        """Make the last call, if the loss gathered anything. Every rank must call."""
        records = [Record(positions, *kept) for positions, kept in result.get(GATHERED, ())]
        if not records:
            return
        if len(records) > 1 or self._processes > 1:
            self._call_again(records, result, before, loss, modules, samples)
        for log in self._logs:
            log()

    def _call_again(
        self,
        records: list[Record],
        result: Mapping[str, Any],
        before: Snapshot,
        loss: Callable[[Any], Mapping[str, Any]],
        modules: Modules,
        samples: Samples,
    ) -> None:
        lines = tuple(records[0].lines)
        is_whole = sum(len(record.positions) for record in records) == samples.size
        if not is_whole or any(len(record.lines) != len(lines) for record in records):
            raise uneven_calls()

        def measure(positions: Integers) -> Record:
            before.restore()
            terms = tried(loss, samples, positions, modules)
            if GATHERED not in terms:
                raise uneven_calls()
            return Record(positions, *map_leaves(rows_of(terms[GATHERED])[0], on_host))

        def call(batch: Any) -> None:
            before.restore()
            self._answers = iter(to_device(values, modules.device))
            try:
                with _aside(modules):
                    loss(to_device(batch, modules.device))
            finally:
                self._answers = None

        def numbers_after(batch: Any) -> dict[str, float]:
            call(batch)
            held = {**vars(self._trainer), "log": [log.args[0] for log in self._logs]}
            return dict(_numbers_in("", held, _DEPTH))

        is_new = lines not in self._known
        order = np.arange(samples.size) if samples.lengths is None else samples.lengths.argsort()
        if is_new:
            sums = [line.startswith(self._files_of_sums) for line in lines]
            self._known[lines] = (
                Rules(sums, is_precise=is_precise(self._trainer, modules)),
                samples.load(order[:1]),
            )
        rules, batch = self._known[lines]
        values = rules.combined(records, measure, self._processes, samples.lengths)
        for n in range(len(values)):
            if (mean := result.get(f"{GATHERED} {n}")) is not None:
                values[n] = torch.full((self._processes,), mean, device="cpu").squeeze(0)
        if is_new:
            other = samples.load(order[1:3] if len(order) > 2 else order)
            _require_same(*map(numbers_after, (batch, batch, other)))
        call(batch)

    def _gather(self, value: Any, *_: Any, **__: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename == __file__:
            frame = frame.f_back
        one = partial(self._gather_one, line_of(frame.f_code.co_filename, frame.f_lineno))
        if not tensors_in(value):
            return one(list(value))
        return map_leaves(value, lambda leaf: one(leaf) if isinstance(leaf, Tensor) else leaf)

    def _gather_one(self, line: str, value: Any) -> Any:
        self._lines.append(line)
        if self._answers is not None:
            if (answer := next(self._answers, None)) is None:
                raise uneven_calls()
            return answer
        is_tensor = isinstance(value, Tensor)
        self._values.append(value.detach().clone() if is_tensor else value)
        if self._processes == 1:
            return value
        # As if every process held this batch, which suits a loss that scales by their number.
        copies = [value] * self._processes
        return torch.cat(torch.atleast_1d(copies)) if is_tensor else value * self._processes

    def _reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def one(leaf: Tensor) -> Tensor:
            each = self._gather(leaf).reshape(-1, *leaf.shape)
            if reduction == "max":
                return each.amax(0)  # type: ignore[no-any-return]
            return each.sum(0) / self._processes if reduction == "mean" else each.sum(0)  # type: ignore[no-any-return]

        return map_leaves(tensor, one)

    def _pad(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        self._padding = None if pad_first else pad_index
        return tensor


def is_precise(trainer: Any, modules: Modules) -> bool:
    """An accelerator's float32 products may have fewer bits."""
    is_wide = all(each.is_cpu and each.itemsize > 2 for each in modules.parameters())
    return is_wide and trainer.accelerator.mixed_precision == "no"


def tried(
    loss: Callable[[Any], Mapping[str, Any]],
    samples: Samples,
    positions: Integers,
    modules: Modules,
    seed: int = 0,
) -> Mapping[str, Any]:
    """The loss of some samples, with torch's noise held still."""
    read = samples.read(positions)
    with _aside(modules), Operations(Noise(0.3), Rounding(), Journal(())):
        seed_all(seed)
        return loss(to_device(samples.collated(read), modules.device))


@contextmanager
def _aside(modules: Modules) -> Iterator[None]:
    """A call of the loss that leaves the model, its gradient and the generators as they are."""
    gradients = {parameter: parameter.grad for parameter in modules.parameters()}
    with ExitStack() as undo:
        undo.enter_context(preserved())
        undo.enter_context(modules.unsynced())
        undo.enter_context(modules.modes_preserved())
        undo.callback(Snapshot(modules, trusts_libraries=True).restore)
        undo.enter_context(
            torch.set_grad_enabled(modules.roots[0].training and not modules.sharded)
        )
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(Experts(is_accepted=True).balancing(modules))
        for layer in modules.of_type(_BatchNorm):
            layer.training = False  # One sample has no statistics.
        for parameter, gradient in gradients.items():
            parameter.grad = None
            undo.callback(setattr, parameter, "grad", gradient)
        seed_all(0)
        yield


def _numbers_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, float]]:
    is_metric = type(value).__module__.startswith("torchmetrics.")
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        yield name, float(value.detach() if isinstance(value, Tensor) else value)
    elif is_metric and hasattr(value, "metric_state"):
        yield name, sum(float(each.double().norm()) for each in tensors_in(value.metric_state))
    elif depth and (isinstance(value, Mapping) or is_metric or is_users_object(value)):
        for key, item in (value if hasattr(value, "items") else vars(value)).items():
            yield from _numbers_in(f"{name}.{key}", item, depth - 1)
    elif depth and isinstance(value, list | deque):
        for back in range(1, min(len(value), _LATEST_ITEMS) + 1):
            yield from _numbers_in(f"{name}[-{back}]", value[-back], depth - 1)


def _require_same(
    first: dict[str, float], again: dict[str, float], other: dict[str, float]
) -> None:
    """What differs between equal calls, such as a time, does not come from the batch."""
    for name, value in first.items():
        if again.get(name) == value != other.get(name):
            raise InputError(
                f"The loss gathers some values, but `self{name}` comes from its own batch alone, "
                "so one sample would pass for the step. Gather that value too, or return it as a "
                '`Mean` in a dict beside "loss".'
            )
