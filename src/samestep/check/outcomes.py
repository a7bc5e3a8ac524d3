"""Whether a run can be judged at all, and if not, what to tell the user."""

import re
import signal

from .errors import CheckError
from .events import Backward, End, Fact, Start, Update
from .launch import Recording, first_mismatch
from .layouts import TrialLayout

_COMMUNICATION = re.compile(
    r"gloo|NCCL|Connection (closed|reset)|Timed out waiting|Dist(Backend|Network)Error"
)
_NEEDS_TORCHRUN = re.compile(
    r"environment variable (RANK|WORLD_SIZE|MASTER_\w+) expected"
    r"|KeyError: '((LOCAL_)?RANK|WORLD_SIZE)'"
)
_TO_JOIN = {
    "lightning": "Give Trainer devices={processes}.",
    "fabric": "Give Fabric devices={processes}.",
    "accelerate": "On the CPU, give Accelerator cpu=True.",
    "trainer": "On the CPU, give TrainingArguments use_cpu=True.",
}


def stayed_alone(recording: Recording) -> str | None:
    """The framework, if it took no notice of torchrun and trained alone in every process."""
    events = (event for events in recording.ranks for event in events)
    facts = {event.name: event.value for event in events if isinstance(event, Fact)}
    return facts["framework"] if "alone" in facts and facts.get("framework") in _TO_JOIN else None


def alone_error(layout: TrialLayout, framework: str) -> CheckError:
    return CheckError(
        f"On {layout} each process trained by itself, unaware of the others. " + _TO_JOIN[framework]
    )


def needs_torchrun(recording: Recording) -> bool:
    return recording.ending == "failed" and bool(_NEEDS_TORCHRUN.search(recording.output))


def _count(recording: Recording, kind: type) -> list[int]:
    return [sum(isinstance(event, kind) for event in events) for events in recording.ranks]


def _own_errors(recording: Recording) -> list[str]:
    """Exceptions that are not merely a rank's news of another rank's end."""
    ends = [e for events in recording.ranks for e in events if isinstance(e, End)]
    errors = [end.detail for end in ends if end.how == "error"]
    return [text for text in errors if not _COMMUNICATION.search(text.rpartition("\n  File")[2])]


def left_out_reduction(recording: Recording) -> int | None:
    """A rank that DDP stopped for an unused parameter which other ranks did use."""
    ends = [e for events in recording.ranks for e in events if isinstance(e, End)]
    ranks = {end.rank for end in ends if "Expected to have finished reduction" in end.detail}
    return min(ranks) if 0 < len(ranks) < len(recording.ranks) else None


def sizes_clashed(recording: Recording) -> bool:
    """gloo's own word that ranks made different calls, which may be ones inside DDP."""
    return recording.ending == "failed" and "op.preamble.length <= op.nbytes" in recording.output


def _failed_only_at_exit(recording: Recording) -> bool:
    """Under gloo a correct script may abort after its last line."""
    ends = [e.how for events in recording.ranks for e in events if isinstance(e, End)]
    codes = re.findall(r"exitcode\s*: (-?\d+)", recording.output) or [str(recording.status)]
    by_signal = all(int(code) < 0 for code in codes)
    in_step = len(set(_count(recording, Update))) == 1 and first_mismatch(recording.ranks) is None
    return by_signal and in_step and bool(ends) and "error" not in ends


def _tail(recording: Recording) -> str:
    # torchrun follows the script's error with a long one of its own.
    launcher = r"^(\[rank\d+\]:)?[WE]\d{4} .*elastic|^Traceback.*\n(.*\n){1,4}.*distributed/run.py"
    output = re.split(launcher, recording.output, maxsplit=1, flags=re.MULTILINE)[0]
    # Compiled extensions, such as the Triton of torch's CUDA builds, list their leaks at exit.
    text = re.split(r"(?m)^nanobind: leaked", (_own_errors(recording) or [output])[0])[0]
    lines = [
        re.sub(r"^\[rank\d+\]: ", "", line)[:300] for line in text.splitlines() if line.strip()
    ]
    ours = [i for i, line in enumerate(lines) if re.search(r'File ".*check.record.', line)]
    hidden = set(ours)
    for index in ours:
        while index + 1 < len(lines) and lines[index + 1].startswith("    "):
            index += 1
            hidden.add(index)
    shown = [line for index, line in enumerate(lines) if index not in hidden][-15:]
    return "\nIts output ended with:\n" + "\n".join(f"  {line}" for line in shown) if shown else ""


def require_usable(recording: Recording, timeout: float) -> None:
    """Raise unless the run trained and then ended well, or in a way that is itself a finding."""
    layout, ranks = recording.layout, recording.ranks
    updates = min(_count(recording, Update), default=0)
    if len(ranks) > layout.processes:
        raise CheckError(
            f"On {layout} the script trained in {len(ranks)} processes, not {layout.processes}. "
            "The check starts the ranks with torchrun, so the script must not spawn its own: read "
            "RANK and WORLD_SIZE, or give Lightning devices={processes}."
        )
    if recording.ending in ("failed", "hung"):
        trained = any(_count(recording, Backward))
        mismatch = first_mismatch(ranks) is not None or sizes_clashed(recording)
        apart = mismatch and not _own_errors(recording)
        if trained and (apart or left_out_reduction(recording) is not None):
            return
        if recording.ending == "failed" and updates and _failed_only_at_exit(recording):
            recording.ending = "finished"
            return
        when = f"after update {updates}" if updates else "before its first update"
        if recording.ending == "hung":
            raise CheckError(
                f"On {layout} the script made no progress for {timeout:g} s, {when}. If it is "
                f"only slow, raise --timeout.{_tail(recording)}"
            )
        status = recording.status or 0
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "crashed"
        raise CheckError(f"On {layout} the script {how} {when}.{_tail(recording)}")
    if not updates:
        if any(_count(recording, Start)):
            hint = "It never called optimizer.step(). Is an epoch shorter than the accumulation?"
        else:
            hint = (
                "The check needs a torch.optim optimizer that steps. Did the script resume from a "
                "finished checkpoint, or skip training?"
            )
        raise CheckError(f"On {layout} the script ended with no update. {hint}{_tail(recording)}")
