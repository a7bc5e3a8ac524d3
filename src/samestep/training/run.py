"""`Run`: opens, steps through and closes one training run."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from samestep.arguments import optional_whole_number, whole_number
from samestep.data.plan import Plan, digest, membership, spec_of
from samestep.data.source import Collate, Source, dataset_size
from samestep.distributed.communicator import current_communicator
from samestep.engine.layout import make_feed, make_layout
from samestep.errors import InputError
from samestep.loggers.metrics_file import MetricsFile
from samestep.loggers.progress import ProgressDisplay, say
from samestep.loggers.trackers import Trackers
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.rng.generators import preserved
from samestep.training import preemption
from samestep.training.bitwise import refuse_unrepeatable, repeatable_kernels, what_bits_depend_on
from samestep.training.directory import RunDirectory
from samestep.training.state import State
from samestep.training.step import Step
from samestep.training.updates import Updates


class Run:
    """A plan's steps on this layout. Use it as `with Run(...) as run: for step in run: ...`.

    Every rank makes one, with the same arguments.

    Args:
        plan: Which samples form each step.
        dataset: Anything with `__len__` and `__getitem__`.
        state: Learners, dicts, and anything else with a `state_dict`, by name. All ranks start
            from rank 0's, and checkpoints hold it.
        micro_batch: The most rows in a micro-batch.
        micro_tokens: The most rows x longest length in a micro-batch; needs the plan's `lengths`.
        collate: Makes a batch of a list of samples. By default torch's.
        workers: Loader processes for each rank.
        directory: Holds `metrics.jsonl` and the checkpoints. The run resumes from it.
        keep: How many numbered checkpoints to keep. By default all.
        loggers: Trackers that also get what is logged.
        bitwise: Whether to end on the same bits on any number of processes.
        audit: Whether to check, at each learner's first update, that the loss ignores the cut.
        accept: Outcomes of the audit, as `audits` spells them, that are not to stop the run.
        progress: Whether rank 0 shows progress.
    """

    def __init__(
        self,
        plan: Plan,
        dataset: Any,
        *,
        state: Mapping[str, Any] = MappingProxyType({}),
        micro_batch: int | None = None,
        micro_tokens: int | None = None,
        collate: Collate | None = None,
        workers: int = 0,
        directory: str | os.PathLike[str] | None = None,
        keep: int | None = None,
        loggers: Any = None,
        bitwise: bool = False,
        audit: bool = True,
        accept: Collection[str] = (),
        progress: bool = True,
    ) -> None:
        self._comm = comm = current_communicator("`Run`")
        with comm.together():
            _require_matching(plan, dataset)
            self._plan = spec = spec_of(plan)
            self._state = State(state)
            modules = self._state.modules()
            modules.reshard()
            modules.refuse_unsupported(comm.size)
            layout = make_layout(
                comm, modules, micro_batch, micro_tokens, spec.lengths, bitwise=bool(bitwise)
            )
            if bitwise:
                refuse_unrepeatable(modules, layout)
            workers = whole_number("workers", workers, least=0)
            self._feed = make_feed(spec, Source(dataset, collate), layout, comm, modules, workers)
            self._updates = Updates(
                self._feed, comm, self._state, audits=bool(audit), accept=accept
            )
            self._directory = self._make_directory(directory, optional_whole_number("keep", keep))
            self._trackers = Trackers(loggers, self._directory.path if self._directory else None)
            self._require_agreement(bool(audit))
        self._shows_progress = progress
        self._resources: ExitStack | None = None
        self._was_entered = False
        self._metrics: MetricsFile | None = None
        self._progress: ProgressDisplay | None = None
        self._finished_steps = self._saved_step = self._exchanges_before_step = 0
        self._open_step: Step | None = None

    @property
    def audits(self) -> Mapping[str, str]:
        """For each learner so far: `"passed"`, the likely cause, or `"not audited: ..."`."""
        return MappingProxyType(self._updates.audits)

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

        Every module of `state` is in eval mode meanwhile. The run's limits and `collate` are the
        defaults.
        """
        label = f"`evaluate` in step {self._open_step.number}" if self._open_step else "`evaluate`"
        with self._comm.together(), ExitStack() as stack:
            if self._feed.layout.bitwise and self._resources is None:
                stack.enter_context(repeatable_kernels())
            return self._updates.evaluate(
                dataset, fn, micro_batch, micro_tokens, lengths, collate, label
            )

    def __enter__(self) -> Self:
        if self._was_entered:
            raise InputError("A `Run` can be entered once. Make a new one to go on.")
        self._was_entered = True
        with ExitStack() as stack, self._comm.together():
            stack.enter_context(preserved())
            stack.enter_context(closing(self._feed))
            if self._feed.layout.bitwise:
                stack.enter_context(repeatable_kernels())
            if self._directory:
                stack.enter_context(self._directory.locked())
                self._finished_steps = self._saved_step = self._directory.resume()
                stack.enter_context(preemption.stop_requests(self._comm))
            self._state.copy_from_main(self._comm)
            if self._comm.rank == 0:
                self._open_outputs(stack)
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

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._resources is not None
        try:
            with self._resources:
                if error is not None:
                    self._comm.announce(error)
                    return
                with self._comm.together():
                    self._end_step()
                    self._comm.exchange("the end of the run", None)
                    self._stop_if_asked()
        finally:
            if self._open_step:
                self._open_step._has_ended = True
            self._resources = self._open_step = None

    def _steps(self) -> Iterator[Step]:
        while True:
            with self._comm.together():
                self._end_step()
            if self._finished_steps == self._plan.steps:
                return
            number = self._finished_steps + 1
            samples, is_last = self._feed.step(number).samples, number == self._plan.steps
            step = Step(samples, is_last, bool(self._directory), self._updates.update)
            self._open_step = step
            self._exchanges_before_step = self._comm.exchanges
            self._updates.seed_body(number, 0)
            try:
                yield step
            except GeneratorExit:
                # A `break` looks like an exception from here, so the step is committed later.
                step._at_break = (step._updates, self._versions())
                raise

    def _end_step(self) -> None:
        step, self._open_step = self._open_step, None
        if step is None:
            return
        step._has_ended = True
        if step._at_break and not (step._updates or step._row or step._saves):
            return  # The loop was left before it did anything, so the step is still to come.
        if self._directory and step.is_last and None not in step._saves:
            step._saves.append(None)
        if step._saves or self._comm.exchanges == self._exchanges_before_step:
            saves = f"`save` of {step._saves} in" if step._saves else "the end of"
            self._comm.exchange(f"{saves} step {step.number}", None)
        self._feed.release(step.number)
        self._finished_steps = step.number
        if self._comm.rank == 0:
            self._report(step)
        if step._saves:
            self._refuse_changes_after_break(step)
            self._save(step._saves)
        self._stop_if_asked()

    def _report(self, step: Step) -> None:
        if step._row:
            if self._metrics:
                self._metrics.write(step.number, step._row)
            self._trackers.log(step.number, step._row)
        if self._progress:
            indices, lengths = step._samples.indices, step._samples.lengths
            amount = len(indices) if lengths is None else int(lengths.sum())
            self._progress.advance(step.number, step._loss, amount)

    def _refuse_changes_after_break(self, step: Step) -> None:
        updates, versions = step._at_break or (None, None)
        if updates == step._updates and versions != self._versions():
            raise InputError(
                f"The weights were changed after `break`, so they are no longer those of step "
                f"{step.number}, and were not saved. Move that code below the `with` block."
            )

    def _save(self, names: list[str | None]) -> None:
        assert self._directory is not None
        if self._metrics:
            self._metrics.sync()
        self._directory.save(self._finished_steps, names, self._updates.audits)
        self._saved_step = self._finished_steps

    def _stop_if_asked(self) -> None:
        if number := self._comm.agreed_signal:
            if self._saved_step < self._finished_steps:
                self._save([None])
            if self._comm.rank == 0:
                say(f"stopped and saved at step {self._finished_steps}; run again to go on")
            raise preemption.stop(number)

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._state.parameters()]

    def _open_outputs(self, stack: ExitStack) -> None:
        done, total = self._finished_steps, self._plan.steps
        if self._directory:
            path = self._directory.path
            if done == total:
                say(f"{path} has already finished all {total} steps; its last state is loaded")
                return
            if done:
                say(f"resuming {path} after step {done} of {total}")
            self._metrics = stack.enter_context(closing(MetricsFile(path, done)))
        self._trackers.start(done + 1)
        stack.callback(self._trackers.close)
        if self._shows_progress:
            unit = "samples" if self._plan.lengths is None else "tokens"
            self._progress = stack.enter_context(closing(ProgressDisplay(done, total, unit)))

    def _make_directory(self, directory: Any, keep: int | None) -> RunDirectory | None:
        if directory is None:
            if keep is not None:
                raise InputError("`keep` counts checkpoints, but there is no `directory` for them.")
            return None
        if not isinstance(directory, str | os.PathLike) or "://" in str(directory):
            raise InputError(f"`directory` is {directory!r}. Pass a path on a mounted file system.")
        path = Path(directory).expanduser().absolute()
        bits = what_bits_depend_on(self._plan, self._state, self._feed.layout)
        return RunDirectory(path, self._comm, self._plan, self._state, bits, keep)

    def _require_agreement(self, audit: bool) -> None:
        plan, layout = self._plan, self._feed.layout
        own = {f"the plan's {name}": value for name, value in membership(plan).items()} | {
            "the plan's steps": plan.steps,
            "the plan's lengths": digest(plan.lengths),
            "`micro_batch`": layout.micro_batch,
            "`micro_tokens`": layout.micro_tokens,
            "`bitwise`": layout.bitwise,
            "`audit`": audit,
            "having a `directory`": bool(self._directory),
            "the kind of device": self._feed.device.type,
            **self._state.outline(),
        }
        fix = "Give every rank the same plan, model and settings; none may depend on the rank."
        self._comm.require_same("`Run`", own, fix)


def _require_matching(plan: Any, dataset: Any) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"`Run` takes a `Plan` first, but got a {type(plan).__name__}.")
    if (size := dataset_size(dataset)) != spec_of(plan).size:
        raise InputError(
            f"The dataset has {size:,} samples, but the plan was made for {spec_of(plan).size:,}. "
            "Use `Plan(len(dataset), ...)`, with the whole dataset on every rank."
        )
