"""`Run`: opens, steps through and closes one training run."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, Literal, Self

from samestep.arguments import Limit, optional_seconds, optional_whole_number, whole_number
from samestep.checkpoint import pending
from samestep.config import flat_config
from samestep.data.history import History, checked_noise
from samestep.data.plan import Plan, digest, membership, spec_of
from samestep.data.prefetch import Workers
from samestep.data.source import Collate, Source, dataset_size
from samestep.data.streams.reader import Reader
from samestep.data.streams.stream import is_stream
from samestep.distributed import signals
from samestep.distributed.communicator import current_communicator
from samestep.engine.layout import Limits, make_feed
from samestep.engine.passes import Counts
from samestep.errors import InputError, say
from samestep.loggers.metrics_file import Row
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.modules.mesh import data_parallel
from samestep.rng.generators import preserved
from samestep.training.bitwise import refuse_unrepeatable, repeatable_kernels, what_bits_depend_on
from samestep.training.directory import Position, RunDirectory
from samestep.training.learner import Learner
from samestep.training.outputs import Outputs
from samestep.training.recording import Recording
from samestep.training.rows import row_of
from samestep.training.state import State
from samestep.training.step import Step, StepRecord
from samestep.training.updates import Updates


class Run:
    """A plan's steps on this layout. Use it as `with Run(...) as run: for step in run: ...`.

    Every rank makes one, with the same arguments.

    Args:
        plan: Which samples form each step.
        dataset: Anything with `__len__` and `__getitem__`. For `Plan(None, ...)`, an iterable or
            a function that returns one; for a mixture with streams, a list of the sources.
        state: Learners, dicts, and anything else with a `state_dict`, by name. All ranks start
            from rank 0's, and checkpoints hold it.
        micro_batch: The most rows in a micro-batch.
        micro_tokens: The most rows x longest length in a micro-batch; needs the plan's `lengths`.
            Either limit may be `"auto"`, to find the fastest that fits during the first steps.
        packed: Whether `collate` packs samples with no padding, as `pack` does. Then
            `micro_tokens` counts real tokens. It needs the plan's `lengths`.
        collate: Makes a batch of a list of samples. By default torch's.
        workers: Loader processes for each rank.
        prefetch_factor: How many micro-batches each worker loads ahead. By default 2.
        worker_timeout: The most seconds to wait for a worker's batch. By default no limit.
        directory: Holds `metrics.jsonl` and the checkpoints. The run resumes from it.
        keep: How many numbered checkpoints to keep. By default all.
        resume_from: Another run's directory or checkpoint, to branch from with this script's rates,
            schedule and config. It is read only until `directory` has a checkpoint.
        config: The experiment's settings, which a resume must keep: a dict, dataclass or Namespace.
        loggers: Trackers that also get what is logged.
        bitwise: Whether to end on the same bits on any number of processes.
        audit: Whether to check, at each learner's first update, that the loss ignores the cut.
        accept: Outcomes of the audit, as `audits` spells them, that are not to stop the run.
        noise: What keys dropout and other noise: each `"sample"`, alike on any layout, or each
            `"micro_batch"`, which leaves the draws to torch's kernels and follows the layout.
        mesh: The model's `DeviceMesh`. Ranks along a dimension named `"tp"` get the same samples.
            By default that is read from the parameters.
        progress: Whether rank 0 shows progress.
    """

    def __init__(
        self,
        plan: Plan,
        dataset: Any,
        *,
        state: Mapping[str, Any] = MappingProxyType({}),
        micro_batch: Limit = None,
        micro_tokens: Limit = None,
        packed: bool = False,
        collate: Collate | None = None,
        workers: int = 0,
        prefetch_factor: int | None = None,
        worker_timeout: float | None = None,
        directory: str | os.PathLike[str] | None = None,
        keep: int | None = None,
        resume_from: str | os.PathLike[str] | None = None,
        config: Any = None,
        loggers: Any = None,
        bitwise: bool = False,
        audit: bool = True,
        accept: Collection[str] = (),
        noise: Literal["sample", "micro_batch"] = "sample",
        mesh: Any = None,
        progress: bool = True,
    ) -> None:
        self._comm = comm = current_communicator("`Run`")
        with comm.together():
            _require_matching(plan, dataset)
            spec, reader = spec_of(plan), None
            self._state = State(state)
            modules = self._state.modules()
            modules.reshard()
            modules.refuse_unsupported(comm.size)
            self._replicas = replicas = data_parallel(comm, modules, mesh)
            limits = Limits(micro_batch, micro_tokens, bool(packed), bool(bitwise))
            loading = _checked_workers(workers, prefetch_factor, worker_timeout)
            if spec.is_streamed:
                reader = Reader(spec, dataset, comm, has_epochs=True)
                spec, dataset = reader.plan, reader.held
            self._plan = spec
            source, history = Source(dataset, collate), History(checked_noise(noise))
            self._feed = make_feed(
                spec, source, limits, replicas, modules, loading, history, reader=reader
            )
            if bitwise:
                refuse_unrepeatable(modules, self._feed.layout)
            self._updates = Updates(
                self._feed, replicas, self._state, audits=bool(audit), accept=accept
            )
            path = _checked_path("directory", directory)
            self._config = flat_config(config, path)
            self._directory = self._make_directory(
                path, optional_whole_number("keep", keep), _checked_path("resume_from", resume_from)
            )
            self._outputs = Outputs(path, loggers, self._config, progress)
            self._recording = Recording(path, comm, self._feed, self._state) if path else None
            self._require_agreement(bool(audit))
        self._resources: ExitStack | None = None
        self._was_entered = False
        self._first_step = 1
        self._finished_steps = self._saved_step = 0
        self._is_finished = False
        self._open_step: StepRecord | None = None
        self._held_row: Row | None = {}
        """What was logged before the loop and is not written. None once the loop has begun."""

    @property
    def audits(self) -> Mapping[str, str]:
        """For each learner so far: `"passed"`, the likely cause, or `"not audited: ..."`."""
        return MappingProxyType(self._updates.audits)

    @property
    def limits(self) -> dict[str, int | None]:
        """`micro_batch` and `micro_tokens` as they are now, after `"auto"` or a lack of memory."""
        layout = self._feed.layout
        return {"micro_batch": layout.micro_batch, "micro_tokens": layout.micro_tokens}

    def evaluate(
        self,
        dataset: Any,
        fn: Loss,
        *,
        micro_batch: int | None = None,
        micro_tokens: int | None = None,
        lengths: Any = None,
        collate: Collate | None = None,
    ) -> Result:
        """The terms of `fn` over the whole dataset, each sample once. Call it on every rank.

        The modules of `state`, and any that `fn` uses, are in eval mode meanwhile. The run's
        limits and `collate` are the defaults.
        """
        label = "`evaluate`"
        if step := self._open_step:
            label, step.has_exchanged = f"`evaluate` in step {step.number}", True
        with self._comm.together(), ExitStack() as stack:
            if self._feed.layout.bitwise and self._resources is None:
                stack.enter_context(repeatable_kernels())
            return self._updates.evaluate(
                dataset, fn, micro_batch, micro_tokens, lengths, collate, label
            )

    def log(self, **groups: Any) -> None:
        """`step.log` outside the loop: for step 0 before it, and for the last step after it.

        A run that resumes keeps what it logged before its first step, and passes over the same
        call, which now sees trained weights.
        """
        step = self._open_step
        if step and not (step.at_break and step.is_untouched):
            step.log(groups)
        elif self._held_row is not None and not (self._was_entered and self._is_at_beginning):
            self._held_row |= row_of(groups)
        else:
            self._add_to_last_row(row_of(groups))

    def wait_for_save(self) -> None:
        """Return once the checkpoints of earlier steps are in place. Any rank may call alone."""
        if self._directory and self._resources is not None:
            self._directory.saver.wait()

    def __enter__(self) -> Self:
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
                self._recording.open(stack, start.step, self._config, start.parent)
            if self._comm.rank == 0:
                self._outputs.open(stack, self._plan, start)
            if start.is_new_branch:
                self._save([None], None, waits=False)  # The parent may prune its own, or go on.
            if self._held_row and not start.step:
                self._add_to_last_row(self._held_row)
            self._held_row = {}
            self._comm.exchange("the start of the run", None)
            self._resources = stack.pop_all()
        return self

    def __iter__(self) -> Iterator[Step]:
        if self._resources is None:
            raise InputError(
                "A run must be opened, so that it can resume and save: "
                "`with Run(...) as run:` and then `for step in run:`."
            )
        return self._steps()

    def __exit__(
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
                step = self._open_step
                self._end_step()
                self._add_to_last_row(self._held_row or {})  # With no loop, it was no baseline.
                self.wait_for_save()
                self._comm.exchange("the end of the run", None)
                self._stop_if_asked(step)
        finally:
            if self._open_step:
                self._open_step.has_ended = True
            self._resources = self._open_step = self._held_row = None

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
                lambda name: directory.unwritten(self._open_step, name),
                lambda: directory.loading(self._open_step),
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

    def _steps(self) -> Iterator[Step]:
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
                self._feed.begin_step(number)
            step = StepRecord(self._feed.step(number).samples, number == self._plan.steps)
            self._open_step = step
            self._updates.seed_body(number, 0)
            try:
                yield Step(step, self._update, versions)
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
        return result

    def _end_step(self) -> None:
        step, self._open_step = self._open_step, None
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

    def _make_directory(
        self, path: Path | None, keep: int | None, resume_from: Path | None
    ) -> RunDirectory | None:
        if path is None:
            if resume_from is not None:
                raise InputError("`resume_from` begins a new run, which needs a `directory` too.")
            if keep is not None:
                raise InputError("`keep` counts checkpoints, but there is no `directory` for them.")
            return None
        bits = what_bits_depend_on(self._plan, self._state, self._feed.layout)
        return RunDirectory(
            path, self._comm, self._feed, self._state, bits, keep, self._config, resume_from
        )

    def _require_agreement(self, audit: bool) -> None:
        plan, layout = self._plan, self._feed.layout
        own = {f"the plan's {name}": value for name, value in membership(plan).items()} | {
            "the plan's steps": plan.steps,
            "the plan's lengths": digest(plan.lengths),
            "`micro_batch`": layout.micro_batch,
            "`micro_tokens`": layout.micro_tokens,
            "the search for a limit": bool(self._feed.tuner and self._feed.tuner.is_searching),
            "`packed`": bool(layout.packing),
            "`bitwise`": layout.bitwise,
            "`audit`": audit,
            "`noise`": self._feed.history.noise,
            "having a `directory`": bool(self._directory),
            "the kind of device": self._feed.device.type,
            **{f"the config's `{key}`": value for key, value in (self._config or {}).items()},
            **self._state.outline(),
        }
        fix = "Give every rank the same plan, model and settings; none may depend on the rank."
        self._comm.require_same("`Run`", own, fix)


def _require_matching(plan: Any, dataset: Any) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"`Run` takes a `Plan` first, but got a {type(plan).__name__}.")
    if spec_of(plan).is_streamed:
        return
    if is_stream(dataset):
        raise InputError(
            f"This {type(dataset).__name__} is a stream, but the plan was made for "
            f"{spec_of(plan).size:,} samples with indices. Use `Plan(None, steps=...)`."
        )
    if (size := dataset_size(dataset)) != spec_of(plan).size:
        raise InputError(
            f"The dataset has {size:,} samples, but the plan was made for {spec_of(plan).size:,}. "
            "Use `Plan(len(dataset), ...)`, with the whole dataset on every rank."
        )


def _checked_path(name: str, given: Any) -> Path | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        raise InputError(f"`{name}` is {given!r:.80}. Pass a path on a mounted file system.")
    return Path(given).expanduser().absolute()


def _checked_workers(number: Any, prefetch_factor: Any, timeout: Any) -> Workers:
    return Workers(
        whole_number("workers", number, least=0),
        optional_whole_number("prefetch_factor", prefetch_factor),
        optional_seconds("worker_timeout", timeout) or 0,
    )
