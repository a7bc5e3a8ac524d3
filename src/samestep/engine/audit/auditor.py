"""Checks the user's side of the promise: that a sample's loss ignores its micro-batch.

A few samples of the step are computed whole and in pieces, with the noise held still. Every rank
does the same work, as FSDP needs, and takes rank 0's verdict.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from samestep.data.planned import PlannedStep
from samestep.distributed.communicator import Communicator
from samestep.engine.audit.cuts import NO_GRADIENT, compare_cuts
from samestep.engine.audit.effects import Effects, find_effects, find_own_generator
from samestep.engine.audit.groups import fixed_statistics
from samestep.engine.audit.packing import widest_row, with_packing
from samestep.engine.audit.probe import Probe, Trial
from samestep.engine.audit.samples import Rows, Samples
from samestep.engine.audit.state import IteratorUsed, State
from samestep.engine.external_parameters import ExternalParameters
from samestep.engine.findings import Finding, Findings, side_effect, undecided
from samestep.engine.job import Job
from samestep.engine.norm.layers import layers_of
from samestep.engine.side_effects import SideEffects
from samestep.errors import code_of, definition_of, is_out_of_memory
from samestep.losses.matching import Key
from samestep.losses.terms import Joint
from samestep.modules.wrappers import Modules
from samestep.rng.generators import preserved

_MOST_AUDITS, _MOST_RETRIES, _CHOICES_IN_A_STEP = 8, 3, 3
_FIRST_REPEAT, _REPEAT_FACTOR = 16, 4
# Of all that a forward pass allocates, which is well above its peak.
_BYTES_FOR_MANY, _MANY_ROWS = 32 << 20, 256


class _Verdict(NamedTuple):
    effects: Effects
    findings: list[Finding]
    keys: set[Key]
    saw_noise: bool = False
    saw_zero_weight: bool = False


class Auditor:
    """Audits each loss function at first, when it gains a term, and then ever more seldom."""

    def __init__(
        self,
        comm: Communicator,
        findings: Findings,
        side_effects: SideEffects,
        external: ExternalParameters,
    ) -> None:
        self._comm = comm
        self._findings = findings
        self._side_effects = side_effects
        self._external = external
        self._seen: dict[Any, set[Key]] = {}
        """The parts that each audited function has had."""
        self._code: Any = None
        """That of the latest step's function."""
        self._due: set[Any] = set()
        self._due_at: dict[Any, tuple[int, int]] = {}
        """For each function, the step to look again at, and the wait if a part weighed 0."""
        self._widths: dict[Any, int] = {}
        """For each function, the packed rows that it was tried on."""
        self._audited: PlannedStep | None = None
        self.saw_noise = False
        self._audits = self._retries = self._choices = 0
        self.with_other_layers: Modules | None = None
        """The job's modules and those that the loss names, if these have BatchNorm too."""

    def audit_if_due(self, job: Job) -> None:
        step = job.step
        code = self._code = code_of(job.function)
        is_new = (code not in self._seen or code in self._due) and self._audits < _MOST_AUDITS
        if not is_new and not (step.is_cut and code in self._due_at):
            return
        assert isinstance(step, PlannedStep)
        due_at, wait = self._due_at.get(code, (0, 0))
        cut, layout = step.feed.step(step.number), step.feed.layout
        is_wider = cut.is_packed and widest_row(cut, layout) > self._widths.get(code, 0)
        if not (is_new or is_wider) and step.number < due_at:
            return
        if is_wider:
            self._widths[code] = widest_row(cut, layout, has_margin=True)
        self._audited = step
        if len(step.samples()) < 2:
            self._findings.suppose(undecided("a step has one sample"))
            return
        for _ in range(_CHOICES_IN_A_STEP):
            with preserved(), step.auditing():
                own = self._audit(job, step)
            verdict = self._comm.exchange(f"the audit of {step.label}", own)[0]
            effects, findings, keys, self.saw_noise, saw_zero_weight = verdict
            self._choices += 1
            if NO_GRADIENT not in findings:
                break
        self._audits += is_new
        wait = max(1, 2 * wait) if saw_zero_weight else 0
        # A loss may come to couple its samples, as a hinge on a batch's mean does.
        later = step.number + wait if wait else max(_FIRST_REPEAT, _REPEAT_FACTOR * step.number)
        self._due_at[code] = later, wait
        self._seen.setdefault(code, set()).update(keys)
        self._due.discard(code)
        self._side_effects.learn(job.modules, effects.lines, effects.caches)
        is_last = self._retries == _MOST_RETRIES or step.number == step.feed.plan.steps
        for finding in effects.findings + findings:
            if finding == NO_GRADIENT and is_new and not is_last:
                self._findings.suppose(finding)
                self._retries += 1
                self._due.add(code)
            elif is_new or finding.is_fault:
                self._findings.add(finding)

    def looks_again(self, job: Job) -> bool:
        """Whether to audit once more, since a loss that has changed may couple its samples."""
        if self._code not in self._seen or self._audited is job.step or not job.step.is_cut:
            return False
        self._due.add(self._code)
        return self._audits < _MOST_AUDITS

    def has_missed(self, job: Job, keys: Collection[Key]) -> bool:
        """Whether a real pass had a term that the audit has not met, and is to audit now."""
        code, seen = self._code, self._seen.get(self._code)
        if not seen or seen.issuperset(keys) or isinstance(job.loss, Joint) or not job.step.is_cut:
            return False
        seen.update(keys)
        self._due.add(code)
        return self._audits < _MOST_AUDITS

    def _audit(self, job: Job, step: PlannedStep) -> _Verdict:
        function = job.function
        state = State(job, function, step.feed.source, self._side_effects.writes(job.modules))
        effects, findings = Effects([], {}, set()), list[Finding]()
        if len(layers_of(state.modules)) > len(layers_of(job.modules)):
            self.with_other_layers = state.modules
        try:
            with state.prepared(), fixed_statistics(state.modules, is_grouped=job.is_grouped):
                samples = Samples(step, self._choices)
                probe = Probe(self._comm, job, step, samples, state, self._external)
                rows, definition = _first_pass(probe), definition_of(function)
                effects = find_effects(probe, rows, definition)
                findings += find_own_generator(probe, rows)
                found = compare_cuts(probe, rows, definition)
                if step.feed.layout.packing:
                    found = with_packing(probe, rows, found, self._widths[self._code], definition)
                findings += found
                if not any(each.is_fault for each in findings) and not state.modules.has_shards:
                    # A `Joint` promises the memory of one micro-batch.
                    most = samples.limit if isinstance(job.loss, Joint) else len(step.samples())
                    findings += _compare_many(probe, rows, most, definition)
            return _Verdict(effects, findings, probe.keys, probe.saw_noise, probe.saw_zero_weight)
        except IteratorUsed as used:
            return _Verdict(effects, [*findings, side_effect(*used.args)], set())
        except Exception as error:
            if is_out_of_memory(error) and job.modules.has_shards and self._comm.job.size > 1:
                error.add_note("The audit ran out of memory under FSDP. Pass `audit=False`.")
                raise
            reason = f"{type(error).__name__}: {str(error).strip()[:200]}"
            return _Verdict(effects, [*findings, undecided(reason)], set())


def _first_pass(probe: Probe) -> Rows:
    """Find samples that go together. Autocast would blur the comparison, but some need it."""
    choices = probe.samples.choices()
    *earlier, last = [(rows, autocast) for rows in choices for autocast in (False, True)]
    for rows, probe.uses_autocast in earlier:
        try:
            probe.measure(rows, Trial())
            return rows
        except Exception as error:
            if is_out_of_memory(error) and probe.state.modules.has_shards:
                raise
    rows, probe.uses_autocast = last
    probe.measure(rows, Trial())
    return rows


def _compare_many(probe: Probe, rows: Rows, most: int, definition: str) -> list[Finding]:
    """Top-k mining, or an expert's capacity, couples samples only when there are enough."""
    fitting = len(rows) * _BYTES_FOR_MANY // max(1, probe.forward_bytes)
    wanted = min(fitting, most, _MANY_ROWS)
    try:
        if wanted > len(rows) and len(many := probe.samples.extended(wanted)) > len(rows):
            return [f for f in compare_cuts(probe, many, definition, trials=1) if f.is_fault]
    except Exception:
        pass  # These samples may not go together, and the first ones have been judged.
    return []
