"""A layer normalises over the micro-batch."""

from ...compare.statistics import narrowed_statistics
from ..case import Case

_OURS = "Run(bitwise=True) keeps the same micro-batches on any number of processes"


def find(case: Case) -> None:
    run, rows = case.study.run, case.study.layout.micro_batch
    if not run.split or case.vindicated or case.matches_reference:
        return
    layers = run.facts("batch-norm")
    mixing = [m for m in run.micro_batches if m.event.mixes and not m.event.communicates]
    taken = [each for each in narrowed_statistics(case.study) if each.in_model]
    if layers:
        what, where = layers[0].value, layers[0].where
        fix = "Use GroupNorm or LayerNorm, or freeze the statistics with eval()."
        if case.several_ranks and what != "SyncBatchNorm":
            fix += " SyncBatchNorm pools the ranks, but not accumulated micro-batches."
        ours = "Plan(norm_group=...) keeps BatchNorm, with the same groups on any layout"
    elif mixing or any(not each.differentiable for each in taken):
        what, ours = "A sample's output depends on its neighbours: the model", _OURS
        where = taken[0].where if taken else mixing[0].event.called_at
        fix = "Normalise each sample by itself, or by figures that were computed beforehand."
    else:
        return
    evidence = f"{what} takes its statistics from the {rows} samples of a micro-batch."
    case.report("batch-statistics", 1, where, evidence + case.first_difference, fix, ours)
