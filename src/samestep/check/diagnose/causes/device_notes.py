"""Notes on what follows the GPUs: nn.DataParallel's own split, and the choice of arithmetic."""

from ..case import Case


def find(case: Case) -> None:
    run = case.study.own
    for fact in run.facts("data-parallel")[:1]:
        evidence = (
            f"nn.DataParallel splits each micro-batch across the visible GPUs ({fact.value} "
            "here), which these layouts do not vary. A loss computed inside the model comes back "
            "as "
            "one mean per GPU, and averaging those is a mean of means."
        )
        if run.facts("batch-norm"):
            evidence += (
                " Each GPU takes its own BatchNorm statistics, and only the first one's running "
                "statistics survive."
            )
        case.report(
            "data-parallel",
            None,
            fact.where,
            evidence,
            "Use DistributedDataParallel, whose split the check can vary.",
        )
    if facts := run.facts("precision"):
        settings = ", ".join(dict.fromkeys(fact.value for fact in facts))
        evidence = f"The script uses {settings}, so another kind of GPU computes other numbers."
        case.report(
            "device-precision",
            None,
            None,
            evidence,
            "To compare machines, turn these settings off.",
        )
