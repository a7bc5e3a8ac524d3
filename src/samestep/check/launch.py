"""Start one run of the script, watch it, and leave no process behind."""

import compileall
import contextlib
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from .command import Command
from .constants import find_source, rewrite
from .events import End, Event, Fact, Reader, Settings, Update
from .layouts import TrialLayout
from .recording import Recording, first_mismatch
from .sandbox.choose import Sandbox
from .sandbox.mirror import Mirror

_BOOT = Path(__file__).parent / "record" / "boot"
_MARK = "SAMESTEP_CHECK_OWNER"
_IDLE, _SPINNING = 5.0, 20.0
"""The seconds after which ranks count as waiting. A wait on a GPU keeps a core busy."""
# torchrun reads its options from PET_*, and would wait for the cluster's other machines.
_INHERITED = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|WANDB_SERVICE|(PET|SAMESTEP_CHECK)_.*"
)


@dataclass
class Launcher:
    command: Command
    cwd: Path
    sandbox: Sandbox
    timeout: float
    gpus: list[str]
    """The GPUs that trials may use; none if they all run on the CPU."""

    def __post_init__(self) -> None:
        if not sys.dont_write_bytecode:  # A trial would compile the observer, and then discard it.
            compileall.compile_dir(_BOOT.parent, quiet=2)

    def record(
        self,
        layout: TrialLayout,
        settings: Settings,
        directory: Path,
        *,
        torchrun: bool,
        spawns: bool,
        as_fabric_run: bool,
        progress: Callable[[int], None],
    ) -> Recording:
        (directory / "tmp").mkdir(parents=True)
        replaced = self._set_constants(layout, directory)
        mirror = self.sandbox.prepare(directory, self.cwd, replaced)
        self._write_settings(settings, directory, mirror)
        argv, environment = self._argv(layout, mirror), self._environment(layout, directory)
        if spawns or not self.gpus:  # Such a script usually starts a rank for each GPU.
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[: layout.processes])
        if as_fabric_run and layout.processes > 1:
            environment |= {"LT_CLI_USED": "1", "LT_DEVICES": str(layout.processes)}
        if torchrun:
            environment["SAMESTEP_CHECK_COMMAND"] = json.dumps([str(directory), argv])
            argv = [argv[0], "-m", "torch.distributed.run", "--standalone"]
            argv += ["--local-addr=127.0.0.1", f"--nproc-per-node={layout.processes}"]
            argv += [str(_BOOT / "start_rank.py")]
        else:
            environment["SAMESTEP_CHECK_RUN"] = str(directory)
        reader, log = Reader(directory), directory / "output"
        with log.open("wb") as output, _short_name(directory / "tmp") as temporary:
            environment["TMPDIR"] = temporary
            process = subprocess.Popen(
                argv,
                cwd=mirror.place(str(self.cwd)) if mirror else self.cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: self.sandbox.enter(directory, self.cwd, replaced),
            )
            try:
                ending = _watch(process, reader, layout, self.timeout, torchrun, progress)
                status = process.poll()
            finally:
                _end_processes(process, str(directory))
        reader.read()
        events = (event for events in reader.by_process.values() for event in events)
        facts = {event.name: event.value for event in events if isinstance(event, Fact)}
        refused = list(dict.fromkeys(_end_of(directory / "refused").splitlines()))
        text = _end_of(log).replace(f"{directory}/root", "")
        return Recording(layout, reader.ranks(), ending, status, text, facts, refused)

    def _set_constants(self, layout: TrialLayout, directory: Path) -> dict[str, str]:
        """Write the files that `--set` changes; return the stand-in for each."""
        replaced: dict[str, str] = {}
        if constants := self.command.constants_for(layout):
            script = find_source(self.command.target, self.cwd)
            for path, text in rewrite(script, constants).items():
                replaced[str(path)] = str(directory / f"{len(replaced)}.source")
                Path(replaced[str(path)]).write_bytes(text)
        return replaced

    def _write_settings(self, settings: Settings, directory: Path, mirror: Mirror | None) -> None:
        protection = {
            "network": self.sandbox.network,
            "ports": _ports_in_use(),
            "unshielded": self.sandbox.unshielded(directory, self.cwd) if mirror else None,
        }
        (directory / "settings").write_bytes(pickle.dumps((vars(settings), protection)))

    def _argv(self, layout: TrialLayout, mirror: Mirror | None) -> list[str]:
        argv, script = self.command.argv(layout), len(self.command.python)
        if mirror and argv[script] != "-m":
            # Python opens it before the shield is in place, and paths are often built from it.
            argv[script] = mirror.place(mirror.name(str(self.cwd / argv[script])))
        return argv

    def _environment(self, layout: TrialLayout, directory: Path) -> dict[str, str]:
        environment = {k: v for k, v in os.environ.items() if not _INHERITED.fullmatch(k)}
        paths = [str(_BOOT), *filter(None, [environment.get("PYTHONPATH")])]
        environment |= {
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
        if not self.gpus:
            environment["ACCELERATE_USE_CPU"] = "true"  # Or it takes no notice of other ranks.
        if self.sandbox.network != "open":
            environment["HF_HUB_OFFLINE"] = "1"  # Or it retries for long before it tries its cache.
        if self.sandbox.network == "closed":
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self.sandbox.outside:
            environment["SAMESTEP_CHECK_OUTSIDE"] = f"{directory} {self.sandbox.outside}"
        if not self.sandbox.overlaid:  # Python writes these past the shield.
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        return environment


def _end_of(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200_000))
        return file.read().decode(errors="replace")
    return ""


def _ports_in_use() -> set[int]:
    try:
        found: list[Any] = psutil.net_connections()
    except psutil.AccessDenied:  # macOS shows a user only their own.
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += process.net_connections()
    return {each.laddr.port for each in found if each.laddr and not each.raddr}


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


def _watch(
    process: "subprocess.Popen[bytes]",
    reader: Reader,
    layout: TrialLayout,
    timeout: float,
    torchrun: bool,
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
            if torchrun and not updates and reader.has_fact("spawned"):
                return "failed"  # Each of torchrun's processes is about to start all the ranks.
        ends = [events[-1].how if isinstance(events[-1], End) else None for events in ranks]
        everyone = len(ranks) >= layout.processes
        if everyone and "stopped" in ends and all(ends):
            return "stopped"
        if process.returncode is not None:
            return "failed" if process.returncode else "finished"
        silence = time.monotonic() - last_event
        waiting = everyone and silence > _IDLE and (silence > _SPINNING or _is_idle(process))
        if silence > timeout or waiting:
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
