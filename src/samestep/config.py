"""`config=`: an experiment's settings as flat JSON, without its layout and its secrets."""

import dataclasses
import inspect
import json
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from samestep.errors import InputError

Config = dict[str, Any]

# Scripts pass all their options, and these may change between the attempts of one experiment.
_LAYOUT_KEYS = frozenset({
    "micro_batch", "micro_batch_size", "micro_tokens", "accumulation", "accumulate_grad_batches",
    "gradient_accumulation_steps", "per_device_train_batch_size", "per_device_eval_batch_size",
    "processes", "world_size", "local_rank", "device", "devices", "workers", "num_workers",
    "prefetch_factor", "num_nodes", "accelerator", "eval_accumulation_steps",
    "dataloader_num_workers", "num_processes", "global_rank", "node_rank", "gpu", "gpus", "n_gpu",
    "num_gpus", "distributed", "grad_accum", "grad_accum_steps", "accum_iter",
})  # fmt: skip
_LAYOUT_TEXT = re.compile(r"((auto|none|[a-z]pu|cuda|mps|xla|mtia|mlu|musa)(:\d+)?|[-\d, \[\]])*")
_MACHINE_KEYS = (
    "logging_dir", "default_root_dir", "dist_url", "dist_backend", "master_addr", "master_port",
    "distributed_state",
)  # fmt: skip
_FOLDER_KEYS = ("directory", "output_dir")
_RESUME_KEYS = ("resume", "resume_from", "resume_from_checkpoint")
_ISSUERS = (
    "api secret access private auth bearer refresh sas ssh license hf hub huggingface wandb comet "
    "neptune mlflow clearml kaggle github gh gitlab openai anthropic gemini google gcp azure aws "
    "aws_session slack discord telegram"
).replace(" ", "|")
_SECRET = re.compile(
    rf"token|pass|pat|pin|\w*passw(or)?d|(\w*_)?(({_ISSUERS})_?(tokens?|keys?(_id)?|pat)|pwd"
    r"|passphrase|passcode|(db|user|smtp|proxy)_(pass|pw|pin)|secrets?|credentials?|creds|auth"
    r"|authorization|cookies?|webhook(_url)?)"
)
_MAY_BE_SECRET = re.compile(r"(.*_)?(tokens?|keys?|pat|pass)")
"""As often a setting, such as `eos_token` or `label_key`, so the value decides."""
_SECRET_TEXT = re.compile(
    r"(?<![A-Za-z0-9])((hf|gh[pousr]|github_pat|gsk)_[A-Za-z0-9]{16}|sk-[\w-]{,200}[A-Za-z0-9]{20}"
    r"|(sk-proj|sk-ant|glpat|xox[abprs])-[\w-]{10}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30}"
    r"|eyJ[\w-]{8,}\.[\w-]+\.|Bearer [\w.-]{16})[\w.-]*"
    r"|https://(hooks\.|\S{,200}/webhook)\S*|-----BEGIN [A-Z ]*PRIVATE KEY(?s:.*)"
    # An entry of a connection string, of JSON or of a `repr`.
    rf"|(?<![\w/])(?i:{_SECRET.pattern}|accountkey|sharedaccess\w+)(=|[\"']: ?)"
    r"(?!(\d{1,3}|True|False)([,;&)\s]|$))"
    r"""("[^"]*"|'[^']*'|\{[^}]*\}|((?!,[\w.]+=)[^;&\s])*)"""
)
_CREDENTIALS = re.compile(
    r"(?<=://)[^/:@\s]*:[^/\s]*@"
    r"|(?<=[?&])([\w-]*[-_])?(token|signature|sig|credential|api_?key|password)=[^&\s]*",
    re.IGNORECASE,
)
_MOST_NUMBERS = 10_000


def flat_config(given: Any) -> Config | None:
    """Nested names are joined by dots."""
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
        config[key] = value
    return config


def without_places(
    config: Config | None, *, roots: Iterable[Any] = (), own: Sequence[Any] = (), loads: Any = None
) -> Config | None:
    """Without what says where the run is.

    A name alone proves nothing, since `directory` may be a dataset's, and `ckpt_path` a teacher's.

    Args:
        roots: Folders that the run writes below, perhaps among other things.
        own: Folders that it saves its checkpoints in.
        loads: The checkpoint, or the run, that it goes on from.
    """
    folders = _paths([*roots, *own])
    saved_in = [each for each in _paths(own) if not Path.cwd().is_relative_to(each)]

    def is_place(word: str, value: Any) -> bool:
        if not (value and isinstance(value, str)):
            is_named = word in (*_FOLDER_KEYS, *_RESUME_KEYS, "ckpt_path")
            return is_named and not isinstance(value, list)
        (path,) = _paths([value])
        if word in _FOLDER_KEYS:
            return any(each.is_relative_to(path) for each in folders)
        if word in _RESUME_KEYS and re.fullmatch(r"[\w-]+", value):
            return True  # How to resume, as in "latest".
        if word in (*_RESUME_KEYS, "ckpt_path"):
            is_own = path in (*folders, *_paths([loads])) or any(map(path.is_relative_to, saved_in))
            return is_own or value in ("last", "latest", "best", "hpc")
        return path in folders

    return config and {k: v for k, v in config.items() if not is_place(_word(k), v)}


def ranks_in(config: Config | None) -> dict[str, Any]:
    """What may be a process's number, or an adapter's rank. One process alone cannot tell."""
    return {key: value for key, value in (config or {}).items() if _word(key) == "rank"}


def without_credentials(text: str) -> str:
    """A URL may hold a password, or a signature that expires."""
    return _CREDENTIALS.sub("", text) if "://" in text else text


def without_secrets(text: str) -> str:
    """Without the parts whose shape shows them to be secrets."""
    return _SECRET_TEXT.sub("", without_credentials(text))


def snake_case(name: str) -> str:
    return re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", name).lower()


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


def _paths(values: Iterable[Any]) -> list[Path]:
    given = (str(each) for each in values if each and isinstance(each, str | os.PathLike))
    return [Path(os.path.abspath(os.path.expanduser(without_credentials(each)))) for each in given]


def _word(key: Any) -> str:
    """A key's last part, in snake case."""
    return snake_case(str(key).rpartition(".")[2])


def _is_left_out(key: str, value: Any) -> bool:
    word = _word(key)
    if _SECRET.fullmatch(word) or _SECRET.fullmatch(snake_case(key).replace(".", "_")):
        # `token` may be a number in the vocabulary, or a group of settings.
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        is_count = is_number and word.endswith(("token", "tokens", "pat", "secret", "secrets"))
        return not (is_count or (word == "token" and _fields(value)))
    if word in _LAYOUT_KEYS:
        # As a group of settings, or with other text, the name means something else.
        items = value if isinstance(value, list | tuple) else [value]
        return all(
            _LAYOUT_TEXT.fullmatch(each.lower()) if isinstance(each, str) else not _fields(each)
            for each in items
        )
    return word in _MACHINE_KEYS


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)] + _other_attributes(value)
        return {name: getattr(value, name) for name in names}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if _is_module(value) and not any(True for _ in value.parameters()):
        # Its `repr` may show none of its options, as a loss's does not.
        own = {n: v for n, v in vars(value).items() if not n.startswith("_") and n != "training"}
        parts = dict(value.named_buffers(recurse=False)) | dict(value.named_children())
        return {"class": type(value)} | own | parts
    return value if isinstance(value, Mapping) else None


def _other_attributes(value: Any) -> list[str]:
    """Of a dataclass: those with no annotation, and those set later. Properties are derived."""
    return [
        name
        for name in dir(value)
        if not name.startswith("_")
        and name not in value.__dataclass_fields__
        and not hasattr(type(inspect.getattr_static(type(value), name, None)), "__get__")
    ]


def _is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_known_by_name(function: Any) -> bool:
    if inspect.ismethod(function):
        return isinstance(function.__self__, type)
    held = (getattr(function, n, None) for n in ("__closure__", "__defaults__", "__kwdefaults__"))
    name = function.__qualname__
    return not (name.endswith("<lambda>") or ("<locals>" in name and any(held)))


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (fields := _fields(value)) is None:
        yield path, _plain(value, path)
        return
    for nth, (name, item) in enumerate(fields.items(), 1):
        own = str(name) if without_secrets(str(name)) == str(name) else f"item {nth}"
        if not _is_left_out(key := f"{path}.{own}" if path else own, item):
            yield from _flattened(item, key)


def _looks_random(text: str) -> bool:
    runs = re.findall(r"[A-Za-z0-9+/-]{16,}", text)
    return any(len(re.findall(r"[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]", run)) > 3 for run in runs)


def _plain(value: Any, path: str) -> Any:
    """As JSON gives it back, and the same in every process."""
    if isinstance(value, Enum):
        return _plain(value.value, path)
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        if isinstance(value, type) or _is_known_by_name(value):
            return value.__qualname__
        raise InputError(
            f"`{path}` in `config` is {value.__qualname__}, whose name does not tell what it "
            "computes. Pass a top-level function, a `functools.partial` of one, or its settings."
        )
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= _MOST_NUMBERS:
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str | os.PathLike):
        # None, which is also what the option holds in a start that is not given the secret.
        if _MAY_BE_SECRET.fullmatch(_word(path)) and _looks_random(str(value)):
            return None
        return without_secrets(str(value)) or (None if value else "")
    if _fields(value) is not None:
        return dict(_flattened(value, ""))
    if isinstance(value, Sequence | Set) and not isinstance(value, range | bytes):
        items = [_plain(item, path) for item in value]
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    is_opaque = hasattr(value, "tolist") or _is_module(value)
    if is_opaque or re.search(r" at 0x|\.\.\.", text := repr(value)):
        raise InputError(
            f"`{path}` in `config` is a {type(value).__name__}, which cannot be stored and "
            "compared. Leave it out, or pass what it is made from."
        )
    return without_secrets(text)
