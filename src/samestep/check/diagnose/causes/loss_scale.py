"""The gradient, or one loss term's, is off by a factor of the accumulation or process count."""

import math
import statistics

from ...compare.scales import Weighing, layout_factor
from ...events import Collective
from ..case import Case

_DIVIDING = ("accelerate", "lightning")


def judge(case: Case, full: list[Weighing], agreed: int) -> float:
    """The term's usual scale, if that is an error by a count of the layout; otherwise 1."""
    study = case.study
    if not full or (study.against is None and case.others):
        return 1.0
    scales = [w.scale or 1.0 for w in full] + [1.0] * agreed
    scale, first = statistics.median(scales), full[0]
    summed = not first.exact and first.kind == "sum"
    if summed and (study.against is None or case.has("batch-size")):
        return 1.0
    reference = study.against.layout if study.against else None
    slack = 0.2 if summed else max(0.03, study.tolerance.limit)
    name = layout_factor(scale, study.layout, reference, slack)
    steady = first.exact and len(full) > 1 and max(scales) < 1.01 * min(scales)
    if name is None and not (steady and abs(math.log(scale)) > 0.2):
        return 1.0
    several = len({term.key for m in first.step.members for term in m.event.terms}) > 1
    where, fix = _blame(case, first, scale, name or f"{max(scale, 1 / scale):.3g}")
    what = "this loss term's gradient" if several else "the gradient"
    against = f"{reference}'s" if reference else "that of the mean over the update"
    evidence = f"In step {first.step.number}, {what} is {scale:.3g} times {against}"
    evidence += f": a factor of {name}." if name else ", as in every full update."
    case.report(
        "loss-scale",
        first.step.number,
        where,
        evidence,
        fix,
        "return a Mean, and nothing has to divide anything",
    )
    return scale


def _blame(case: Case, weighing: Weighing, scale: float, name: str) -> tuple[str | None, str]:
    event = weighing.step.members[0].event
    if case.framework == "trainer":
        return weighing.where, (
            "If forward takes **kwargs, Trainer expects the loss to be divided by "
            "num_items_in_batch. Do that, or remove **kwargs, or set accepts_loss_kwargs = False."
        )
    study, processes = case.study, case.study.layout.processes
    reach = study.accounts[weighing.step].reach * processes
    if (
        processes > 1
        and math.isclose(reach, processes, rel_tol=0.03)
        and math.isclose(scale, reach, rel_tol=0.03)
    ):
        sums = [call for call in study.run.events(Collective, 0) if call.name == "all_reduce"]
        if sums:
            where = max(sums, key=lambda call: call.size or 0).where
            return where, "all_reduce sums the ranks' gradients. Divide them by the process count."
    for line, factor in event.scaled_at:
        if math.isclose(factor, scale, rel_tol=0.03):
            owner = case.framework.title() if case.framework in _DIVIDING else "Something else"
            return line, f"Remove this factor. {owner} applies the right one already."
    if scale < 1 and any(t.kind == "sum" and t.key == weighing.term for t in event.terms):
        fix = "This loss is a sum, yet its gradient is averaged. Take the mean here, or multiply "
        return weighing.where, f"{fix}the sum by {name}."
    verb = "Divide" if scale > 1 else "Multiply"
    fix = f"{verb} this term by {name}, exactly once."
    if case.several_ranks and "process" in name:
        fix += (
            " DDP averages over the ranks." if case.uses_ddp else " all_reduce sums over the ranks."
        )
    return weighing.where, fix
