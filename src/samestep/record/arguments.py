"""Digests of the script's arguments, which tell whether two runs were given the same options."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from samestep.config import flat_config, snake_case, without_places, without_secrets
from samestep.record.code import is_users_file

ALL, ONE = "arguments", "argument "

_FLAG = r"(use_|no_)?(cuda|amp|autocast|bf16|fp16|tf32|compile|ddp|fsdp|wandb)|verbose|quiet"
_FLAG += r"|distributed|(no_|disable_|enable_|show_)?(progress(_bar)?|tqdm)"
_FLAG += r"|(gradient|grad|activation)_checkpointing"
_OF_THE_MACHINE = re.compile(
    rf"(.*\.)?({_FLAG}"
    r"|(.*_)?(micro_?(batch|bs|tokens)(es|_size)?|accum(ulate|ulation)?(_steps)?|workers|n?gpus?)"
    r"|(mixed_)?precision|(.*_)?dtype|threads|(master_)?port"
    r"|(.*_)?(eval|val|valid|validation|test)[_.]?(batch(_?size)?|bs)"
    r"|(log|logging|print|save|checkpoint|ckpt)[_.]?(every\w*|steps|interval|freq|frequency)"
    r"|save_total_limit|save_top_k)"
)
_SWITCH = re.compile(r"true|false|none|yes|no|[01]", re.IGNORECASE)
_MACHINES_VALUE = re.compile(
    rf"{_SWITCH.pattern}|auto|[-\d, \[\]]*|(torch\.)?(b?float|bf|fp|tf)?(16|32|64)(-mixed|-true)?",
    re.IGNORECASE,
)
_NAMES_THE_RUN = re.compile(
    r"name|tags?|out|output|(.*\.)?((run|exp|experiment|job)[_.]?(name|id)|report_to|log_level"
    r"|(logging|save)_strategy|(wandb|logger)[_.](name|id|project|entity|group|tags|mode)"
    r"|(out|output|log|logging|save|run|exp|work|results?|cache)[_.]?(dir|directory|folder))"
)
_RESUMES = re.compile(r"(.*\.)?(resume(_from.*)?|ckpt_path)")
_OF_A_PLACE = re.compile(r"(.*[_.])?(dir|directory|folder|path|root|resume\w*)")
_OF_DATA = re.compile(
    r"(.*[_.])?(data|dataset|corpus|train|val|valid|validation|eval|test)"
    r"([_.]?(dir|folder|path|root|files?))?"
)
_OPTION = re.compile(r"(?:--|\+*(?=[\w.]+=[^=]))([A-Za-z][\w.-]*)(?:=(.*))?|-([A-Za-z])(.*)", re.S)
_NUMBER = re.compile(r"-?(\d{1,15}(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def is_incidental(name: str, value: Any) -> bool:
    """Whether an option only says where a run is, how it is laid out, or how often it reports."""
    name = snake_case(name)
    if _OF_THE_MACHINE.fullmatch(name):
        return bool(_MACHINES_VALUE.fullmatch(str(value)))  # `amp=0.5` is an amplitude.
    return bool(_NAMES_THE_RUN.fullmatch(name)) and not isinstance(value, int | float)


def is_left_out(name: str) -> bool:
    """Whether a variable is named like such an option, or like a secret."""
    return is_incidental(name, None) or not flat_config({name: "0"})


def argument_digests(directory: Path, *, is_resumed: bool) -> dict[str, str]:
    """Empty if the arguments are a tool's, as under pytest or in a notebook.

    A value may be a secret that nothing marks as one, so the digests are too short to confirm a
    guess. The 16 bits of all decide; an option's own 4 only serve to name it.
    """
    if not is_users_file(getattr(sys.modules.get("__main__"), "__file__", None)):
        return {}
    options: dict[str, list[Any]] = {}
    for name, text in _options(sys.argv[1:]):
        kept = flat_config({name: float(text) if _NUMBER.fullmatch(text) else text})
        # In `--act gelu --out gelu`, only one names the run's folder.
        if os.sep in text or _OF_A_PLACE.fullmatch(name):
            kept = without_places(kept, own=[directory])
        is_of_start = (is_resumed and _RESUMES.fullmatch(name)) or (name, text) == ("rank", "0")
        if kept and not (is_of_start or is_incidental(name, text)):
            # Data lies elsewhere on another machine, and its samples are compared anyway.
            is_data = (
                _OF_DATA.fullmatch(name) and os.path.exists(text) if name else os.path.isdir(text)
            )
            options.setdefault(name, []).extend([Path(text).name] if is_data else kept.values())
    named = {ONE + name: _digest(values)[0] for name, values in options.items() if name}
    return {ALL: _digest(sorted(options.items()))[:4]} | named


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each value with its option's name, which is empty if it has none. A flag's value is empty."""
    groups = [[""]]
    for argument in arguments:
        match, (last, *values) = _OPTION.fullmatch(argument), groups[-1]
        if last and not values and not argument.startswith("--"):
            # A secret may look like `-x`, and any value like `x=1`.
            is_secret = not without_secrets(f"{last}=x")
            is_flag = re.fullmatch(_FLAG, last) or _RESUMES.fullmatch(last)
            match = None if is_secret or not (is_flag or argument.startswith("-")) else match
        if match and without_secrets(name := match[1] or match[3]) == name:
            own = match[2] or match[4]
            groups += [[snake_case(name), own], [""]] if own else [[snake_case(name)]]
        else:
            groups[-1].append(argument)
    for name, *values in groups:
        is_bare = re.fullmatch(_FLAG, name) and values and not _SWITCH.fullmatch(values[0])
        if name and (is_bare or not values):
            values.insert(0, "")
        # What follows the value of an option that is left out may be a positional argument.
        is_dropped = is_left_out(name) or _RESUMES.fullmatch(name)
        rest = "" if is_dropped and not name.endswith(("gpus", "devices", "tags")) else name
        yield from ((rest if nth else name, value) for nth, value in enumerate(values))


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
