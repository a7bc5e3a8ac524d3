"""The model or the loss couples samples, so that splitting the batch changes it."""

from ...compare.statistics import narrowed_statistics
from ..case import Case


def find(case: Case) -> None:
    if case.study.run.split and not case.vindicated:
        any(rule(case) for rule in (_packed, _whitened, _curved))


def report(case: Case, step: int, where: str | None, evidence: str) -> None:
    steps = ["gather what it is computed from across the ranks"] * case.several_ranks
    steps += ["do not accumulate"] * (case.study.layout.accumulation > 1)
    fix = f"Compute this loss once over the whole update: {', and '.join(steps)}."
    ours = "Joint(encode, combine) gives the loss all the rows of a step"
    case.report("coupled-loss", step, where, evidence, fix, ours)


def _packed(case: Case) -> bool:
    runs = [study.run for study in (case.study, case.study.against) if study]
    lines = [
        m.event.attends_at for run in runs for m in run.micro_batches[:3] if m.event.attends_at
    ]
    if not lines or case.matches_reference or case.has("batch-statistics"):
        return False
    evidence = (
        "A micro-batch's samples are packed into one row, and the last one's output depends on the "
        "first one's input."
    )
    fix = (
        "Let each position see only its own sample: mask out the others, and start every sample "
        "afresh."
    )
    case.report("coupled-loss", 1, lines[0], evidence + case.first_difference, fix)
    return True


def _whitened(case: Case) -> bool:
    taken = [s for s in narrowed_statistics(case.study) if not (s.in_model or s.differentiable)]
    if not taken or case.matches_reference:
        return False
    whose = "one micro-batch" if case.study.layout.accumulation > 1 else "one rank"
    evidence = (
        f"This line takes a mean or a spread of the {taken[0].rows} values of {whose}, and the "
        "loss "
        "is computed from it, so a sample's gradient depends on which others are with it."
    )
    fix = "Take the statistics over the whole update, before the loss"
    fix += ": all_reduce the count, the sum and the sum of squares." if case.several_ranks else "."
    case.report("coupled-loss", 1, taken[0].where, evidence + case.first_difference, fix)
    return True


def _curved(case: Case) -> bool:
    study = case.study
    compared = [c for c in study.comparisons if c.comparable]
    # A loss that gathers from other ranks cannot be probed, but the reference's is the same loss.
    known = study.against and any(m.event.couples for m in study.against.run.micro_batches)
    for member in study.run.micro_batches[:3]:
        couples = known if member.event.couples is None else member.event.couples
        whole = member.event.communicates and study.layout.accumulation == 1
        if couples and not (whole and (not compared or case.matches_reference)):
            terms = member.event.terms
            evidence = (
                "The loss is not a sum over samples: one sample's gradient depends on the others "
                f"in its micro-batch of {study.layout.micro_batch}."
            )
            lines = [s.where for s in narrowed_statistics(study) if not s.in_model]
            lines += [terms[-1].where if terms else member.event.where]
            report(case, member.step, lines[0], evidence + case.first_difference)
            return True
    return False
