"""Reports the step's size and loss, where Trainer would report a micro-batch's."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from samestep.config import Config
from samestep.data.feed import Feed
from samestep.data.groups import group_sizes
from samestep.data.ramp import Ramp
from samestep.errors import InputError, warn
from samestep.transformers import compat
from samestep.transformers.stepping import Stepper, mean_of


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


def correct_losses(logs: dict[str, float], stepper: Stepper, done: int) -> None:
    """Trainer's own running sum is float32, and makes up a loss for a step that had none."""
    if "loss" in logs and "learning_rate" in logs:
        logs["loss"] = mean_of(stepper.unlogged)
        logs |= {name: mean_of(each) for name, each in stepper.unlogged_terms.items()}
        logs |= stepper.sources_seen(done)
        stepper.unlogged.clear()
        stepper.unlogged_terms.clear()
    elif "train_loss" in logs and "train_runtime" in logs:
        logs["train_loss"] = mean_of(stepper.losses)
        logs |= stepper.sources_seen(done)


def check_log_in_loss(trainer: Any, feed: Feed, logs: dict[str, float]) -> None:
    fix = 'Return such values as `Mean`s in a dict beside "loss", or gather them first.'
    if not trainer.model.training:
        warn(f"`log` inside an evaluation's loss records single batches of rank 0. {fix}")
        return
    number = trainer.state.global_step + 1
    step, group = feed.step(number), feed.plan.norm_group
    pieces = sum(map(len, step.shares))
    if group:  # Each may need a micro-batch of its own.
        pieces = len(group_sizes(len(step.samples.indices), group))
    if pieces > 1:
        raise InputError(
            f"`log` was called inside `compute_loss` with {list(logs)}, but step {number} is "
            f"cut into {pieces} micro-batches, so one of them would pass for the step. {fix}"
        )
