"""The findings on one layout while they are being made."""

from dataclasses import dataclass, field

from ..compare.study import Study
from ..compare.timeline import RecordedStep
from ..events import Collective
from ..findings import Finding


@dataclass
class Case:
    study: Study
    others: list[Study]
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    inherited: set[str] = field(default_factory=set)
    """The reference's own faults, which show up as differences on every other layout."""
    starved: bool = False
    """Whether micro-batches never reach backward, which spoils the count and scale of the rest."""
    duplicated: bool = False
    """Whether ranks or workers supply the same samples, which spoils the count of an epoch."""

    def report(
        self,
        cause: str,
        step: int | None,
        where: str | None,
        evidence: str,
        fix: str,
        ours: str = "",
    ) -> None:
        """`fix` may name only what the script was seen to have. `ours` is samestep's own way."""
        if self.configured_at and where in (step.first.where for step in self.study.own.steps[:1]):
            where = self.configured_at  # The call that starts a trainer has nothing to change.
        if not any((f.cause, f.where) == (cause, where) for f in self.findings):
            fix += f" With samestep: {ours}." if ours and self.framework != "samestep" else ""
            self.findings.append(
                Finding(cause, step, where, evidence, str(self.study.layout), fix=fix)
            )

    def has(self, *causes: str) -> bool:
        """Whether one of these is known, so that its consequences need not be reported."""
        return bool(self.inherited.union(f.cause for f in self.findings).intersection(causes))

    def plot(self, name: str) -> None:
        """Name the logged or printed value that shows the latest finding."""
        self.findings[-1].value = self.findings[-1].value or name

    def skip(self, what: str) -> None:
        self.unchecked.append(what)

    @property
    def vindicated(self) -> bool:
        """Whether a differently cut layout gave the same gradients, so the cut does not matter."""
        study = self.study
        for other in [study] if study.against else self.others:
            compared = [c for c in other.comparisons if c.comparable]
            cut = other.against and other.layout.micro_batch != other.against.layout.micro_batch
            if cut and compared and all(c.agrees for c in compared):
                return True
        return False

    @property
    def matches_reference(self) -> bool:
        """Whether each sample gave the gradient that it gives in one whole batch."""
        study = self.study
        compared = [c for c in study.comparisons if c.comparable]
        whole = study.against is not None and not study.against.run.split
        return whole and bool(compared) and all(c.understood for c in compared)

    @property
    def first_difference(self) -> str:
        found = [c for c in self.study.comparisons if c.comparable and not c.agrees]
        if not found or self.study.against is None:
            return ""
        return (
            f" In step {found[0].step.number} the gradient differs from "
            f"{self.study.against.layout}'s by {found[0].difference:.0%}."
        )

    @property
    def epochs_differ(self) -> bool:
        """Whether a known fault changes the updates in an epoch, and with them every clock."""
        ours, theirs = ends = [
            [epoch.last_step for epoch in study.epochs if epoch.complete]
            for study in (self.study, self.study.against or self.study)
        ]
        if self.has("batch-size", "data-coverage") or self.duplicated:
            return not all(ends) or ours != theirs
        return self.has("tail-window") and ours != theirs

    def agreed(self, step: RecordedStep) -> bool:
        return any(c.step is step and c.agrees for c in self.study.comparisons)

    @property
    def framework(self) -> str:
        return next((fact.value for fact in self.study.own.facts("framework")), "torch")

    @property
    def several_ranks(self) -> bool:
        return self.study.layout.processes > 1

    @property
    def uses_ddp(self) -> bool:
        return any(e.name == "DistributedDataParallel" for e in self.study.own.events(Collective))

    @property
    def uses_scaler(self) -> bool:
        return bool(self.study.own.facts("scaler"))

    @property
    def configured_at(self) -> str | None:
        """The line that made a framework's Trainer, whose arguments are its loop."""
        return next((fact.where for fact in self.study.own.facts("configured")), None)
