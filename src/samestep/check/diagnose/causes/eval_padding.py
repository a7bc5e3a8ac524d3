"""An evaluation counts a sample twice or not at all, or covers others on another layout."""

from ...compare.evaluations import Evaluation, same_evaluation
from ...compare.names import is_held_out, is_metric, printed_metrics
from ...compare.reported import close, series
from ...compare.study import Study
from ...events import (
    Collective,
    Log,
    Printed,
)
from ..case import Case
from ..comparable import evaluation_is_comparable

_OURS = "run.evaluate counts each sample once"


def find(case: Case) -> None:
    study = case.study
    if study.against is not None and _limited(case, study.against):
        return
    # What runs before the first update is a sanity check, unless it is all there is.
    whole = [e for e in study.evaluations if e.complete]
    for evaluation in [e for e in whole if e.position] or whole:
        expected = _expected(study, evaluation)
        total = evaluation.contents.total()
        if not expected or total % expected == 0:
            continue  # Every rank may evaluate everything.
        beside = (e for e in whole if e.position == evaluation.position and e is not evaluation)
        if any(
            len(e.contents.keys() - evaluation.contents.keys()) == expected - total > 0
            for e in beside
        ):
            continue  # A second pass takes the samples that did not divide among the ranks.
        if total < expected:
            evidence = f"The evaluation sees {total} of its {expected} samples."
        elif (reason := _stays_in(case)) is not None:
            evidence = (
                f"The evaluation sees {total} samples where there are {expected}, because the "
                f"shards are padded, and {reason}."
            )
        else:
            return
        _report(case, evaluation, evidence, total < expected)
        return


def _report(case: Case, evaluation: Evaluation, evidence: str, short: bool) -> None:
    sweep = evaluation.sweeps[0] if evaluation.sweeps else None
    where = (sweep.sharded_at or sweep.built) if sweep else evaluation.loop
    fix = "Give rank r the samples indices[r::processes], and all_reduce sums and counts."
    if short and sweep and sweep.drops:
        where, fix = sweep.built, "Evaluate without drop_last."
    elif not case.several_ranks:
        fix = "Evaluate the last, short micro-batch too."
    elif case.framework == "accelerate" and not short:
        calls = [c for c in case.study.own.events(Collective, 0) if "gather" in c.name]
        where = next(
            (c.where for c in calls if case.study.own.position[c] == evaluation.position), where
        )
        fix = "Pass per-sample results through gather_for_metrics, which takes the repeats out."
    elif case.framework in ("lightning", "fabric") and not short:
        fix = f"Pass use_distributed_sampler=False. {fix}"
    case.report(
        "eval-padding", evaluation.position, where or evaluation.where, evidence, fix, _OURS
    )


def _limited(case: Case, reference: Study) -> bool:
    """An evaluation that stops after a number of micro-batches, whatever their size."""
    study = case.study
    twins = {(e.position > 0, e.where, e.occurrence): e for e in reversed(reference.evaluations)}
    for ours in sorted(study.evaluations, key=lambda e: not e.position):
        twin = twins.get((ours.position > 0, ours.where, ours.occurrence))
        if twin is None or not (ours.position or all(map(_is_reported, (study, reference)))):
            continue
        cut_short = not (ours.sweeps and ours.complete and twin.complete)
        full = all(
            e.batches and set(e.batches[:-1] or e.batches) == {s.layout.micro_batch}
            for e, s in ((ours, study), (twin, reference))
        )
        # Where one layout ran out of samples first, the other's count is the limit.
        counted = len(ours.batches) == len(twin.batches) or (
            bool(ours.sweeps) and ours.complete != twin.complete
        )
        sizes = len(ours.contents), len(twin.contents)
        if cut_short and full and counted and max(sizes) >= 1.2 * min(sizes):
            where = ours.loop if len(ours.batches) > 1 else ours.where
            limit = max(len(ours.batches), len(twin.batches))
            evidence = (
                f"The evaluation stops after {limit} micro-batch(es), so its score covers "
                f"{sizes[0]} "
                f"samples, where that of {reference.layout} covers {sizes[1]}."
            )
            fix = (
                "Limit the evaluation by a number of samples, and derive the micro-batches from it."
            )
            if case.framework == "lightning":
                fix = "limit_val_batches counts micro-batches. Validate on a fixed subset instead."
            case.report(
                "eval-padding", ours.position, case.configured_at or where, evidence, fix, _OURS
            )
            return True
    return False


def _is_reported(study: Study) -> bool:
    """Whether a pass before the first update gave a score, as a sanity check does not."""
    run = study.own
    names = [key for log in run.events(Log) if not run.position[log] for key in log.values]
    printed = [
        line.text
        for line in run.events(Printed)
        if not run.position[line] and line.after_evaluation
    ]
    names += [label for text in printed for label, _ in printed_metrics(text)]
    return any(is_metric(name) and is_held_out(name) for name in names)


def _expected(study: Study, evaluation: Evaluation) -> int | None:
    """How many samples the evaluation stands for."""
    total = evaluation.contents.total()
    sizes = {sweep.size for sweep in evaluation.sweeps}
    if study.layout.processes == 1 and evaluation.sweeps and evaluation.sweeps[0].drawn:
        return evaluation.sweeps[0].drawn
    if study.against is None:
        size = sizes.pop() if len(sizes) == 1 else None
        return size if size and abs(total - size) < study.layout.batch_size else None
    seen = set(evaluation.contents)
    for twin in study.against.evaluations:
        known = set(twin.contents)
        same_loader = bool(twin.sweeps) and {sweep.size for sweep in twin.sweeps} == sizes
        nested = seen <= known or known <= seen
        if twin.complete and (twin.where, twin.occurrence) == (
            evaluation.where,
            evaluation.occurrence,
        ):
            wanted = _expected(study.against, twin) or twin.contents.total()
            # With no loader, a script may well evaluate a fixed number of micro-batches.
            near = abs(total - wanted) < study.layout.processes * study.layout.micro_batch
            if same_loader or (nested and (bool(twin.sweeps) or near)):
                return wanted
    return None


def _stays_in(case: Case) -> str | None:
    """The evidence that nothing takes the padding out again."""
    study, run = case.study, case.study.own
    if run.facts("gather_for_metrics"):
        return None  # It trims the padding; what is still wrong after it is a logged value.
    results = _logged(case) or _printed(case)
    wrong = [text for text, agrees in results if not agrees]
    if results:
        return wrong[0] if wrong else None
    positions = {evaluation.position for evaluation in study.evaluations}
    calls = [call for call in run.events(Collective, 0) if run.position[call] in positions]
    if any("gather" in call.name for call in calls):
        case.skip(
            f"Whether the padding of {study.layout}'s evaluation is removed after gathering: no "
            "result was logged or printed that could be compared."
        )
        return None
    return "the results are never gathered, so the repeats stay in them"


def _positions(case: Case) -> set[int]:
    positions = {evaluation.position for evaluation in case.study.evaluations}
    comparable = {p for p in positions if evaluation_is_comparable(case, p)}
    return {position for position in comparable if same_evaluation(case.study, position)}


def _of_evaluation(names: list[str]) -> list[str]:
    """A bare "loss" beside other results is probably the training loss."""
    metrics = [name for name in names if is_metric(name) and "train" not in name.lower()]
    held_out = [name for name in metrics if is_held_out(name)]
    return held_out or [name for name in metrics if "loss" not in name.lower()]


def _logged(case: Case) -> list[tuple[str, bool]]:
    study = case.study
    if study.against is None:
        return []
    ours, theirs = series(study.run), series(study.against.run)
    results = []
    for key in _of_evaluation(list(ours)):
        for position in sorted(_positions(case) & set(ours[key]) & set(theirs.get(key, {}))):
            a, b = ours[key][position][-1].value, theirs[key][position][-1].value
            text = f"{key!r} is logged as {a:.6g} where {study.against.layout} logs {b:.6g}"
            results.append((text, close(study, a, b)))
    return results


def _printed(case: Case) -> list[tuple[str, bool]]:
    study = case.study
    if study.against is None:
        return []
    ours, theirs = (
        {
            (run.position[line], label): value
            for line in run.events(Printed, 0)
            if line.after_evaluation
            for label, value in printed_metrics(line.text)
        }
        for run in (study.run, study.against.run)
    )
    shared = [key for key in ours if key in theirs and key[0] in _positions(case)]
    labels = _of_evaluation([label for _, label in shared])
    results = []
    for key in shared:
        a, b = ours[key], theirs[key]
        agrees = close(study, a, b)
        if key[1] in labels or (not labels and agrees):
            text = f"{key[1]!r} is printed as {a:g} where {study.against.layout} prints {b:g}"
            results.append((text, agrees))
    return results
