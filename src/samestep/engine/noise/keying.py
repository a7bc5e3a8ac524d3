"""The engine's side of keyed noise: when to learn rules, and when a draw stops the run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.nn.modules.dropout import _DropoutNd

from samestep.data.planned import PlannedStep
from samestep.distributed.communicator import Communicator
from samestep.engine.audit.groups import fixed_statistics
from samestep.engine.audit.state import IteratorUsed, State
from samestep.engine.external_parameters import ExternalParameters
from samestep.engine.findings import (
    COUPLED,
    MIXING,
    PASSED,
    UNDECIDED,
    UNTIED,
    Finding,
    Findings,
)
from samestep.engine.job import Job
from samestep.engine.noise.candidates import Candidates
from samestep.engine.noise.lesson import Lesson
from samestep.engine.noise.trials import Trials
from samestep.engine.side_effects import SideEffects
from samestep.errors import code_of, definition_of
from samestep.modules.wrappers import Modules
from samestep.noise import compat, fused, kernels
from samestep.noise.report import Report, merged
from samestep.noise.rules import Rule, Rules, Site, Tie, kernel_site
from samestep.noise.stack import module_keys
from samestep.rng.generators import preserved

_MOST_LESSONS = 3
"""For one draw in one step."""
_UNKEYED = nullcontext()
_CHANGING = Rule(
    Tie.NONE,
    problem="its shape, or how often it is made, follows the whole batch; or its samples are "
    "packed, and their `lengths` are not exact",
)


class Keying:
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
        self._step: PlannedStep | None = None
        self._modules: Modules | None = None
        self._keys: dict[int, int] = {}
        self._codes: set[Any] = set()
        self._wanted: Report | None = None
        self._reports: list[Report] = []
        self._is_thorough = False
        self._lessons = Counter[Site | int]()
        self._faint: set[Site] = set()
        self._looked_at = 0
        """The number of the last step that had a lesson."""

    def begin_step(self, job: Job, *, thorough: bool) -> None:
        step = job.step
        self._step = step if isinstance(step, PlannedStep) and step.feed.keys_by_sample else None
        self._wanted, self._reports = None, []
        self._lessons.clear()
        if self._step is not None:
            kernels.install()
            self._is_thorough = thorough
            if job.modules is not self._modules:
                self._modules, self._keys = job.modules, module_keys(job.modules.all)

    def end_step(self) -> None:
        self._step = None

    def drawing(self, job: Job) -> AbstractContextManager[Any]:
        """Wraps the forward and backward pass of the latest micro-batch."""
        if (draws := job.step.draws) is None:
            return _UNKEYED
        draws.modules = self._keys
        return draws

    def end_micro_batch(self) -> None:
        step = self._step
        # The look at the generators shows in a tiny model's step, so it is not made in each.
        if (
            step
            and step.draws
            and (own := step.draws.report(looks_at_generators=self._is_thorough))
        ):
            self._reports.append(own)

    def report(self) -> Report | None:
        """Of the pass that has just ended on this rank."""
        if self._step is None:
            return None
        reports, self._reports = (
            self._reports + self._step.feed.collate_reports(self._step.number),
            [],
        )
        return merged(reports) if reports else None

    def is_surprised(self, job: Job, reports: Sequence[Report | None]) -> bool:
        """Whether the pass made draws that had no rule, and must be redone once they have."""
        if not any(reports):
            return False
        whole = merged(filter(None, reports))
        for line, rule in whole.untied.items():
            self._findings.add(_finding(line, rule))
        if job.step.is_cut:
            self._findings.stop_on_fault(job.title)
        self._wanted = whole if whole.surprises or whole.entries else None
        return self._wanted is not None

    def learn_if_due(self, job: Job, *, saw_noise: bool) -> None:
        """Where noise is likely, before the first pass, which would otherwise be made twice."""
        if (step := self._step) is None:
            return
        rules, wanted, self._wanted = step.feed.source.rules, self._wanted, None
        if (code := code_of(job.function)) not in self._codes:
            self._codes.add(code)
            has_dropout = any(m.training and m.p for m in job.modules.of_type(_DropoutNd))
            if saw_noise or has_dropout or rules.by_site:
                wanted = wanted or Report()
        is_due = step.number > self._looked_at and step.number & (step.number - 1) == 0
        again = self._faint if is_due else set()
        if wanted is None and not again:
            return
        wanted, self._looked_at = wanted or Report(), step.number
        self._give_up_on_repeats(job, rules, wanted)
        fused.install(job.modules.device)
        with preserved(), step.auditing():
            own = self._learn(job, step, rules, wanted, again)
        learned, doubt, faint = self._comm.exchange(f"the noise of {step.label}", own)[0]
        self._faint = (self._faint - again) | faint
        step.take_rules(learned)
        if doubt and learned.by_site and self._findings.outcome == PASSED:
            self._findings.add(_doubt(doubt))

    def _give_up_on_repeats(self, job: Job, rules: Rules, wanted: Report) -> None:
        self._lessons.update([*wanted.surprises, *wanted.entries])
        for site in [site for site in wanted.surprises if self._lessons[site] >= _MOST_LESSONS]:
            rules.by_site[site] = _CHANGING._replace(line=definition_of(job.function))
            del wanted.surprises[site]
        if any(self._lessons[entry] == 2 for entry in wanted.entries):
            compat.forget_compiled_code()  # It was compiled outside the run, with its own draws.

    def _learn(
        self, job: Job, step: PlannedStep, rules: Rules, wanted: Report, faint: set[Site]
    ) -> tuple[Rules, str | None, set[Site]]:
        state = State(job, job.function, step.feed.source, self._side_effects.writes(job.modules))
        rows = max(
            len(piece.positions) for share in step.feed.step(step.number).shares for piece in share
        )
        with state.prepared(), fixed_statistics(state.modules, is_grouped=job.is_grouped):
            arguments = self._comm, job, step, Candidates(step), state, self._external
            lesson = Lesson(Trials(*arguments, modules=self._keys), rules, wanted, rows, faint)
            try:
                lesson.learn(
                    kernel_site(step.update),
                    definition_of(job.function),
                    audit=self._findings.outcome,
                )
            except IteratorUsed as used:
                lesson.give_up(f"trying it out would use up {used.args[0]}")
        for entry in wanted.entries:
            if self._lessons[entry] >= _MOST_LESSONS:
                lesson.rules.compiled[entry] = None
        return lesson.rules, lesson.doubt, lesson.faint


def _finding(line: str, rule: Rule) -> Finding:
    if rule.mixes:
        return Finding(
            COUPLED,
            f"its samples are coupled ({line}): a random draw pairs or shuffles the samples of a "
            f"micro-batch, so the run would depend on the layout. {MIXING}",
        )
    return Finding(
        UNTIED,
        f"a random draw ({line}) cannot be tied to samples, so the noise would depend on the "
        f"layout: {rule.problem}. Draw it in the dataset, or from torch with one axis for the "
        'samples. To put up with other noise on each layout, pass `noise="micro_batch"`.',
    )


def _doubt(reason: str) -> Finding:
    return Finding(
        UNDECIDED + reason,
        f"the audit could not prove that its noise is tied to samples: {reason.rstrip('.')}. "
        "Compare a few steps at two micro-batch sizes yourself; `audit=False` silences this.",
    )
