"""An epoch's short last window is scaled as a full one, lost, or leaks into the next update."""

import math

from ...compare.epochs import Epoch, spans_epochs
from ...compare.feed import same_updates
from ...compare.scales import Weighing
from ..case import Case

_OURS = 'Plan(tail="flush"), "carry" or "drop" ends an epoch alike on any layout'


def find_leak(case: Case) -> None:
    study, reference = case.study, case.study.against
    if case.starved or (reference is not None and same_updates(study)):
        return
    run = study.own
    step = next((step for step in run.steps if spans_epochs(step)), None)
    if step is None:
        return
    if reference is None:
        # Filling an update from the next epoch is a fair way to end one.
        if run.size(step) <= run.size(run.steps[0]):
            return
    elif any(map(spans_epochs, reference.own.steps)) or not (
        run.by_loader or any(other.short for other in reference.own.steps)
    ):
        return
    epoch = min(member.epoch for member in step.members)
    old = sum(member.epoch == epoch for member in step.members)
    evidence = (
        f"The last {old} micro-batch(es) of epoch {epoch} get no update of their own: they leak "
        f"into update {step.number}, which holds {run.size(step)} samples from two epochs."
    )
    if reference is not None:
        evidence += f" On {reference.layout} no update crosses the end of an epoch."
    _report_unstepped(case, step.number, evidence)


def report_lost(case: Case, epoch: Epoch, samples: int) -> None:
    how = "are run, but their gradient reaches no update" if epoch.dropped else "are never run"
    evidence = (
        f"The last {samples} samples of epoch {epoch.number} do not fill a window, and {how}."
    )
    _report_unstepped(case, epoch.last_step, evidence)


def judge_scale(case: Case, weighing: Weighing, usual: float, slack: float) -> bool:
    step, run = weighing.step, case.study.run
    if weighing.scale is None or math.isclose(weighing.scale, usual, rel_tol=slack):
        return False
    share = weighing.scale / usual
    full = next((s for s in run.all_steps if not s.short and s.optimizer == step.optimizer), step)
    shares = (len(step.members) / len(full.members), run.size(step) / (run.size(full) or 1))
    # A sum's weight also follows the number of targets, which differs with the samples.
    loose, suspects = (0.15, shares[:1]) if weighing.kind == "sum" else (slack, shares)
    as_full = any(s < 1 - loose and math.isclose(share, s, rel_tol=loose) for s in suspects)
    if usual > 1 and math.isclose(share, shares[0], rel_tol=loose):
        return False  # Nothing divides by the accumulation, so a shorter window weighs less.
    if not as_full and (not weighing.exact or len(set(weighing.counts().values())) > 1):
        return False
    evidence = (
        f"Update {step.number} ends an epoch with {run.size(step)} samples in "
        f"{len(step.members)} of {len(full.members)} micro-batches, and its gradient is "
        f"{share:.3g} times what it should be"
    )
    evidence += ": it is scaled as a full window." if as_full else "."
    divisions = [line for line, factor in step.members[0].event.scaled_at if factor < 1]
    fix = "In that window, divide by the samples that it really holds. "
    if not divisions and case.framework in ("accelerate", "lightning"):
        fix = (
            f"{case.framework.title()} divides by the full accumulation there too, so scale the "
            "loss up in that window. "
        )
    where = divisions[0] if divisions else weighing.where
    case.report("tail-window", step.number, where, evidence, fix + _trim(case), _OURS)
    return True


def _report_unstepped(case: Case, number: int, evidence: str) -> None:
    first = case.study.own.steps[0].first
    fix = (
        "Step after the epoch's last micro-batch too, and divide by the samples that this window "
        "holds. "
    )
    case.report(
        "tail-window", number, first.guard or first.where, evidence, fix + _trim(case), _OURS
    )


def _trim(case: Case) -> str:
    return f"Or trim each epoch to a multiple of the global batch ({case.study.layout.batch_size})."
