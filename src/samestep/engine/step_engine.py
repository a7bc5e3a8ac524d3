"""One step, from top to bottom. `Run`, `backward`, `evaluate` and the adapters all come here."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from samestep.data.planned import PlannedStep
from samestep.data.step_input import StepInput
from samestep.devices.accelerator import empty_cache
from samestep.distributed.communicator import Communicator
from samestep.engine.attempt import Attempt, Expectations, Outcome, Stage, next_attempt
from samestep.engine.audit.auditor import Auditor
from samestep.engine.audit.groups import GroupAuditor
from samestep.engine.compat import require_known_torch
from samestep.engine.external_parameters import ExternalParameters
from samestep.engine.findings import NO_OPTIMIZER, Findings
from samestep.engine.gradients import Gradients
from samestep.engine.guards import Guards
from samestep.engine.hooks import GradientHooks
from samestep.engine.job import Job
from samestep.engine.joint import Encoding, SendingBack, combined
from samestep.engine.loss_scale import LossScale, ScalerScale
from samestep.engine.messages import Readings, Report, share_numbers
from samestep.engine.noise.keying import Keying
from samestep.engine.norm.grouped import Grouped
from samestep.engine.norm.layers import unsynchronised
from samestep.engine.norm.split import Call
from samestep.engine.norm.ungrouped import Ungrouped
from samestep.engine.overlap import Schedule
from samestep.engine.passes import (
    Counts,
    Evaluating,
    Pass,
    require_denominators,
)
from samestep.engine.side_effects import SideEffects
from samestep.engine.stages import first_attempt, pass_for
from samestep.engine.step_gradient import StepGradient, explain_no_update, finished
from samestep.engine.unfrozen import Unfrozen
from samestep.errors import InputError, is_out_of_memory, raised_on_all_ranks, warn
from samestep.losses.terms import Joint, Loss, require_loss
from samestep.losses.totals import Result, TermRecorder, Totals
from samestep.modules.collectives import NoCollectives
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules

_COMBINE_ORDINAL = -1
_NOTHING = nullcontext()
_VOID = Outcome(is_void=True)

_BatchNorm = Grouped | Ungrouped | None


@dataclass(kw_only=True)
class Settings:
    name: str = ""
    """Tells this engine from others that the ranks use in turn."""
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    on_nonfinite: Literal["raise", "skip", "keep"] | str = "raise"
    """With "keep", such a gradient is left for the caller to judge."""
    bitwise: bool = False
    audits: bool = False
    audits_uncut: bool = False
    """Whether to audit also while no step is cut, only to record the outcome."""
    accept: Collection[str] = ()
    searches_every_step: bool = False
    """Whether to look for parameters outside the modules always, and not only now and then."""


class StepEngine:
    """One for each learner, fit or evaluation. Every rank must make the same calls."""

    def __init__(
        self, comm: Communicator, settings: Settings, expected: Expectations | None = None
    ) -> None:
        require_known_torch()
        self._comm = comm
        self._settings = settings
        self._expected = expected or Expectations()
        self.findings = Findings(settings.accept, is_main=comm.is_main)
        self.external = ExternalParameters()
        self.side_effects = SideEffects(comm, self.findings, bitwise=settings.bitwise)
        self._auditor = Auditor(comm, self.findings, self.side_effects, self.external)
        self._keying = Keying(comm, self.findings, self.side_effects, self.external)
        self._group_auditor = GroupAuditor(comm, self.findings, self.side_effects, self.external)
        self._guards = Guards(comm, settings.accept)
        self._schedule = Schedule(settings.name)
        self._proven_calls: set[Call] | None = None
        self.steps = 0
        """How many gradients it has made, with the one in hand."""

    def gradient(
        self,
        step: StepInput,
        loss: Loss,
        modules: Modules,
        parameters: Sequence[Tensor],
        *,
        counts: Counts | None = None,
        loss_scale: LossScale | ScalerScale | None = None,
        clip_norm: Callable[[Job], float | None] | None = None,
        owners: Sequence[Any] = (),
        is_trial: bool = False,
        rider: Callable[[], Any] | None = None,
        unfrozen: Unfrozen | None = None,
    ) -> StepGradient:
        """Leave the whole step's gradient in `.grad`, or None if no update is to be made.

        `modules` are all that the loss may run, and `owners` other objects that it may change.
        `clip_norm` is asked after the passes, in which a framework's user may set it. A line
        search's trial may be infinite. The caller steps the optimizer.

        `rider` is called after each training pass, and what it gives travels with the pass's
        numbers. That spares the caller a message of its own. `unfrozen` has begun this step.
        """
        self._comm.job.device = modules.device
        job = Job(step, loss, modules, parameters, self._settings.autocast, counts, owners)
        job.rider = rider
        job.without_optimizer = None if NO_OPTIMIZER in self._settings.accept else unfrozen
        is_synced = job.is_grouped and modules.of_type(nn.SyncBatchNorm)
        with unsynchronised() if is_synced else _NOTHING, self._transaction(job) as start:
            attempt = first_attempt(job, self._expected, loss_scale, bitwise=self._settings.bitwise)
            while retry := next_attempt(attempt, outcome := self._run(job, attempt, start)):
                job.clear_gradients()
                start.restore()
                if outcome.is_void:
                    self._audit(job)
                attempt = retry
            gradient = self._finish(job, attempt, outcome, loss_scale, clip_norm)
            keeps = is_trial or self._settings.on_nonfinite == "keep"
            if gradient.is_empty or not (gradient.applies or keeps):
                job.clear_gradients()
                start.restore()
                if not keeps:
                    skips = self._settings.on_nonfinite == "skip"
                    explain_no_update(job, gradient, skips=skips, warns=self._comm.is_main)
        return gradient

    def evaluate(
        self,
        groups: Iterable[StepInput],
        fn: Loss,
        modules: Modules,
        call: Callable[..., Any] = operator.call,
    ) -> Result:
        """The terms of `fn`, run through `call`, over all groups. A `Joint` combines each."""
        require_loss(fn)
        comm, recorder, label = self._comm, TermRecorder(), ""
        comm.job.device = modules.device
        experts = self._guards.balancing(modules, None)
        with modules.unsynced(), self._guards.splits(modules), experts, torch.no_grad():
            for group in groups:
                job, label = Job(group, fn, modules, [], self._settings.autocast), group.label
                work = (
                    Encoding(fn, comm, group.combine_key, modules.device)
                    if isinstance(fn, Joint)
                    else Evaluating(fn)
                )
                work.function = partial(call, work.function)
                start = self.side_effects.begin_step(job, thorough=not self.steps)
                self.steps += 1
                while (failed := self._visit(job, work, start, None)) is not None:
                    group.shrink(failed)  # It goes on from there, with no word to other ranks.
                    empty_cache()
                reports = self._settle(job, work, start)
                found = work.conclude(reports)
                if not isinstance(fn, Joint):
                    return cast(Totals, found).result()
                with job.autocast():
                    call(combined, fn, found, comm, recorder)
        return Totals(comm.exchange(f"the end of {label}", recorder.read())).result()

    def release(self) -> None:
        """Let go of the modules until the next step."""
        self.side_effects.release()

    @contextmanager
    def _transaction(self, job: Job) -> Iterator[Snapshot]:
        """Audit, and save what the passes may change. An error undoes them."""
        self.steps += 1
        thorough, is_first = self._is_thorough, self.steps == 1
        searches = (thorough or self._settings.searches_every_step) and not job.modules.sharded
        others = {p: p.grad for p in job.untrained()}
        start, job.hooks = None, GradientHooks(job.parameters)
        try:
            self.external.begin([*job.parameters, *job.frozen, *others] if searches else None)
            for parameter in others:
                parameter.grad = None
            job.clear_gradients()
            with (
                self._comm.together(),
                job.modules.unsynced(),
                self._guards.splits(job.modules),
                self._guards.balancing(job.modules, job.step),
                self._guards.rotary(job.modules, job.step),
                torch.set_grad_enabled(True),
            ):
                if thorough:
                    self.side_effects.compare_ranks(job, is_first=is_first)
                self._keying.begin_step(job, thorough=thorough)
                if job.is_grouped:
                    self._audit_groups(job)
                self._audit(job)
                with self.side_effects.begin_step(
                    job, thorough=thorough, is_first=is_first, trains=True
                ) as start:
                    yield start
        except BaseException:
            self.steps -= 1  # A rank that failed earlier has not counted it.
            job.clear_gradients()
            if start is not None:
                start.restore()
            raise
        finally:
            self.external.end()
            self._keying.end_step()
            job.hooks.give_back()
            for parameter, gradient in others.items():
                parameter.grad = gradient

    def _audit(self, job: Job) -> None:
        is_cut = job.step.is_cut
        if self._settings.audits and (is_cut or self._settings.audits_uncut):
            self._auditor.audit_if_due(job)
        if is_cut:
            self.findings.stop_on_fault(job.title)
        self._keying.learn_if_due(job, saw_noise=self._auditor.saw_noise)

    def _audit_groups(self, job: Job) -> None:
        """A micro-batch holds several of BatchNorm's groups only where that is proven right."""
        step = cast(PlannedStep, job.step)
        if self._settings.audits:
            self._proven_calls = self._group_auditor.proven_calls(job, step)
        if self._proven_calls is None and not step.feed.layout.groups_apart:
            step.keep_groups_apart()

    def _batch_norm_for(self, job: Job, *, trains: bool) -> _BatchNorm:
        if job.is_grouped:
            step = cast(PlannedStep, job.step)
            return Grouped(step, job.modules, self._proven_calls, trains=trains)
        modules, bitwise = job.modules, self._settings.bitwise
        if more := self._auditor.with_other_layers:
            modules = Modules([*modules.roots, *more.roots])
        if modules.has_batch_norm:
            return Ungrouped(job, modules, self.findings, self._comm.size, bitwise=bitwise)
        return None

    def _run(self, job: Job, attempt: Attempt, start: Snapshot) -> Outcome:
        """One pass over this rank's micro-batches, and the exchange that ends it."""
        work = pass_for(job, attempt, self._expected, self._comm)
        trains = attempt.stage is Stage.TRAIN
        job.gradients = self._new_gradients(job, trains=trains)
        # `counts` does not run the model.
        batch_norm = (
            None if attempt.stage is Stage.DECLARE else self._batch_norm_for(job, trains=trains)
        )
        if trains:
            failed = self._accumulate(job, work, attempt, start, batch_norm)
        else:
            # Autograd stays on to count, for losses that use it, such as a gradient penalty. FSDP
            # would then wait for a backward pass.
            with torch.set_grad_enabled(attempt.stage is Stage.COUNT and not job.modules.sharded):
                failed = self._visit(job, work, start, None, batch_norm)
        side_effects = self.side_effects.report(start) if trains else None
        readings = self._readings(work, start, batch_norm) if trains else None
        own = Report(
            failed,
            None if trains else work.report(),
            job.gradients.reducer.report() if trains else None,
            side_effects,
            len(job.parameters),
            job.unfrozen(),
            job.without_optimizer.reached(job.gradients)
            if job.without_optimizer and trains
            else [],
            self._keying.report(),
            batch_norm.report() if batch_norm else None,
            # A device is waited for once, after the reduction; a CPU's numbers can ride along now.
            readings.whole(job, work) if readings and job.is_on_cpu else None,
        )
        reports = Report(*zip(*self._comm.exchange(job.step.label, own), strict=True))
        if self._has_changed(job, reports) or self._has_new_noise(job, reports.noise):
            return _VOID
        if batch_norm and not batch_norm.settle(reports.batch_norm):
            return _VOID
        if readings is None:
            return Outcome(found=work.conclude(list(reports.work)))
        if self.side_effects.should_repeat(job, reports.side_effects):
            self._repeat(job, work, start)
            return _VOID
        return self._add_up(job, work, start, batch_norm, readings, reports)

    def _new_gradients(self, job: Job, *, trains: bool) -> Gradients:
        return Gradients(
            self._comm,
            job.modules,
            job.parameters,
            is_cut=job.step.is_cut,
            bitwise=self._settings.bitwise,
            schedule=self._schedule if trains and not job.syncs_batch_norm else None,
        )

    def _accumulate(
        self, job: Job, work: Pass, attempt: Attempt, start: Snapshot, batch_norm: _BatchNorm
    ) -> int | None:
        """`_visit`, with a backward pass for each micro-batch."""
        with job.gradients.reducer.collecting():
            if isinstance(work, SendingBack):
                self._combine(job, work, attempt)
            failed = self._visit(job, work, start, job.gradients, batch_norm)
        if failed is not None:
            job.clear_gradients()  # Buckets that are still due need the memory.
        return failed

    def _add_up(
        self,
        job: Job,
        work: Pass,
        start: Snapshot,
        batch_norm: _BatchNorm,
        readings: Readings,
        reports: Report,
    ) -> Outcome:
        """Join the ranks' gradients, terms and buffers, after a training pass that stands."""
        job.gradients.reducer.reduce(reports.usage)
        if job.without_optimizer:
            job.without_optimizer.refuse(
                job.title, job.modules, job.gradients, reports.without_optimizer
            )
        norms = job.gradients.norms(work.recorder.reader)
        if job.is_on_cpu:
            answers, shares = reports.readings, norms
        else:
            answers, shares = share_numbers(self._comm, job, readings.whole(job, work), norms)
        terms, seen, statistics, riders = zip(*answers, strict=True)
        if self.side_effects.has_missed(job, seen):
            return _VOID
        if isinstance(batch_norm, Grouped):
            batch_norm.join(statistics)
        self.side_effects.settle(job, start, reports.side_effects, seen)
        totals = Totals(terms)
        if (loss := totals.terms.get("loss")) is None:
            raise raised_on_all_ranks(
                InputError("No rank passed a micro-batch. Pass at least one in all.")
            )
        if not norms and not loss.is_empty:
            warn(
                "The loss reached none of the parameters being trained, so nothing was learned. "
                "Check for `detach()`, `no_grad`, or an optimizer made for another model."
            )
        is_void = self._auditor.has_missed(job, loss.keys)
        return Outcome(is_void, None, totals, math.hypot(*shares), riders)

    def _readings(self, work: Pass, start: Snapshot, batch_norm: _BatchNorm) -> Readings:
        reader = work.recorder.reader
        statistics = batch_norm.readings(reader) if isinstance(batch_norm, Grouped) else None
        return Readings(work.recorder.own, self.side_effects.readings(start, reader), statistics)

    def _visit(
        self,
        job: Job,
        work: Pass,
        start: Snapshot,
        gradients: Gradients | None,
        batch_norm: _BatchNorm = None,
    ) -> int | None:
        """The loop over micro-batches. Returns the ordinal of one that ran out of memory."""
        ordinal, thorough = None, self._is_thorough
        self.side_effects.begin_pass(job)
        if batch_norm:
            batch_norm.begin()
        try:
            with NoCollectives(self._comm.size):
                for micro_batch, batch in job.step.micro_batches():
                    ordinal = micro_batch.ordinal
                    start.buffers.restart_power_iterations()
                    with (
                        self.side_effects.watching(job, micro_batch),
                        batch_norm.watching(micro_batch) if batch_norm else _NOTHING,
                        self._keying.drawing(job),
                    ):
                        if gradients:
                            gradients.hide()
                        with job.autocast(), self._guards.forward(job.modules, thorough=thorough):
                            roots = work.take(micro_batch, work.function(batch))
                        if gradients and roots is not None:
                            self.external.look(roots.tensors)
                            gradients.add(roots.tensors, roots.gradients, micro_batch)
                    self._keying.end_micro_batch()
                    del roots, batch
        except Exception as error:
            if ordinal is None or not is_out_of_memory(error):
                raise
            if job.modules.has_shards or (job.modules.in_lockstep and not job.is_grouped):
                error.add_note(
                    "samestep cannot redo this micro-batch while other ranks wait inside FSDP, "
                    "tensor parallelism or SyncBatchNorm. Set a smaller `micro_batch` or "
                    "`micro_tokens`."
                )
                raise
            return ordinal
        return None

    @property
    def _is_thorough(self) -> bool:
        """The costly checks are made at the steps that are powers of two."""
        return self.steps & (self.steps - 1) == 0

    def _repeat(self, job: Job, work: Pass, start: Snapshot) -> None:
        """A forward pass on top of the last, which stops the run if their writes add up."""
        with torch.set_grad_enabled(not job.modules.sharded):
            self._visit(job, work := Pass(work.function), start, None)
        self._settle(job, work, start)

    def _settle(self, job: Job, work: Pass, start: Snapshot) -> list[Any]:
        """End a pass that has no gradient. Returns each rank's report of its work."""
        written = self.side_effects.report(start)
        seen = self.side_effects.readings(start, work.recorder.reader)
        work.recorder.reader.read()
        answers = self._comm.exchange(job.step.label, (work.report(), written, seen))
        reports, *side_effects = zip(*answers, strict=True)
        self.side_effects.settle(job, start, *side_effects)
        return list(reports)

    def _combine(self, job: Job, work: SendingBack, attempt: Attempt) -> None:
        assert isinstance(job.loss, Joint)
        with job.autocast(), NoCollectives(self._comm.size):
            value = combined(job.loss, work.rows, self._comm, work.recorder)
        if value.requires_grad:
            # One that only `combine` uses keeps its gradient, which is whole on every rank.
            for leaf in self.external.behind([value]):
                leaf.grad = None
            (value * (attempt.loss_scale or 1)).backward()
        job.gradients.take_once(_COMBINE_ORDINAL)

    def _has_changed(self, job: Job, reports: Report) -> bool:
        """Cut smaller if a rank ran out of memory, or train what the loss has unfrozen."""
        for ordinal in reports.out_of_memory:
            if ordinal is not None:
                job.step.shrink(ordinal)
                job.clear_gradients()
                empty_cache()
                return True
        if len(set(reports.parameters)) > 1:
            problem = "The ranks train different numbers of parameters."
            raise raised_on_all_ranks(
                InputError(f"{problem} Freeze and unfreeze the same ones on every rank.")
            )
        unfrozen = set(chain(*reports.unfrozen))
        if unfrozen:
            job.unfreeze(unfrozen)  # Also on a rank with no samples, whose loss never ran.
        return bool(unfrozen)

    def _has_new_noise(self, job: Job, reports: Sequence[Any]) -> bool:
        if not any(reports):
            return False
        # Noise that fits no rule may be the effect of a coupling, which is then the cause to name.
        if any(report and report.untied for report in reports) and self._auditor.looks_again(job):
            return True
        return self._keying.is_surprised(job, reports)

    def _finish(
        self,
        job: Job,
        attempt: Attempt,
        outcome: Outcome,
        scale: LossScale | ScalerScale | None,
        clip_norm: Callable[[Job], float | None] | None,
    ) -> StepGradient:
        """Check what was assumed, then scale and clip the sum."""
        if attempt.known is not None and attempt.first_stage is not Stage.ENCODE:
            require_denominators(job.title, attempt.known, outcome.loss)
        self._expected.learn(attempt, outcome, job.step.size)
        if job.step.is_cut:
            self.findings.warn_once(job.title)
        job.step.end()
        return finished(self._comm, job, attempt, outcome, scale, clip_norm)
