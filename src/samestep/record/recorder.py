"""Writes a run's record. It changes nothing in the run, and a failure of its own loses no step.

A front end calls it like this, on every rank:

    recorder = Recorder(directory, comm, feed, Evaluated())
    # With the weights loaded and equal on all ranks, and before the feed has loaded a batch:
    recorder.begin(finished_steps, {"model": Trained(model, optimizers, schedulers, "bf16")})
    for each step:
        # With the gradient in `.grad`, however clipped or scaled, before the optimizer steps:
        recorder.add_update("model", gradient.loss, gradient.norm, clip_norm)
        recorder.note_loss([loss])
        recorder.end_step(feed.step(number).samples)
        recorder.flush()  # Before each checkpoint.
    recorder.close(error)  # Always; with what cut the run short, or None.

The ranks meet in the first `end_step`s, in every eighth, and in `close`. With shards they also meet
in `begin` and `flush`, and after every 64 updates. That is also how often a device is read.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samestep.data.feed import Feed
from samestep.data.plan import StepSamples
from samestep.devices.transfers import numbers_of
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded
from samestep.errors import say
from samestep.record import contents, files, optimizers
from samestep.record.contents import Contents, Evaluated
from samestep.record.edits import Edits, is_probed
from samestep.record.facts import Trained, describe, named_weights
from samestep.record.reads import values_read
from samestep.record.sketch import Rings, sketches

T = TypeVar("T")

_UPDATES_HELD = 64
_NUMBERS_FOR_A_WEIGHT = 4


class _Gradient(NamedTuple):
    ring: Tensor | None = None
    reading: optimizers.Reading | None = None
    edited: Tensor | None = None


_NO_GRADIENT = _Gradient()


class Recorder:
    def __init__(
        self, directory: Path, comm: Communicator, feed: Feed, evaluated: Evaluated
    ) -> None:
        self._directory, self._comm, self._feed = directory, comm.job, feed
        self._rings = Rings(self._comm.rank)
        self._writer: files.Writer | None = None
        self._has_failed = False
        self._hooks = ExitStack()
        self._taken: dict[str, _Gradient | None] = {}
        self._open: list[tuple[Any, ...]] = []
        self._rows: list[tuple[Any, ...]] = []
        self._last_step = 0
        self._evaluated = evaluated
        self._known_samples: set[int] = set()
        self._new_samples: dict[int, int] = {}
        """Those that evaluations have read since the ranks last met, each with its first step."""
        self._reads: dict[str, Any] = {}
        self._losses: list[Any] = []

    def begin(
        self,
        finished_steps: int,
        trained: Mapping[str, Trained],
        config: Mapping[str, Any] | None = None,
        parent: Path | None = None,
    ) -> None:
        """`config` is flat JSON. `parent` is the directory of a run that this one branches from."""
        self._last_step = finished_steps
        self._optimizers = {name: optimizers.Optimizers(each) for name, each in trained.items()}
        self._numbers = {name: min(n, files.NO_UPDATE - 1) for n, name in enumerate(trained)}
        weights = named_weights(trained)
        self._is_sharded = self._comm.size > 1 and any(map(is_sharded, weights.values()))
        self._is_idle = self._comm.rank > 0 and not self._is_sharded
        self._edits = {
            name: Edits(each.optimizers, self._rings, self._hooks)
            for name, each in trained.items()
            if not (self._is_idle or self._is_sharded)
        }
        self._models = [each.model for each in trained.values()]
        self._contents = self._feed.source.on_read = self._tried(Contents)
        self._hooks.enter_context(self._evaluated.watching())
        entry: dict[str, Any] = {"format": files.FORMAT, "after_step": finished_steps}
        if not finished_steps and not self._is_idle:
            entry["weights"] = self._sketch_weights(weights)
        if self._comm.rank == 0:
            place = self._directory, finished_steps
            entry |= self._tried(describe, self._feed, trained, self._comm.size, *place) or {}
            entry["learners"] = [name for name, each in trained.items() if each.optimizers]
            entry["holders"] = {
                name: self._tried(self._optimizers[name].holders) or {}
                for name in entry["learners"]
            }
            entry["config"] = None if config is None else dict(config)
            self._writer = self._tried(files.Writer, self._directory, finished_steps, parent)
            self._write(files.Writer.add_line, entry)
            self._write_evaluated(finished_steps, sorted(self._known_samples))

    def take_gradient(self, name: str) -> None:
        """For a front end that can call `add_update` only after the optimizer has stepped."""
        if not self._is_idle:
            self._taken[name] = self._tried(self._gradient_of, name)

    def add_update(self, name: str, loss: float, norm: float, clip_norm: float | None) -> None:
        """`norm` is the gradient's before clipping. A skipped update counts too."""
        self._take_evaluated(self._last_step)  # A framework evaluates after a step has ended.
        if self._is_idle:
            return
        if name not in self._taken:
            self.take_gradient(name)
        limit = math.inf if clip_norm is None else clip_norm
        self._open.append((self._taken.pop(name), self._numbers[name], limit, loss, norm))

    def note_loss(self, functions: Iterable[Any]) -> None:
        """Call after an update, with what its loss is made of."""
        number = self._last_step + 1
        if self._writer and (files.is_loss_read(number) or number == self._feed.plan.steps):
            own = [*functions, self._feed.source.collate]
            self._losses.append(self._tried(values_read, own, self._models))

    def share_evaluated(self, step: int | None = None) -> None:
        """Note what evaluations have read, by default after the last step. The ranks meet."""
        self._take_evaluated(self._last_step if step is None else step)
        self._meet("the record of an evaluation", [])

    def end_step(self, step: StepSamples) -> None:
        checksum, self._last_step = 0, step.number
        self._take_evaluated(step.number)
        if contents.chosen_in(step.number):
            own = self._contents.own(step.number, len(step.indices)) if self._contents else []
            checksum = contents.joined(self._meet(f"the record of step {step.number}", own))
        if self._losses:
            self._write_reads(step.number)
        if self._is_idle:
            return
        size = len(step.indices) if step.lengths is None else int(step.lengths.sum())
        indices = zlib.crc32(step.indices.astype("<i8", copy=False).tobytes())
        layout, rows = self._feed.layout, len(step.indices)
        limits = min(layout.micro_batch or rows, rows), layout.micro_tokens, layout.groups_apart
        own_part = step.number, size, indices, checksum, zlib.crc32(b"%a" % (limits,))
        for update in self._open or [(_NO_GRADIENT, files.NO_UPDATE, math.inf, math.nan, math.nan)]:
            self._rows.append(update + own_part)
        self._open.clear()
        if len(self._rows) >= _UPDATES_HELD:
            self._write_rows()

    def flush(self) -> None:
        """Put the ended steps on disk, so that no checkpoint is ahead of them."""
        self._write_rows()
        self._write(files.Writer.sync)

    def close(self, error: BaseException | None) -> None:
        self._hooks.close()
        if error is not None and self._is_sharded and self._rows:
            self._comm.announce(error)  # The others may be waiting for this rank's part.
        self._write_rows(may_meet=error is None)
        if error is None:
            self.share_evaluated()
        end = {"step": self._last_step, "error": type(error).__name__ if error else None}
        self._write(files.Writer.add_line, {"end": end})
        self._write(files.Writer.close)
        self._writer = None

    def _take_evaluated(self, step: int) -> None:
        if found := self._evaluated.take():
            self._new_samples = dict.fromkeys(found - self._known_samples, step) | self._new_samples

    def _meet(self, tag: str, checksums: list[int]) -> list[list[int]]:
        """Returns each rank's checksums. What evaluations have read travels with them."""
        own, self._new_samples = self._new_samples, {}
        answers = self._exchange(tag, (checksums, own))
        by_step: dict[int, list[int]] = {}
        for step, sample in sorted((n, each) for _, new in answers for each, n in new.items()):
            if sample not in self._known_samples:
                self._known_samples.add(sample)
                by_step.setdefault(step, []).append(sample)
        for step, samples in by_step.items():
            self._write_evaluated(step, samples)
        return [each for each, _ in answers]

    def _write_evaluated(self, step: int, samples: list[int]) -> None:
        """Not by the writer, since a test follows the run's end."""
        path = self._directory / files.ATTEMPTS
        if samples and self._comm.rank == 0 and self._tried(path.is_file):
            self._tried(files.add_line, path, {"step": step, "evaluated": samples})

    def _write_reads(self, step: int) -> None:
        """Only what has changed. Each update of the step has its own names."""
        losses, self._losses = self._losses, []
        now: dict[str, Any] = {}
        for nth, found in enumerate(losses):
            own = (found or {}).items()
            now |= {f"{n} ({nth + 1})" if now.get(n, v) != v else n: v for n, v in own}
        new = {
            n: value for n, value in now.items() if n not in self._reads or self._reads[n] != value
        }
        self._reads |= new
        if new or not files.is_loss_read(step):
            self._write(files.Writer.add_line, {"step": step, "reads": new})

    def _gradient_of(self, name: str) -> _Gradient:
        reading, gradients = self._optimizers[name].read()
        ring = self._rings.of(gradients)
        ring = ring.detach() if ring is not None and ring.requires_grad else ring
        edited = None
        if edits := self._edits.get(name):
            edited, edits.is_on = edits.take(), is_probed(self._last_step + 1)
        return _Gradient(ring, reading, edited)

    def _sketch_weights(self, weights: Mapping[str, Tensor]) -> dict[str, list[float]] | None:
        with torch.no_grad():
            own = self._tried(lambda: [self._rings.of([w.detach()]) for w in weights.values()])
        found = self._sum_of_sketches(own, len(weights))[:, :_NUMBERS_FOR_A_WEIGHT]
        if np.isnan(found).all():
            return None
        rounded = ([float(f"{number:.8g}") for number in row] for row in np.nan_to_num(found))
        return dict(zip(weights, rounded, strict=True))

    def _sum_of_sketches(self, rings: list[Tensor | None] | None, count: int) -> NDArray[Any]:
        own = None if rings is None else self._tried(sketches, rings)
        if own is None:
            own = np.full((count, files.SKETCH_SIZE), math.nan)
        if not self._is_sharded:
            return own
        total: NDArray[Any] = np.sum(self._exchange("the record of the shards", own), axis=0)
        return total

    def _write_rows(self, *, may_meet: bool = True) -> None:
        held, self._rows = self._rows, []
        if not held:
            return
        gradients: list[_Gradient | None] = [row[0] for row in held]
        rings = None if None in gradients else [each and each.ring for each in gradients]
        if self._is_sharded and not may_meet:
            found = np.full((len(held), files.SKETCH_SIZE), math.nan)
        else:
            found = self._sum_of_sketches(rings, len(held))
        if self._writer and (rows := self._tried(_as_rows, held, found)) is not None:
            self._write(files.Writer.add_rows, rows)

    def _exchange(self, tag: str, own: T) -> list[T]:
        """A request to stop is heard of where it would be with no record."""
        agreed = self._comm.agreed_signal
        answers = self._comm.exchange(tag, own)
        self._comm.agreed_signal = agreed
        return answers

    def _write(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._writer:
            try:
                method(self._writer, *arguments)
            except (OSError, ValueError, TypeError) as error:
                # What followed half a row could not be read.
                writer, self._writer = self._writer, None
                self._report(error)
                self._tried(writer.close)

    def _tried(self, function: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return function(*arguments)
        except Exception as error:
            self._report(error)
            return None

    def _report(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            # Not a warning, which a filter may turn into an error.
            say(
                f"the record in {self._directory} is incomplete ({type(error).__name__}: {error}). "
                "Training goes on, but `samestep compare` will know less of this run"
            )


def _as_rows(held: list[tuple[Any, ...]], found: NDArray[Any]) -> files.Rows:
    rows = np.zeros(len(held), files.ROW)
    gradients, *columns = zip(*held, strict=True)
    names = "learner", "clip_norm", "loss", "norm", "step", "size", "indices", "contents", "limits"
    with np.errstate(all="ignore"):
        for name, column in zip(names, columns, strict=True):
            rows[name] = np.array(column)
        rows["sketch"] = found / np.linalg.norm(found, axis=1, keepdims=True)
        optimizers.fill(rows, [each and each.reading for each in gradients])
        edits = {n: g.edited for n, g in enumerate(gradients) if g and g.edited is not None}
        rows["edited"] = math.nan
        rows["edited"][list(edits)] = numbers_of(list(edits.values())) if edits else []
    return rows
