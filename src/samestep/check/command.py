"""The user's command: validated once, then filled in for each layout."""

import difflib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import CheckError
from .layouts import TrialLayout

PLACEHOLDERS = ("processes", "micro_batch", "accumulation", "batch_size")
# A bare word in braces. JSON has quotes or colons there, and ${name} belongs to Hydra.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")
_PYTHON = re.compile(r"python[0-9.]*(\.exe)?")
_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "fabric", "srun", "mpirun"}
_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class Command:
    python: tuple[str, ...]
    """The interpreter and its own options."""
    target: tuple[str, ...]
    """The script, or `-m` and a module."""
    arguments: tuple[str, ...]

    def argv(self, layout: TrialLayout) -> list[str]:
        def value(match: re.Match[str]) -> str:
            return str(getattr(layout, match[1])) if match[1] in PLACEHOLDERS else match[0]

        return [*self.python, *self.target, *(_PLACEHOLDER.sub(value, a) for a in self.arguments)]


def parse_command(words: Sequence[str], layouts: Sequence[TrialLayout], cwd: Path) -> Command:
    python, rest = _split_interpreter(list(words))
    if not rest or rest == ["-m"]:
        raise CheckError(
            "No script was given. Put it after the options, as in: samestep check --batch-size 12 "
            "-- train.py --batch-size {micro_batch} --accum {accumulation}"
        )
    length = 2 if rest[0] == "-m" else 1
    name = rest[length - 1]
    if name in _LAUNCHER_MODULES or (name in _LAUNCHERS and not (cwd / name).is_file()):
        raise CheckError(
            f"The command starts with {name}, but the check starts the processes itself. "
            "Give only the script and its arguments."
        )
    if length == 1 and not (cwd / name).exists():
        raise CheckError(f"The script {name} does not exist (looked from {cwd}).")
    command = Command(tuple(python), tuple(rest[:length]), tuple(rest[length:]))
    _check_placeholders(command, layouts)
    return command


def _split_interpreter(words: list[str]) -> tuple[list[str], list[str]]:
    python = [sys.executable]
    if words and _PYTHON.fullmatch(Path(words[0]).name):
        name = words.pop(0)
        if name not in ("python", "python3"):
            found = shutil.which(name)
            if found is None:
                raise CheckError(f"The interpreter {name} was not found.")
            python = [os.path.abspath(found)]
    while words and words[0].startswith("-") and words[0] != "-m":
        option = words.pop(0)
        if not re.fullmatch(r"-[uBOPsqb]+|-[XW].*", option):
            raise CheckError(
                f"The check cannot observe Python started with {option}. The command must be a "
                "script or -m and a module, then its arguments; the check's options go before --."
            )
        python.append(option)
        if option in ("-X", "-W") and words:
            python.append(words.pop(0))
    return python, words


def _check_placeholders(command: Command, layouts: Sequence[TrialLayout]) -> None:
    known = ", ".join(f"{{{name}}}" for name in PLACEHOLDERS)
    for argument in command.arguments:
        for name in _PLACEHOLDER.findall(argument):
            if name not in PLACEHOLDERS:
                close = difflib.get_close_matches(name.lower(), PLACEHOLDERS, 1, 0.5)
                hint = f" Did you mean {{{close[0]}}}?" if close else ""
                raise CheckError(f"{{{name}}} is an unknown placeholder.{hint} Known: {known}.")
    seen: dict[tuple[object, ...], TrialLayout] = {}
    for layout in layouts:
        other = seen.setdefault((layout.processes, *command.argv(layout)), layout)
        if other != layout:
            raise CheckError(
                f"{other} and {layout} would run the very same command, because it has no "
                "placeholder that tells them apart. Pass the layout to the script's own options, "
                "as in: train.py --batch-size {micro_batch} --accum {accumulation}"
            )


def count_gpus(command: Command) -> int:
    """The GPUs that the script's own torch can use."""
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")):
        return 0  # Asking torch costs seconds.
    question = [command.python[0], "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        answer = subprocess.run(question, capture_output=True, text=True, timeout=120, check=True)
        return int(answer.stdout.split()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        return 0  # The first run will show what is wrong with torch.


def require_gpus(layouts: Sequence[TrialLayout], gpus: int) -> None:
    widest = max(layouts, key=lambda layout: layout.processes)
    if 0 < gpus < widest.processes:
        raise CheckError(
            f"{widest} needs {widest.processes} processes but this machine has {gpus} GPU(s), and "
            "processes cannot share one. Use fewer processes, or check on the CPU: "
            "CUDA_VISIBLE_DEVICES= samestep check ..."
        )
