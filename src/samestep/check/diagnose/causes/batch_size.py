"""A full update holds another number of samples than the reference's."""

import statistics

from ...compare.epochs import spans_epochs
from ...compare.feed import same_updates
from ...compare.study import Study
from ...compare.timeline import RecordedStep
from ..case import Case


def _full_steps(study: Study) -> list[RecordedStep]:
    ends = {epoch.last_step for epoch in study.epochs if epoch.complete}
    steps = [step for step in study.own.steps if not step.short and not spans_epochs(step)]
    return [step for step in steps if step.number not in ends] or steps


def find(case: Case) -> None:
    study, reference = case.study, case.study.against
    if reference is None or case.starved or same_updates(study):
        return
    sizes = {step: study.own.size(step) for step in _full_steps(study)}
    expected = [reference.own.size(step) for step in _full_steps(reference)]
    if not any(sizes.values()) or not any(expected):
        return
    usual = statistics.mode(expected)
    if expected.count(usual) >= 0.75 * len(expected):
        odd = [step for step, size in sizes.items() if size != usual]
        # An epoch's short last batch may fall inside an update that is counted across epochs.
        odd = odd if 2 * len(odd) > len(sizes) else [step for step in odd if step.number == 1]
    else:  # Batches are made by a token budget, so only the average can be held to account.
        usual = round(statistics.mean(expected))
        odd = [] if 0.75 < statistics.mean(sizes.values()) / usual < 1.33 else list(sizes)
    if odd:
        step = odd[0]
        evidence = (
            f"Update {step.number} holds {sizes[step]} samples in {len(step.members)} "
            f"micro-batch(es), where {reference.layout} holds {usual}."
        )
        if study.layout.batch_size != reference.layout.batch_size:
            evidence += (
                f" The layouts themselves ask for different batches: {study.layout.batch_size} "
                f"and {reference.layout.batch_size}."
            )
        ours = "Plan(batch_size=...) fixes the samples of a step, whatever the layout"
        case.report("batch-size", step.number, *_blame(case, step, evidence), ours)


def _blame(case: Case, step: RecordedStep, evidence: str) -> tuple[str | None, str, str]:
    layout, run = case.study.layout, case.study.own
    if case.study.against and layout.batch_size != case.study.against.layout.batch_size:
        return None, evidence, "Compare layouts whose three numbers have the same product."
    if len(step.members) == layout.pieces:
        where = run.sweep_of(step.deliveries[0]).built if step.deliveries else None
        fix = f"Give each micro-batch {layout.micro_batch} samples"
        fix += ": a batch size counts one process's, not all of them." * case.several_ranks or "."
        return where or step.members[0].event.called_at, evidence, fix
    fix = {
        "accelerate": "Set gradient_accumulation_steps once, and run every micro-batch inside "
        "accumulate().",
        "lightning": "Set accumulate_grad_batches to the accumulation count.",
        "trainer": "Set gradient_accumulation_steps to the accumulation count.",
    }.get(case.framework, f"Step after every {layout.accumulation} micro-batch(es) of a process.")
    return step.first.guard or case.configured_at or step.first.where, evidence, fix
