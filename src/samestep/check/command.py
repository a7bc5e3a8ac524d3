"""The user's command: validated once, then filled in for each layout."""

import difflib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .constants import parse_constants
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
    constants: Mapping[str, str] = field(default_factory=dict)

    def argv(self, layout: TrialLayout) -> list[str]:
        return [*self.python, *self.target, *(_fill(text, layout) for text in self.arguments)]

    def constants_for(self, layout: TrialLayout) -> dict[str, str]:
        return {name: _fill(text, layout) for name, text in self.constants.items()}


def _fill(text: str, layout: TrialLayout) -> str:
    def value(match: re.Match[str]) -> str:
        return str(getattr(layout, match[1])) if match[1] in PLACEHOLDERS else match[0]

    return _PLACEHOLDER.sub(value, text)


def parse_command(
    words: Sequence[str], layouts: Sequence[TrialLayout], cwd: Path, settings: Sequence[str] = ()
) -> Command:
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
    constants = parse_constants(settings)
    command = Command(tuple(python), tuple(rest[:length]), tuple(rest[length:]), constants)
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
    for argument in (*command.arguments, *command.constants.values()):
        for name in _PLACEHOLDER.findall(argument):
            if name not in PLACEHOLDERS:
                close = difflib.get_close_matches(name.lower(), PLACEHOLDERS, 1, 0.5)
                hint = f" Did you mean {{{close[0]}}}?" if close else ""
                raise CheckError(f"{{{name}}} is an unknown placeholder.{hint} Known: {known}.")
    seen: dict[tuple[object, ...], TrialLayout] = {}
    for layout in layouts:
        given = (*command.argv(layout), *command.constants_for(layout).values())
        other = seen.setdefault((layout.processes, *given), layout)
        if other != layout:
            raise CheckError(
                f"{other} and {layout} would run the very same command, because it has no "
                "placeholder that tells them apart. Pass the layout to the script's own options, "
                "as in: train.py --batch-size {micro_batch} --accum {accumulation}. If the layout "
                "is a constant in the file, use --set NAME={micro_batch}."
            )


def visible_gpus(command: Command) -> list[str]:
    """The GPUs that the script's own torch can use, as CUDA_VISIBLE_DEVICES names them."""
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")):
        return []  # Asking torch costs seconds.
    question = [command.python[0], "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        answer = subprocess.run(question, capture_output=True, text=True, timeout=120, check=True)
        count = int(answer.stdout.split()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        return []  # The first run will show what is wrong with torch.
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(number) for number in range(count)]
