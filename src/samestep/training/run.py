"""`Run`: checks its arguments, and makes the parts of one training run."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, Literal, Self

from samestep.arguments import Limit, optional_seconds, optional_whole_number, whole_number
from samestep.data.history import History, checked_noise
from samestep.data.plan import Plan, digest, membership, spec_of
from samestep.data.prefetch import Workers
from samestep.data.source import Collate, Source, dataset_size
from samestep.data.streams.reader import Reader
from samestep.data.streams.stream import is_stream
from samestep.distributed.communicator import current_communicator
from samestep.engine.layout import Limits, make_feed
from samestep.errors import InputError
from samestep.lineage import Lineage
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.modules.mesh import data_parallel
from samestep.training.bitwise import refuse_unrepeatable, repeatable_kernels, what_bits_depend_on
from samestep.training.directory import RunDirectory
from samestep.training.loop import Loop
from samestep.training.outputs import Outputs
from samestep.training.recording import Recording
from samestep.training.state import State
from samestep.training.step import Step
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
            replicas = data_parallel(comm, modules, mesh)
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
            lineage = Lineage(config, _checked_path("resume_from", resume_from))
            lineage.leave_out_ranks(comm)
            self._directory = self._make_directory(
                path, optional_whole_number("keep", keep), lineage
            )
            self._config = lineage.config
            outputs = Outputs(path, loggers, self._config, progress)
            self._recording = recording = (
                Recording(path, comm, self._feed, self._state, self._config) if path else None
            )
            self._require_agreement(bool(audit))
        self._loop = Loop(
            comm,
            replicas,
            self._feed,
            self._state,
            self._updates,
            outputs,
            self._directory,
            recording,
        )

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
        if step := self._loop.open_step:
            label, step.has_exchanged = f"`evaluate` in step {step.number}", True
        with self._comm.together(), ExitStack() as stack:
            if self._feed.layout.bitwise and not self._loop.is_open:
                stack.enter_context(repeatable_kernels())
            if self._recording:
                stack.enter_context(self._recording.evaluating(step))
            return self._updates.evaluate(
                dataset, fn, micro_batch, micro_tokens, lengths, collate, label
            )

    def log(self, **groups: Any) -> None:
        """`step.log` outside the loop: for step 0 before it, and for the last step after it.

        A run that resumes keeps what it logged before its first step, and passes over the same
        call, which now sees trained weights.
        """
        self._loop.log(groups)

    def wait_for_save(self) -> None:
        """Return once the checkpoints of earlier steps are in place. Any rank may call alone."""
        self._loop.wait_for_save()

    def __enter__(self) -> Self:
        self._loop.open()
        return self

    def __iter__(self) -> Iterator[Step]:
        if not self._loop.is_open:
            raise InputError(
                "A run must be opened, so that it can resume and save: "
                "`with Run(...) as run:` and then `for step in run:`."
            )
        return self._loop.steps()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._loop.close(kind, error, traceback)

    def _make_directory(
        self, path: Path | None, keep: int | None, lineage: Lineage
    ) -> RunDirectory | None:
        if path is None:
            if lineage.is_branch:
                raise InputError("`resume_from` begins a new run, which needs a `directory` too.")
            if keep is not None:
                raise InputError("`keep` counts checkpoints, but there is no `directory` for them.")
            return None
        bits = what_bits_depend_on(self._plan, self._state, self._feed.layout)
        return RunDirectory(path, self._comm, self._feed, self._state, bits, keep, lineage)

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
        if self._config:
            fix += " Leave out of `config` what is no part of the experiment."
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
