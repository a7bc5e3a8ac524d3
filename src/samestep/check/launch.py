"""Start one run of the script, watch it, and leave no process behind."""

import contextlib
import json
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from .command import Command, count_gpus
from .events import Collective, End, Event, Reader, Settings, Update
from .layouts import TrialLayout
from .record.shield import remove_created

_BOOT = Path(__file__).parent / "record" / "boot"
_MARK = "SAMESTEP_CHECK_OWNER"
_GRACE = 5.0
_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SAMESTEP_CHECK_RUN")


@dataclass
class Recording:
    layout: TrialLayout
    ranks: list[list[Event]]
    ending: str
    """`finished`, `stopped` at the step limit, `failed` or `hung`."""
    status: int | None
    output: str


def record(
    command: Command,
    layout: TrialLayout,
    settings: Settings,
    directory: Path,
    *,
    cwd: Path,
    timeout: float,
    torchrun: bool,
    as_launcher: bool,
    progress: Callable[[int], None],
) -> Recording:
    for folder in ("shield", "tmp"):
        (directory / folder).mkdir(parents=True)
    (directory / "settings").write_bytes(pickle.dumps(vars(settings)))
    argv, environment = command.argv(layout), _environment(directory)
    if as_launcher and layout.processes > 1:
        # What `fabric run` and `accelerate launch` tell a script that names no devices.
        environment |= {"LT_CLI_USED": "1", "LT_DEVICES": str(layout.processes)}
        if not count_gpus(command):
            environment["ACCELERATE_USE_CPU"] = "true"
    if torchrun:
        environment["SAMESTEP_CHECK_COMMAND"] = json.dumps([str(directory), argv])
        argv = [command.python[0], "-m", "torch.distributed.run", "--standalone"]
        argv += ["--local-addr=127.0.0.1", f"--nproc-per-node={layout.processes}"]
        argv += [str(_BOOT / "start_rank.py")]
    else:
        environment["SAMESTEP_CHECK_RUN"] = str(directory)
    reader, log = Reader(directory), directory / "output"
    with log.open("wb") as output, _short_name(directory / "tmp") as temporary:
        environment["TMPDIR"] = temporary
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            ending = _watch(process, reader, layout, timeout, progress)
            status = process.poll()
        finally:
            _end_processes(process, str(directory))
            remove_created(directory)
    reader.read()
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 200_000))
        text = file.read().decode(errors="replace")
    return Recording(layout, reader.ranks(), ending, status, text)


@contextlib.contextmanager
def _short_name(folder: Path) -> Iterator[str]:
    """Loader workers open a socket under TMPDIR, and a socket's path has about 100 bytes."""
    if len(os.fsencode(folder)) <= 60 or not os.access("/tmp", os.W_OK):
        yield str(folder)
        return
    with tempfile.TemporaryDirectory(prefix="samestep-", dir="/tmp") as short:
        link = Path(short, "tmp")
        link.symlink_to(folder)
        yield str(link)


def _environment(directory: Path) -> dict[str, str]:
    # torchrun reads its options from PET_*, and would wait for the cluster's other machines.
    environment = {
        key: value
        for key, value in os.environ.items()
        if key not in _INHERITED and not key.startswith("PET_")
    }
    paths = [str(_BOOT), *filter(None, [environment.get("PYTHONPATH")])]
    return environment | {
        _MARK: str(directory),
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(directory / "tmp"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{directory / 'tmp' / 'mlflow.db'}",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
    }


def _watch(
    process: "subprocess.Popen[bytes]",
    reader: Reader,
    layout: TrialLayout,
    timeout: float,
    progress: Callable[[int], None],
) -> str:
    last_event = time.monotonic()
    ranks: list[list[Event]] = []
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
        if reader.read():
            last_event, ranks = time.monotonic(), reader.ranks()
            updates = [e.number for events in ranks for e in events if isinstance(e, Update)]
            progress(max(updates, default=0))
        ends = [events[-1].how if isinstance(events[-1], End) else None for events in ranks]
        everyone = len(ranks) >= layout.processes
        if everyone and "stopped" in ends and all(ends):
            return "stopped"
        if process.returncode is not None:
            return "failed" if process.returncode else "finished"
        silence = time.monotonic() - last_event
        if silence > timeout or (silence > _GRACE and everyone and _is_idle(process)):
            running = [events for events, end in zip(ranks, ends, strict=True) if end != "stopped"]
            if first_mismatch(running) is not None:
                return "hung"
            if "stopped" in ends:
                return "stopped"
            if ranks and all(end in ("exit", "leaving") for end in ends):
                return "finished"  # gloo sometimes hangs a correct script as it exits.
            if silence > timeout:
                return "hung"


def _is_idle(process: "subprocess.Popen[bytes]") -> bool:
    """Tells processes that wait for each other from slow ones."""
    try:
        family = psutil.Process(process.pid).children(recursive=True)
        family.append(psutil.Process(process.pid))
        for member in family:
            member.cpu_percent()
        time.sleep(1)
        return all(member.cpu_percent() < 5 for member in family)
    except psutil.Error:
        return False


def first_mismatch(ranks: list[list[Event]]) -> int | None:
    """The index of the first collective that the ranks do not share.

    A rank that is only behind may be slow, or may have been killed, unless it was seen to end.
    """
    sequences = [[(e.name, e.size) for e in rank if isinstance(e, Collective)] for rank in ranks]
    shortest = min(map(len, sequences), default=0)
    for index in range(shortest):
        if len({sequence[index] for sequence in sequences}) > 1:
            return index
    for events, sequence in zip(ranks, sequences, strict=True):
        behind = len(sequence) == shortest < max(map(len, sequences))
        if behind and isinstance(events[-1], End) and events[-1].how != "stopped":
            return shortest
    return None


def _end_processes(process: "subprocess.Popen[bytes]", mark: str) -> None:
    """End the run's processes. Ranks and daemons leave its session, but keep its environment."""
    for _ in range(50):
        family = []
        with contextlib.suppress(psutil.Error):
            if process.poll() is None:
                leader = psutil.Process(process.pid)
                family = [leader, *leader.children(recursive=True)]
        for other in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if other.environ().get(_MARK) == mark:
                    family.append(other)
        if not family:
            break
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        time.sleep(0.05)
    process.wait()
