"""Ranks make different collective calls, and hang or abort."""

from ...events import (
    Backward,
    Collective,
    Sweep,
)
from ...recording import first_mismatch
from ..case import Case

_FIX = "Every rank must make this call, and make its collective calls in the same order."


def _describe(call: Collective) -> str:
    size = "" if call.size is None else f" of {call.size} bytes"
    return f"entered {call.name}{size} at {call.where}"


def find(case: Case) -> None:
    run = case.study.own
    ranks = run.recording.ranks
    if run.recording.ending not in ("failed", "hung"):
        return
    case.skip(f"{case.study.layout} after update {len(run.steps)}, as its ranks fell out of step.")
    index, rank = first_mismatch(ranks), run.recording.left_out_reduction
    if rank is not None:
        last = run.events(Backward, rank)[-1]
        step = run.position[last] + 1
        evidence = (
            f"In step {step}, rank {rank} left a parameter unused that another rank used, so it "
            "never joined DDP's reduction."
        )
        wrapped = (e.where for e in run.events(Collective) if e.name == "DistributedDataParallel")
        fix = "Pass find_unused_parameters=True, or use every parameter on every rank."
        case.report("rank-desync", step, next(wrapped, None), evidence, fix)
    elif index is None and run.recording.sizes_clashed:
        last = run.events(Backward)[-1]
        evidence = (
            f"After update {len(run.steps)}, gloo aborted because the ranks sent messages of "
            "different sizes, as when one rank leaves a parameter unused that another uses."
        )
        case.report("rank-desync", len(run.steps), last.called_at, evidence, _FIX)
    if rank is not None or index is None:
        return
    calls = [run.events(Collective, rank)[index : index + 1] for rank in range(len(ranks))]
    doing: dict[str, int] = {}
    for rank, call in enumerate(calls):
        doing.setdefault(_describe(call[0]) if call else "had finished", rank)
    made = [call[0] for call in calls if call]
    culprit = min(made, key=lambda call: call.name.startswith("DDP"))
    step = run.position[culprit]
    ending = "hung" if run.recording.ending == "hung" else "aborted"
    accounts = " while ".join(f"rank {rank} {text}" for text, rank in doing.items())
    evidence = f"After update {step}, {accounts}. The run {ending}."
    where, fix = culprit.where, _FIX
    sweeps = run.events(Sweep)
    shares = [s for s in sweeps if (s.stream, s.number) == (sweeps[0].stream, 1)]
    if len({sweep.batches for sweep in shares}) > 1:
        where = shares[0].built
        fix = "Give every rank the same number of batches" + (
            ", or use DDP's join()." if case.uses_ddp else "."
        )
    case.report(
        "rank-desync",
        step,
        where,
        evidence,
        fix,
        "a Run lets ranks hold different numbers of micro-batches, or none",
    )
