"""Targets weigh differently because each micro-batch or rank divides by its own count."""

from ...compare.scales import Weighing
from ...compare.timeline import RecordedStep
from ..case import Case

_COUNT = (
    "Sum the per-target losses, and divide by the number of targets in the whole update: count "
    "them before its first backward"
)


def report(case: Case, step: RecordedStep, where: str | None, evidence: str) -> None:
    ranks = case.several_ranks or any(other.layout.processes > 1 for other in case.others)
    fix = _COUNT + (
        ", all_reduce the count, and multiply the loss by the process count." if ranks else "."
    )
    if case.framework == "accelerate":
        fix = f"{_COUNT}{', accelerator.reduce the count' * ranks}, and multiply the loss by "
        fix += (
            f"gradient_accumulation_steps{' x num_processes' * ranks}, which Accelerate divides by."
        )
    elif case.framework == "lightning":
        fix = (
            "Return the summed loss and keep a running count of targets. In "
            f"on_before_optimizer_step, {'all_reduce the count and ' * ranks}multiply each .grad "
            "by "
            f"accumulate_grad_batches{' x world_size' * ranks} / count."
        )
    elif case.framework == "trainer":
        fix = (
            "Sum the losses and divide by num_items_in_batch, which must count what this loss "
            "divides by."
        )
    ours = "return Mean(values, where=mask), which divides by the whole step's count"
    case.report("mean-of-means", step.number, where, evidence, fix, ours)


def report_weights(case: Case, weighing: Weighing) -> None:
    step, weights, counts = weighing.step, weighing.weights, weighing.counts()
    heavy, light = max(weights, key=weights.__getitem__), min(weights, key=weights.__getitem__)
    if weighing.spread < 1.0002:
        evidence = (
            f"In step {step.number}, {weighing.empty} of {len(step.members)} micro-batches had no "
            "targets but still took their share of the update."
        )
    else:
        digits = 3 if weighing.spread > 1.05 else 5
        evidence = (
            f"In step {step.number}, a target of {step.name(heavy)} weighed "
            f"{weighing.spread:.{digits}g} times one of {step.name(light)}"
        )
        if counts.get(heavy, 0) < counts.get(light, 0) and heavy in counts:
            evidence += f": they divide by {counts[heavy]:.4g} and {counts[light]:.4g}"
        evidence += "."
    report(case, step, weighing.where, evidence)
