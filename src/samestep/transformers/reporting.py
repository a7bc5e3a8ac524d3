"""Names the step's size where Trainer would name a micro-batch's."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from samestep.config import Config
from samestep.data.ramp import Ramp
from samestep.transformers import compat


def _size(keywords: Mapping[str, Any]) -> dict[str, int | str]:
    """A ramp comes as text, which every tracker takes."""
    given = (name for name in ("batch_size", "batch_tokens") if name in keywords)
    sizes = {f"train_{name}": Ramp.of(name, keywords[name]).plain for name in given}
    return {name: size if isinstance(size, int) else str(size) for name, size in sizes.items()}


def showing_run(args: Any, keywords: Mapping[str, Any], config: Config | None) -> Any:
    """Trackers take their configuration from `args.to_dict()` as training begins."""
    sizes = {f"total_{name}": size for name, size in _size(keywords).items()}
    return compat.replaced(args, "to_dict", partial(_with, args, sizes, config or {}))


def _with(args: Any, sizes: dict[str, int | str], config: Config) -> dict[str, Any]:
    """A key that is also an argument's name, with another value, must not hide that."""
    own: dict[str, Any] = type(args).to_dict(args) | sizes
    return own | {k if own.get(k, v) == v else f"config.{k}": v for k, v in config.items()}


def correct_card(path: Path, keywords: Mapping[str, Any]) -> None:
    """Put the trainer's keywords in the place of the arguments that they stand for."""
    card = path.read_text(encoding="utf-8")
    for name, size in _size(keywords).items():
        card = re.sub(r"(?m)^- total_train_batch_size: .*\n", "", card)
        lines = f"- {name}: {size}\n- total_{name}: {size}"
        card = re.sub(r"(?m)^- train_batch_size: .*$", lines, card)
    for keyword, name in (("epochs", "num_epochs"), ("steps", "training_steps")):
        if keyword in keywords:
            card = re.sub(r"(?m)^- num_epochs: .*$", f"- {name}: {keywords[keyword]}", card)
    if "seed" in keywords:
        card = re.sub(r"(?m)^- seed: .*$", rf"\g<0>\n- data_seed: {keywords['seed']}", card)
    path.write_text(card, encoding="utf-8")
