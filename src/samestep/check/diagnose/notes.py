"""Differences that are noise around the same expectation."""

import math

from ..compare.gradients import finite, norm
from ..compare.timeline import RecordedRun
from ..events import Draw, Start
from .case import Case
from .data import same_updates


def add_notes(case: Case) -> None:
    _data_order(case)
    _random_noise(case)
    _unseeded(case)
    _devices(case)
    _rounding(case)


def _data_order(case: Case) -> None:
    study, reference = case.study, case.study.against
    if reference is None or same_updates(study) or case.has("batch-size", "data-coverage"):
        return
    for step, twin in zip(study.own.steps, reference.own.steps, strict=False):
        ours, theirs = (
            [index for d in s.deliveries for index in d.indices or ()] for s in (step, twin)
        )
        same_indices = bool(ours) and sorted(ours) == sorted(theirs)
        a, b = study.own.samples(step), reference.own.samples(twin)
        if a != b and a.total() == b.total() and not same_indices:
            shared = len(set(ours) & set(theirs)) if ours and theirs else (a & b).total()
            evidence = (
                f"Left to itself, update {step.number} shares {shared} of its {a.total()} samples "
                f"with that of {reference.layout}."
            )
            case.report("data-order", step.number, None, evidence)
            return


def _random_noise(case: Case) -> None:
    run = case.study.own
    draws = run.events(Draw)
    sources = dict.fromkeys(
        "dropout" if d.kind == "dropout" else "noise in the step" for d in draws
    )
    if any(delivery.draws for delivery in run.trained):
        sources["augmentation"] = None
    if sources and case.study.against is not None:
        evidence = (
            f"The script draws random numbers for {' and '.join(sources)}. Which sample gets "
            "which depends on the layout."
        )
        case.report("random-noise", None, draws[0].where if draws else None, evidence)


def _unseeded(case: Case) -> None:
    study = case.study
    facts = [fact for fact in study.own.facts("unseeded") if fact.rank == 0]
    if facts and study.against is None:
        evidence = "Parameters are created before any call of torch.manual_seed."
        case.report("unseeded", None, facts[0].where, evidence)
    elif study.against is not None and not facts:
        ours, theirs = (s.own.events(Start, 0)[:1] for s in (study, study.against))
        for a, b in zip(ours, theirs, strict=False):
            if a.optimizer == b.optimizer and norm(a.weights - b.weights) > 1e-4 * norm(b.weights):
                evidence = f"The initial weights are not those of {study.against.layout}."
                case.report("unseeded", None, None, evidence)


def _devices(case: Case) -> None:
    run = case.study.own
    for fact in run.facts("data-parallel")[:1]:
        evidence = (
            f"nn.DataParallel splits each micro-batch across the visible GPUs ({fact.value} "
            "here), which these layouts do not vary. Each GPU takes its own BatchNorm statistics, "
            "and only the first one's running statistics survive; a loss computed inside the "
            "model comes back as one mean per GPU, and averaging those is a mean of means."
        )
        case.report("data-parallel", None, fact.where, evidence)
    if facts := run.facts("precision"):
        settings = ", ".join(dict.fromkeys(fact.value for fact in facts))
        evidence = f"The script uses {settings}, so another kind of GPU computes other numbers."
        case.report("device-precision", None, None, evidence)


def _rounding(case: Case) -> None:
    study = case.study
    compared = [c for c in study.comparisons if c.comparable]
    if not compared or any(finding.severity == "fault" for finding in case.findings):
        return
    differences = [c.difference for c in compared if c.agrees]
    if 2 * len(differences) <= len(compared):
        return
    how = "measured" if study.tolerance.measured else "estimated from the dtype"
    evidence = (
        f"In {len(differences)} of {len(compared)} updates the gradients agree to within "
        f"{max(differences):.1e} of their size. Rounding alone moves one by "
        f"{study.tolerance.floor:.1e} ({how})."
    )
    if odd := [c for c in compared if not c.agrees and not c.noisy]:
        evidence += (
            f" Update {odd[0].step.number} differs by {odd[0].difference:.1e}, as can happen when "
            "rounding puts an activation on the other side of a ReLU."
        )
    case.report("rounding", None, None, evidence + _growth(case))


def _growth(case: Case) -> str:
    study = case.study
    if study.trial.free is None or study.against is None:
        return ""
    held = [int(fact.value) for fact in study.against.run.facts("weights-held")]
    pairs = zip(RecordedRun(study.trial.free).steps, study.against.run.steps, strict=False)
    agreed = {c.step.number for c in study.comparisons if c.agrees}
    gaps: list[tuple[int, float]] = []
    for step, twin in pairs:
        if step.number not in agreed or step.number > min(held, default=step.number):
            break
        gap = step.first.weights - twin.first.weights
        if finite(gap) and gap.any():
            gaps.append((step.number, norm(gap) / norm(twin.first.weights)))
    if len(gaps) < 2:
        return ""
    (first, start), (last, end) = gaps[0], gaps[-1]
    rate = math.exp(math.log(end / start) / (last - first))
    return (
        f" Left to train, the weights are {start:.1e} apart after update {first} and {end:.1e} "
        f"after update {last}: {rate:.2f} times as far per update."
    )
