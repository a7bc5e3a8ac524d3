"""Sends each step's logged values to the user's trackers, none of which can stop training."""

import inspect
import logging
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from samestep.errors import InputError, warn
from samestep.loggers.tensorboard import TensorBoard
from samestep.loggers.wandb import WeightsAndBiases

_ACCEPTED = (
    'Pass "tensorboard", "wandb", a `SummaryWriter`, the run that `wandb.init()` returns, or an '
    "object with a method `log(step, values)`."
)


class Logger(Protocol):
    """A tracker. docs/logging.md lists the methods that it may also have."""

    def log(self, step: int, values: Mapping[str, float], /) -> object: ...


class Trackers:
    """Construction only validates, so every rank can do it; rank 0 alone calls the methods."""

    def __init__(self, loggers: Any, directory: Path | None) -> None:
        several = isinstance(loggers, Sequence) and not isinstance(loggers, str | bytes)
        entries = loggers if several and not hasattr(loggers, "log") else [loggers]
        self._loggers = [_adapt(entry, directory) for entry in entries if entry is not None]
        self._started: list[Logger] = []
        self._warned: set[int] = set()

    def start(self, first_step: int) -> None:
        """Begin at `first_step`. Anything logged from that step on is about to be logged again."""
        for logger in self._loggers:
            try:
                if callable(start := getattr(logger, "start", None)):
                    start(first_step)
            except Exception as error:
                _report(logger, "to start", error, "Training goes on without it.")
            else:
                self._started.append(logger)

    def log_config(self, config: Mapping[str, Any]) -> None:
        for logger in self._started:
            self._call(logger, "to take the config", "log_config", dict(config))

    def log(self, step: int, row: Mapping[str, float | str], timing: Mapping[str, float]) -> None:
        if not self._started:
            return
        texts = {name: value for name, value in row.items() if isinstance(value, str)}
        values = {name: value for name, value in row.items() if name not in texts}
        times = {f"time/{name}": value for name, value in timing.items()}
        for logger in self._started:
            parts: dict[str, Any] = {"log": values, "log_text": texts, "log_time": times}
            if isinstance(logger, TensorBoard | WeightsAndBiases):
                parts = {"log": times | dict(row)}
            for method, part in parts.items():
                if part:
                    self._call(logger, f"at step {step}", method, step, dict(part))

    def flush(self) -> None:
        for logger in self._started:
            self._call(logger, "to flush", "flush")

    def close(self, ending: BaseException | None = None) -> None:
        """`ending` is what cut the run short, if anything did."""
        while self._started:
            logger = self._started.pop(0)
            try:
                if isinstance(logger, WeightsAndBiases):
                    logger.close(ending)
                elif callable(close := getattr(logger, "close", None)):
                    close()
            except Exception as error:
                _report(logger, "to close", error, "It may lack the last steps.")

    def _call(self, logger: Logger, when: str, name: str, *arguments: Any) -> None:
        try:
            if callable(method := getattr(logger, name, None)):
                method(*arguments)
        except Exception as error:
            if id(logger) not in self._warned:
                self._warned.add(id(logger))
                sequel = "Training goes on, and later steps are sent with no more warnings."
                _report(logger, when, error, sequel)


def _report(logger: Logger, when: str, error: Exception, sequel: str) -> None:
    warn(f"The tracker {type(logger).__name__} failed {when} with {error!r}. {sequel}")


def _adapt(entry: Any, directory: Path | None) -> Logger:
    if isinstance(entry, str):
        return _from_name(entry, directory)
    if _is_instance(entry, "torch.utils.tensorboard", "SummaryWriter"):
        return TensorBoard(entry)
    if _is_instance(entry, "wandb", "Run"):
        return WeightsAndBiases(entry, directory)
    if problem := _protocol_problem(entry):
        raise InputError(f"`loggers` holds {entry!r:.60}, {problem}. {_ACCEPTED}")
    logger: Logger = entry
    return logger


def _from_name(name: str, directory: Path | None) -> Logger:
    if name not in ("tensorboard", "wandb"):
        raise InputError(f"`loggers` holds {name!r}, which names no tracker. {_ACCEPTED}")
    # A W&B log folder in the working directory is found too, as a package with no origin.
    if (spec := find_spec(name)) is None or spec.origin is None:
        raise InputError(
            f'`loggers="{name}"` needs the {name} package, which is not installed. Run '
            f'`pip install {name}`, or `pip install ".[{name}]"` in a clone of samestep.'
        )
    if name == "wandb":
        return WeightsAndBiases(None, directory)
    if directory is None:
        raise InputError(
            '`loggers="tensorboard"` writes to the run\'s directory, and there is none. '
            "Pass `directory=`, or a `SummaryWriter` of your own."
        )
    return TensorBoard(directory / "tensorboard")


def _is_instance(entry: Any, module: str, name: str) -> bool:
    """Imports nothing: whoever made an instance has imported its class."""
    return isinstance(entry, getattr(sys.modules.get(module), name, ()))


def _protocol_problem(entry: Any) -> str | None:
    if isinstance(entry, type):
        return "which is a class and not an instance"
    if isinstance(entry, ModuleType):
        return "which is a module"
    if isinstance(entry, logging.Logger | logging.LoggerAdapter):
        return "whose `log` would take the step for a logging level"
    if not callable(getattr(entry, "log", None)):
        return "which has no `log` method"
    try:
        signature = inspect.signature(entry.log)
    except (TypeError, ValueError):
        return None
    try:
        bound = signature.bind(1, {})
    except TypeError:
        bound = None
    # Accelerate's trackers, among others, take the step second.
    if bound is None or bound.arguments.get("step") == {}:
        return f"whose method is `log({', '.join(signature.parameters)})`"
    return None
