"""Keeps what a pass writes to from following the cut, and the ranks from drifting apart."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from samestep.data.step_input import MicroBatch
from samestep.devices.transfers import Reader
from samestep.distributed.communicator import Communicator
from samestep.engine.findings import SIDE_EFFECT, Findings, side_effect
from samestep.engine.job import Job
from samestep.errors import InputError, definition_of, raised_on_all_ranks
from samestep.modules.checksums import fingerprint, ranks_agree
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules
from samestep.modules.writes import KnownWrites, Writes, names_in

_NOTHING_TO_UNDO = nullcontext()


# The number of calls; a hash of the buffers' shapes; the places written to, each with whether it
# went on changing; and whether one of those was written in an earlier pass too. A plain tuple,
# since it is pickled in every step.
_Report = tuple[int, int, dict[int, bool], bool]
# What needs the device's values: the writes that only they show, and the buffers' checksums.
_Readings = tuple[set[int], dict[int, int]]


class SideEffects:
    def __init__(self, comm: Communicator, findings: Findings, *, bitwise: bool) -> None:
        self._comm = comm
        self._findings = findings
        self._bitwise = bitwise
        self._known = KnownWrites()
        self._writes: Writes | None = None
        self._calls = self._passes = 0
        self._repeats_passes = self._is_watching = self._is_thorough = self._may_repeat = False
        self._buffer_marks: list[Any] = []
        """From when the ranks last made their buffers equal."""
        self._has_seen_state = False
        """Whether a thorough step has seen a pass change a library's module."""

    def writes(self, modules: Modules) -> Writes:
        if self._writes is None or self._writes.modules is not modules:
            if self._known.modules != len(modules.all):
                self._known = self._known.renamed(modules, names_in(modules))
            self._writes = Writes(modules, self._known, bitwise=self._bitwise)
        return self._writes

    def learn(self, modules: Modules, lines: Mapping[int, str | None], caches: set[int]) -> None:
        """Take in what the audit saw written, so that a first repeated pass can undo it."""
        known = self.writes(modules).known
        known.written.update(lines)
        known.caches.update(caches)
        known.lines.update({place: line for place, line in lines.items() if line})

    def release(self) -> None:
        """Let go of the modules, but remember what they write to."""
        self._writes = None

    def compare_ranks(self, job: Job, *, is_first: bool) -> None:
        """Raise if their weights differ, and take in tensors that all of them have gained."""
        names, is_alone = names_in(job.modules), self._comm.size == 1
        own = [] if is_alone else fingerprint(job.parameters + job.frozen), names
        prints, lists = zip(
            *self._comm.exchange(f"the start of {job.step.label}", own), strict=True
        )
        if names != self._known.names and all(each == names for each in lists):
            self._known, self._writes = self._known.renamed(job.modules, names), None
        first, *others = prints
        for rank, other in enumerate(others, 1):
            if len(first) == len(other) and not ranks_agree(first, other):
                fix = (
                    "Seed all ranks alike before making it, or wrap it in DDP."
                    if is_first
                    else "They began alike, so the optimizer or the loop changes them differently "
                    "on each rank. Draw its noise alike on all, and change weights on every rank."
                )
                raise raised_on_all_ranks(
                    InputError(
                        f"{job.title}: rank {rank}'s weights differ from rank 0's, so their "
                        f"gradients do not belong to one model. {fix}"
                    )
                )

    def begin_step(
        self, job: Job, *, thorough: bool, is_first: bool = False, trains: bool = False
    ) -> Snapshot:
        """All that the step's passes may change."""
        self._may_repeat = self._is_thorough = thorough
        self._passes = 0
        self._tensors = self.writes(job.modules).begin_step(
            thorough=thorough, copies_all=is_first, defers=trains
        )
        return Snapshot(
            job.modules,
            job.owners,
            self._tensors,
            thorough=thorough,
            trusts_libraries=not self._has_seen_state,
        )

    def begin_pass(self, job: Job) -> None:
        assert self._writes is not None
        self._calls, self._passes = 0, self._passes + 1
        self._repeats_passes |= self._passes > 1
        # A whole step in one pass may write what it likes.
        matters = job.step.is_cut or self._repeats_passes or self._comm.size > 1
        self._is_watching = matters or self._is_thorough or bool(self._known.written)
        if self._is_watching:
            self._writes.begin_pass()

    def watching(self, job: Job, micro_batch: MicroBatch) -> AbstractContextManager[Any]:
        """Wraps a micro-batch's forward and backward pass."""
        assert self._writes is not None
        if micro_batch.is_filler:
            return Snapshot(job.modules, job.owners, self._tensors).undoing()
        self._calls += 1
        if self._calls == 2 and self._is_watching:
            self._writes.after_first_micro_batch()
        return _NOTHING_TO_UNDO

    def report(self, start: Snapshot) -> _Report:
        assert self._writes is not None
        moving = self._writes.end_pass() if self._is_watching else {}
        if self._is_thorough and not self._has_seen_state:
            self._has_seen_state = start.attributes.has_changed(
                besides=self._writes.modules.likely_stateful
            )
        repeated = bool(moving) and any(
            m and self._writes.is_repeated(n) for n, m in moving.items()
        )
        shapes = start.buffers.shapes() if self._comm.size > 1 else 0
        return self._calls, shapes, moving, repeated

    def readings(self, start: Snapshot, reader: Reader) -> _Readings:
        """Call it after `report`. They are whole once `reader` has read."""
        assert self._writes is not None
        found: _Readings = set(), {}
        if self._is_thorough:
            self._writes.read_hidden(reader, found[0])
        if self._comm.size > 1 and start.buffers.slots:
            start.buffers.read_checksums(self._buffer_marks, reader, found[1])
        return found

    def has_missed(self, job: Job, readings: Sequence[_Readings]) -> bool:
        """Whether a write showed so late that the pass must be made again, and watch it."""
        if not self._is_thorough or not (hidden := set().union(*(own for own, _ in readings))):
            return False
        self.writes(job.modules).note_hidden(hidden)
        return job.step.is_cut and (self._bitwise or SIDE_EFFECT not in self._findings.accept)

    def should_repeat(self, job: Job, reports: Sequence[_Report]) -> bool:
        """With one micro-batch on each rank, only a repeat shows whether a write adds up."""
        if not (self._may_repeat and job.step.is_cut):
            return False
        calls, _, written, _ = zip(*reports, strict=True)
        is_accepted = SIDE_EFFECT in self._findings.accept and not self._bitwise
        if is_accepted or max(calls) > 1 or not any(written):
            return False
        self._may_repeat = False
        self.writes(job.modules).compare_next_pass()
        return True

    def settle(
        self, job: Job, start: Snapshot, reports: Sequence[_Report], readings: Sequence[_Readings]
    ) -> None:
        """Make buffers and written tensors equal on all ranks, or stop if they follow the cut."""
        assert self._writes is not None
        writes, comm = self._writes, self._comm
        calls, shapes, written, repeated = zip(*reports, strict=True)
        if not (any(written) or start.buffers.slots):
            return
        ran = [rank for rank, number in enumerate(calls) if number] or [0]
        moving = [n for own in written for n, moves in own.items() if moves]
        if places := sorted(set().union(*written)):
            moving += writes.share(comm, places, ran)
        if comm.size > 1:
            same, checksums = len(set(shapes)) == 1, [own for _, own in readings]
            start.buffers.share(comm, ran[0], same_shapes=same, checksums=checksums)
            self._buffer_marks = start.buffers.marks()
        if not moving:
            return
        name = writes.describe(moving[0])
        line = self._known.lines.get(moving[0]) or definition_of(writes.slots[moving[0]].module)
        problem = None
        if job.step.is_cut and self._bitwise:
            problem = (
                f"the forward pass has a side effect ({line}): it changes {name}, so each "
                "micro-batch depends on those before it on its rank. Make that change between "
                "steps, or use `bitwise=False`."
            )
        elif job.step.is_cut:
            self._findings.add(side_effect(name, line))
            self._findings.stop_on_fault(job.title)
        elif any(repeated) and SIDE_EFFECT not in self._findings.accept:
            problem = (
                f"the forward pass had to be repeated, and so changed {name} twice ({line}). Make "
                "that change between steps."
            )
        if problem:
            raise raised_on_all_ranks(InputError(f"{job.title}: {problem}"))
