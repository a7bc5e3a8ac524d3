"""The course of a run: it opens, hands out steps, commits and saves each, and closes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from samestep.checkpoint import pending
from samestep.data.feed import Feed
from samestep.distributed import signals
from samestep.distributed.communicator import Communicator
from samestep.engine.passes import Counts
from samestep.errors import InputError, say
from samestep.loggers.metrics_file import Row
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.rng.generators import preserved
from samestep.training.bitwise import repeatable_kernels
from samestep.training.directory import Position, RunDirectory
from samestep.training.learner import Learner
from samestep.training.outputs import Outputs
from samestep.training.recording import Recording
from samestep.training.rows import row_of
from samestep.training.state import State
from samestep.training.step import Step, StepRecord
from samestep.training.updates import Updates


class Loop:
    """Every rank makes one, and makes the same calls."""

    def __init__(
        self,
        comm: Communicator,
        replicas: Communicator,
        feed: Feed,
        state: State,
        updates: Updates,
        outputs: Outputs,
        directory: RunDirectory | None,
        recording: Recording | None,
    ) -> None:
        self._comm, self._replicas = comm, replicas
        self._feed, self._plan = feed, feed.plan
        self._state = state
        self._updates = updates
        self._outputs = outputs
        self._directory = directory
        self._recording = recording
        self._resources: ExitStack | None = None
        self._was_entered = False
        self._first_step = 1
        self._finished_steps = self._saved_step = 0
        self._is_finished = False
        self.open_step: StepRecord | None = None
        self._held_row: Row | None = {}
        """What was logged before the loop and is not written. None once the loop has begun."""

    @property
    def is_open(self) -> bool:
        return self._resources is not None

    def log(self, groups: Mapping[str, Any]) -> None:
        step = self.open_step
        if step and not (step.at_break and step.is_untouched):
            step.log(groups)
        elif self._held_row is not None and not (self._was_entered and self._is_at_beginning):
            self._held_row |= row_of(groups)
        else:
            self._add_to_last_row(row_of(groups))

    def wait_for_save(self) -> None:
        if self._directory and self._resources is not None:
            self._directory.saver.wait()

    def open(self) -> None:
        if self._was_entered:
            raise InputError("A `Run` can be entered once. Make a new one to go on.")
        self._was_entered = True
        with ExitStack() as stack, self._comm.together():
            stack.enter_context(preserved())
            stack.callback(self._feed.end)
            if self._feed.layout.bitwise:
                stack.enter_context(repeatable_kernels())
            start = self._resume(self._directory, stack) if self._directory else Position(0, False)
            self._state.copy_from_main(self._replicas, resumed=self._finished_steps > 0)
            if self._recording and not self._is_finished:
                self._recording.open(stack, start.step, start.parent)
            if self._comm.rank == 0:
                self._outputs.open(stack, self._plan, start)
            if start.is_new_branch:
                self._save([None], None, waits=False)  # The parent may prune its own, or go on.
            if self._held_row and not start.step:
                self._add_to_last_row(self._held_row)
            self._held_row = {}
            self._comm.exchange("the start of the run", None)
            self._resources = stack.pop_all()

    def close(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._resources is not None
        try:
            if error is not None:
                self._comm.announce(error)
                self._resources.__exit__(kind, error, traceback)
                return
            with self._resources, self._comm.together():
                step = self.open_step
                self._end_step()
                self._add_to_last_row(self._held_row or {})  # With no loop, it was no baseline.
                self.wait_for_save()
                self._comm.exchange("the end of the run", None)
                self._stop_if_asked(step)
        finally:
            if self.open_step:
                self.open_step.has_ended = True
            self._resources = self.open_step = self._held_row = None

    @property
    def _is_at_beginning(self) -> bool:
        return not self._directory or self._finished_steps == self._directory.first_position

    def _add_to_last_row(self, row: Row) -> None:
        if row and self._comm.rank == 0:
            self._outputs.add(self._finished_steps, row)

    def _resume(self, directory: RunDirectory, stack: ExitStack) -> Position:
        stack.enter_context(directory.locked())
        start = directory.resume()
        done, self._is_finished = start.step, start.is_finished
        self._finished_steps, self._saved_step, self._first_step = done, done, done + 1
        stack.callback(directory.leave)
        if not self._is_finished:
            directory.expect_saves(done)
        stack.enter_context(
            pending.offered(
                directory.path,
                lambda name: directory.unwritten(self.open_step, name),
                lambda: directory.loading(self.open_step),
            )
        )
        stack.enter_context(signals.stop_requests(self._comm, "SIGTERM", "SIGINT", "SIGUSR1"))
        if self._comm.rank == 0 and done and not start.is_new_branch:
            path, total = directory.path, self._plan.steps
            if self._is_finished:
                steps = f"all {total} steps" if done == total else f"at step {done} of {total}"
                say(f"{path} has already finished {steps}; its last state is loaded")
            else:
                say(f"resuming {path} after step {done} of {total}")
        return start

    def steps(self) -> Iterator[Step]:
        self._held_row = None
        if not self._is_finished:
            with self._comm.together():
                self._updates.begin_loop(is_saved=bool(self._directory))
        self._outputs.begin_loop()
        versions = self._state.versions if self._directory else None
        while True:
            with self._comm.together():
                self._end_step()
                if self._is_finished:
                    return
                number = self._finished_steps + 1
                self._updates.begin_step(number)
                self._feed.begin_step(number)
            step = StepRecord(self._feed.step(number).samples, number == self._plan.steps)
            self.open_step = step
            self._updates.seed_body(number, 0)
            try:
                yield Step(step, self._update, versions, self._state.digests)
            except GeneratorExit:
                # A `break` looks like an exception from here, so the step is committed later.
                if not step.has_ended:
                    step.at_break = (step.updates, self._state.versions())
                raise

    def _update(
        self, step: StepRecord, learner: Learner, loss: Loss, counts: Counts | None
    ) -> Result:
        result = self._updates.update(step.number, step.updates + 1, learner, loss, counts)
        if self._recording:
            with self._comm.together():
                self._recording.note_update(step, self._state.name_of(learner), result)
                self._recording.note_loss(loss)
        return result

    def _end_step(self) -> None:
        step, self.open_step = self.open_step, None
        if step is None:
            return
        step.has_ended = True
        if step.at_break and step.is_untouched:
            return  # The loop was left before it did anything, so the step is still to come.
        number, saves = step.number, list(step.saves)
        if self._directory and step.is_last and None not in saves:
            saves.append(None)
        if saves or step.finishes or not step.has_exchanged:
            doing = f"`save` of {saves} in" if saves else "the end of"
            self._comm.exchange(f"{doing} step {number}{', with `finish`' * step.finishes}", None)
        if step.scores:
            fix = "Pass `by` a value that covers all ranks, as those of `update` and `evaluate` do."
            own = {f'`save("{name}")`': repr(score) for name, score in step.scores.items()}
            self._comm.require_same(f"`save` in step {number}", own, fix)
            step.require_scored(self._state.digests())
        if self._recording:
            self._recording.end_step(step)
        self._feed.end_step(number)
        self._finished_steps, self._is_finished = number, step.is_last or step.finishes
        if self._comm.rank == 0:
            self._outputs.report(step)
        if self._directory:
            self._directory.saver.raise_failure()
        if saves:
            # With no step to follow, a copy would gain nothing.
            waits = self._is_finished or bool(self._comm.agreed_signal or step.at_break)
            self._save(saves, step, waits=waits)
        elif self._directory and number == self._first_step:
            self._directory.expect_saves(number)  # Optimizers and the loop have now filled it.
        self._stop_if_asked(step)

    def _save(self, names: list[str | None], step: StepRecord | None, *, waits: bool) -> None:
        assert self._directory is not None
        if step and step.at_break:
            updates, versions = step.at_break
            if updates == step.updates and versions != self._state.versions():
                raise InputError(
                    f"The weights were changed after `break`, so they are no longer those of step "
                    f"{self._finished_steps}, and were not saved. Move that code below the `with` "
                    "block."
                )
        self._updates.before_save(self._finished_steps)
        self._outputs.flush()
        if self._recording:
            self._recording.flush()
        for_good = step is not None and step.finishes
        self._directory.save(
            self._finished_steps,
            names,
            self._updates.audits,
            scores=step.scores if step else {},
            for_good=for_good,
            waits=waits,
        )
        # One that is not among the best is not written.
        if not step or set(names) - step.scores.keys():
            self._saved_step = self._finished_steps

    def _stop_if_asked(self, step: StepRecord | None) -> None:
        if number := self._comm.agreed_signal:
            if self._saved_step < self._finished_steps:
                self._save([None], step, waits=True)
            self.wait_for_save()
            if self._comm.rank == 0:
                say(f"stopped and saved at step {self._finished_steps}; run again to go on")
            signals.stop(number)
