"""Share out wrong weights among `loss-scale`, `tail-window` and `mean-of-means`."""

import math
from collections import defaultdict

from ..compare.epochs import spans_epochs
from ..compare.scales import Weighing, from_gradients, from_graphs
from ..compare.timeline import RecordedStep
from .case import Case
from .causes import loss_scale, mean_of_means, tail_window, unexplained


def diagnose_weighting(case: Case) -> None:
    study = case.study
    if case.starved or (case.vindicated and all(c.agrees for c in study.comparisons)):
        return
    unexplained.find(case, _weights(case) if study.against or study.run.split else set())


def _weights(case: Case) -> set[RecordedStep]:
    """Report loss-scale, tail-window and mean-of-means, and return the steps that they explain."""
    study, limit = case.study, case.study.tolerance.limit
    exact = [c for c in study.comparisons if c.understood and not case.has("coupled-loss")]
    weighings = [w for c in exact for w in from_gradients(c, limit)]
    if study.against is not None and study.against.run.split and not case.vindicated:
        exact = [c for c in exact if c.weights]  # Two cuts that agree may both be wrong.
    settled = {c.step for c in exact}
    rest = [
        step
        for step in study.run.all_steps
        if step not in settled and study.accounts[step].usable and not spans_epochs(step)
    ]
    # Factors in the graph are the weaker evidence, so they only speak where gradients cannot.
    if any(not step.short for step in settled):
        rest = [step for step in rest if step.short]
    if not study.against and case.vindicated:
        rest = []
    weighings += [
        w for w in from_graphs(study, rest) if not (w.kind == "sum" and case.has("coupled-loss"))
    ]
    by_term: dict[tuple[str, str], list[Weighing]] = defaultdict(list)
    for weighing in weighings:
        by_term[weighing.step.optimizer, weighing.term].append(weighing)
    right = [c.step for c in exact if not c.weights and not c.step.short]
    open_steps: set[RecordedStep] = set()
    for (optimizer, _), group in by_term.items():
        agreed = sum(step.optimizer == optimizer for step in right)
        open_steps |= _judge_term(case, group, agreed)
    return {w.step for w in weighings if w.exact} - open_steps


def _judge_term(case: Case, group: list[Weighing], agreed: int) -> set[RecordedStep]:
    """Returns the steps whose weights none of the three causes accounts for."""
    usual = loss_scale.judge(case, [w for w in group if not w.step.short and w.scale], agreed)
    slack = max(0.02, 2 * case.study.tolerance.limit)
    tails = {
        w.step for w in group if w.step.short and tail_window.judge_scale(case, w, usual, slack)
    }
    left = set()
    uneven = []
    for weighing in (w for w in group if w.step not in tails):
        on_scale = math.isclose(weighing.scale or usual, usual, rel_tol=slack)
        on_scale |= weighing.step.short and usual != 1
        threshold = 1 + (max(2e-4, case.study.tolerance.limit) if weighing.exact else slack)
        by_count = on_scale or not weighing.exact or len(set(weighing.counts().values())) > 1
        if (weighing.spread > threshold or weighing.empty) and by_count:
            uneven.append(weighing)
        elif not on_scale or usual == 1:
            left.add(weighing.step)
    # A coupled loss may divide by its active pairs, and that is the same fault.
    if uneven and case.has("coupled-loss"):
        uneven = [w for w in uneven if all(len(m.event.terms) > 1 for m in w.step.members)]
    if uneven:
        mean_of_means.report_weights(case, max(uneven[:3], key=lambda w: w.spread))
    return left
