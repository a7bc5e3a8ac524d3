"""Notes on what is random: the order of the data, noise in the step, and the first weights."""

from ...compare.feed import same_updates
from ...compare.gradients import norm
from ...events import (
    Draw,
    Start,
)
from ..case import Case

_SEED = "Call torch.manual_seed, with one seed for every layout, before building the model."


def find(case: Case) -> None:
    _data_order(case)
    _random_noise(case)
    _unseeded(case)


def _data_order(case: Case) -> None:
    study, reference = case.study, case.study.against
    if reference is None or same_updates(study):
        return
    if case.duplicated or case.has("batch-size", "data-coverage"):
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
            case.report(
                "data-order",
                step.number,
                None,
                evidence,
                "For one order, deal every layout's samples from the same seeded shuffle.",
                "a Plan's order does not depend on the layout",
            )
            return


def _random_noise(case: Case) -> None:
    run = case.study.own
    draws = [draw for draw in run.events(Draw) if draw.kind != "samples"]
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
        case.report(
            "random-noise",
            None,
            draws[0].where if draws else None,
            evidence,
            "Compare layouts over several seeds, or with the noise off.",
        )


def _unseeded(case: Case) -> None:
    study = case.study
    facts = [fact for fact in study.own.facts("unseeded") if fact.rank == 0]
    if facts and study.against is None:
        evidence = "Parameters are created before any call of torch.manual_seed."
        case.report("unseeded", None, facts[0].where, evidence, _SEED)
    elif study.against is not None and not facts:
        ours, theirs = (s.own.events(Start, 0)[:1] for s in (study, study.against))
        for a, b in zip(ours, theirs, strict=False):
            if a.optimizer == b.optimizer and norm(a.weights - b.weights) > 1e-4 * norm(b.weights):
                evidence = f"The initial weights are not those of {study.against.layout}."
                case.report("unseeded", None, None, evidence, _SEED)
