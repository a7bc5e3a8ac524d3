"""Whether a run can be judged at all, and if not, what to tell the user."""

import errno
import os
import re
import signal

from .errors import CheckError
from .events import Backward, Start, Update
from .recording import Recording, first_mismatch

_NEEDS_TORCHRUN = re.compile(
    r"environment variable (RANK|WORLD_SIZE|MASTER_\w+) expected"
    r"|KeyError: '((LOCAL_)?RANK|WORLD_SIZE)'"
)
_TO_JOIN = {
    "lightning": "Give Trainer devices={processes}.",
    "fabric": "Give Fabric devices={processes}.",
    "accelerate": "Give Accelerator no setting that keeps it to one process.",
    "trainer": "Give TrainingArguments no setting that keeps it to one process.",
}


def stayed_alone(recording: Recording) -> str | None:
    """The framework, if it took no notice of torchrun and trained alone in every process."""
    framework = recording.facts.get("framework")
    return framework if "alone" in recording.facts and framework in _TO_JOIN else None


def alone_error(recording: Recording) -> CheckError:
    return CheckError(
        f"On {recording.layout} each process trained by itself, unaware of the others. "
        + _TO_JOIN[recording.facts["framework"]]
    )


def needs_torchrun(recording: Recording) -> bool:
    untrained = recording.ending == "failed" and not any(recording.count(Update))
    return untrained and bool(_NEEDS_TORCHRUN.search(recording.output))


def needs_fabric_run(recording: Recording) -> bool:
    return recording.ending == "failed" and "you must call `.launch()`" in recording.output


def met_foreign_file(recording: Recording) -> bool:
    """A user's overlay cannot copy a file or folder that has another owner or group."""
    return recording.ending == "failed" and os.strerror(errno.EOVERFLOW) in recording.output


def _failed_only_at_exit(recording: Recording) -> bool:
    """Under gloo a correct script may abort after its last line."""
    ends = [end.how for end in recording.ends]
    codes = re.findall(r"exitcode\s*: (-?\d+)", recording.output) or [str(recording.status)]
    by_signal = all(int(code) < 0 for code in codes) or "terminated with signal" in recording.output
    in_step = len(set(recording.count(Update))) == 1 and first_mismatch(recording.ranks) is None
    return by_signal and in_step and bool(ends) and "error" not in ends


def _crashed_late(recording: Recording, needed: int | None) -> bool:
    updates = recording.count(Update)
    if len(updates) < recording.layout.processes or len(set(updates)) > 1 or not updates[0]:
        return False
    errors = recording.own_errors
    if not errors and (first_mismatch(recording.ranks) is not None or recording.sizes_clashed):
        return False
    exits = [end.how for end in recording.ends if end.how in ("exit", "error")]
    # The parent of ranks that all ended well may fail in what it does next.
    over = all(e.after_loop for e in errors) if errors else exits == ["exit"] * len(updates)
    over &= bool(errors) or "spawned" in recording.facts
    return over or "enough" in recording.facts or (needed is not None and updates[0] >= needed)


def _last_lines(recording: Recording) -> list[str]:
    # torchrun follows the script's error with a long one of its own.
    launcher = r"^(\[rank\d+\]:)?[WE]\d{4} .*elastic|^Traceback.*\n(.*\n){1,4}.*distributed/run.py"
    output = re.split(launcher, recording.output, maxsplit=1, flags=re.MULTILINE)[0]
    text = next((end.detail for end in recording.own_errors if end.detail), output)
    # Compiled extensions, such as the Triton of torch's CUDA builds, list their leaks at exit.
    text = re.split(r"(?m)^nanobind: leaked", text)[0]
    lines = [
        re.sub(r"^\[rank\d+\]: ", "", line)[:300] for line in text.splitlines() if line.strip()
    ]
    ours = [i for i, line in enumerate(lines) if re.search(r'File ".*check.record.', line)]
    hidden = set(ours)
    for index in ours:
        while index + 1 < len(lines) and lines[index + 1].startswith("    "):
            index += 1
            hidden.add(index)
    return [line for index, line in enumerate(lines) if index not in hidden][-15:]


def _failure(recording: Recording, text: str) -> CheckError:
    if recording.refused:
        text += (
            f" It tried to reach {', '.join(recording.refused[:3])}, which the check allows only "
            "with --network."
        )
    if lines := _last_lines(recording):
        text += "\nIts output ended with:\n" + "\n".join(f"  {line}" for line in lines)
    return CheckError(f"On {recording.layout} the script {text}")


def require_usable(recording: Recording, timeout: float, needed: int | None) -> None:
    """Raise unless the run trained far enough, or ended in a way that is itself a finding.

    `needed` is the number of updates that the reference made.
    """
    layout, ranks = recording.layout, recording.ranks
    updates = min(recording.count(Update), default=0)
    if updates and len(ranks) != layout.processes and recording.ending in ("finished", "stopped"):
        raise CheckError(
            f"On {layout} the script trained in {len(ranks)} process(es), not {layout.processes}. "
            "If it starts its own ranks, pass it {processes} as their number."
        )
    if recording.ending == "failed" and updates and _failed_only_at_exit(recording):
        recording.ending = "finished"
    elif recording.ending == "failed" and _crashed_late(recording, needed):
        left = all(end.after_loop for end in recording.own_errors)
        recording.ending = "finished" if left else "stopped"
        recording.crash = (_last_lines(recording) or [f"status {recording.status}"])[-1].strip()
    if recording.ending in ("failed", "hung"):
        mismatch = first_mismatch(ranks) is not None or recording.sizes_clashed
        apart = mismatch and not recording.own_errors
        if any(recording.count(Backward)) and (apart or recording.left_out_reduction is not None):
            return
        when = f"after update {updates}" if updates else "before its first update"
        if recording.ending == "hung":
            text = (
                f"made no progress for {timeout:g} s, {when}. If it is only slow, raise --timeout."
            )
            raise _failure(recording, text)
        status = recording.status or 0
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "crashed"
        sooner = f" --steps {updates} checks what came before." if updates else ""
        raise _failure(recording, f"{how} {when}.{sooner}")
    if not updates:
        if any(recording.count(Start)):
            hint = "It ran the model, but never called optimizer.step()."
        else:
            hint = "It trained no model with a torch.optim optimizer."
        raise _failure(recording, f"ended with no update. {hint}")
