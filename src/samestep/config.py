"""`config=`: an experiment's settings as flat JSON, without its layout and its secrets."""

import dataclasses
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from samestep.errors import InputError

Config = dict[str, Any]

# Scripts pass all their options, and these may change between the attempts of one experiment.
LAYOUT_KEYS = frozenset({
    "micro_batch", "micro_batch_size", "micro_tokens", "accumulation", "accumulate_grad_batches",
    "gradient_accumulation_steps", "per_device_train_batch_size", "per_device_eval_batch_size",
    "processes", "world_size", "local_rank", "device", "devices", "workers", "num_workers",
    "prefetch_factor", "num_nodes", "accelerator", "eval_accumulation_steps",
    "dataloader_num_workers", "directory", "output_dir", "default_root_dir", "logging_dir",
    "resume", "resume_from", "resume_from_checkpoint", "ckpt_path",
})  # fmt: skip
_SECRET = re.compile(r"token|(.*_)?((hf|hub|auth|access|api)_token|(api|secret|access)_key)"
                     r"|(.*_)?(password|secret)")  # fmt: skip
_MOST_NUMBERS = 10_000


def flat_config(given: Any, directory: Path | None = None) -> Config | None:
    """Nested names are joined by dots. A value that only names `directory` is left out."""
    if given is None:
        return None
    if _fields(given) is None:
        raise InputError(
            f"`config` is a {type(given).__name__}. Pass a dict, a dataclass or a Namespace."
        )
    config: Config = {}
    for key, value in _flattened(given, ""):
        if key in config:
            raise InputError(f"`config` has two values for `{key}`. Rename one.")
        if not (directory and _names(value, directory)):
            config[key] = value
    return config


def config_changes(saved: Config | None, current: Config | None) -> list[str]:
    """A line for each key that differs. A checkpoint that stored no config takes any."""
    if saved is None:
        return []
    if current is None:
        return ["the run had a `config`, and now has none"]
    return [
        f"the config's `{key}` was {_shown(saved, key)}, now {_shown(current, key)}"
        for key in saved | current
        if key not in saved or key not in current or saved[key] != current[key]
    ]


def _shown(config: Config, key: str) -> str:
    return f"{config[key]!r:.120}" if key in config else "absent"


def _names(value: Any, directory: Path) -> bool:
    if not isinstance(value, str) or not value:
        return False
    return os.path.abspath(os.path.expanduser(value)) == os.path.abspath(directory)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (fields := _fields(value)) is None:
        yield path, _plain(value, path)
        return
    for name, item in fields.items():
        word = str(name).lower().replace("-", "_")
        if word not in LAYOUT_KEYS and not (isinstance(item, str) and _SECRET.fullmatch(word)):
            yield from _flattened(item, f"{path}.{name}" if path else str(name))


def _plain(value: Any, path: str) -> Any:
    """As JSON gives it back, and the same in every process."""
    if isinstance(value, Enum):
        return _plain(value.value, path)
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return value.__qualname__
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= _MOST_NUMBERS:
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if _fields(value) is not None:
        return dict(_flattened(value, ""))
    if isinstance(value, Sequence | Set) and not isinstance(value, range | bytes):
        items = [_plain(item, path) for item in value]
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    if hasattr(value, "tolist") or re.search(r" at 0x|\.\.\.", text := repr(value)):
        raise InputError(
            f"`{path}` in `config` is a {type(value).__name__}, which cannot be stored and "
            "compared. Leave it out, or pass what it is made from."
        )
    return text
