"""Everything that is known about one layout, set beside the reference."""

from dataclasses import dataclass, field

from ..layouts import TrialLayout
from ..recording import Recording
from .epochs import Epoch, find_epochs
from .evaluations import Evaluation, find_evaluations
from .gradients import Account, Comparison, Tolerance, account, compare_step, measure_tolerance
from .timeline import RecordedRun, RecordedStep, choose_identity


@dataclass
class Trial:
    """The recordings of one layout."""

    own: Recording
    """With the samples that the script chose."""
    fed: Recording | None = None
    """With the reference's samples, where those were others."""
    free: Recording | None = None
    """With no weights restored, to see how rounding grows."""
    trouble: str | None = None
    """Why it could not be fed the reference's samples."""


@dataclass(eq=False)
class Study:
    trial: Trial
    own: RecordedRun
    run: RecordedRun
    """The run whose gradients and logs are compared: the fed one if there is one."""
    epochs: list[Epoch]
    evaluations: list[Evaluation]
    tolerance: Tolerance
    accounts: dict[RecordedStep, Account]
    """For the steps of both runs."""
    comparisons: list[Comparison] = field(default_factory=list)
    against: "Study | None" = None
    """The reference; None for the reference itself."""

    @property
    def layout(self) -> TrialLayout:
        return self.own.layout


def study_all(trials: list[Trial]) -> list[Study]:
    pairs = [(own := RecordedRun(t.own), RecordedRun(t.fed) if t.fed else own) for t in trials]
    runs = list(dict.fromkeys(run for pair in pairs for run in pair))
    choose_identity(runs)
    epochs = find_epochs(runs)
    tolerance = measure_tolerance(runs[0])
    studies = []
    for trial, (own, run) in zip(trials, pairs, strict=True):
        steps = dict.fromkeys((*own.all_steps, *run.all_steps))
        accounts = {step: account(step, tolerance) for step in steps}
        evaluations = find_evaluations(own)
        studies.append(Study(trial, own, run, epochs[own], evaluations, tolerance, accounts))
    reference = studies[0]
    for study in studies[1:]:
        study.against = reference
        for step in study.run.all_steps:
            if twin := reference.run.step(step.optimizer, step.number):
                samples = study.run.samples(step)
                same = bool(samples) and samples == reference.run.samples(twin)
                ours, theirs = study.accounts[step], reference.accounts[twin]
                study.comparisons.append(compare_step(ours, theirs, same, tolerance))
    return studies
