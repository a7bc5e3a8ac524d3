"""What a script reports: logged values, checkpoints, and printed numbers."""

import builtins
import contextlib
import functools
import logging
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ..events import Log, Printed
from .forwards import Forwards
from .journal import Journal
from .patching import Call, argument, when_imported, wrap
from .saves import Saves
from .sketch import tensors_in
from .updates import Optimizers

_STEP_FIELDS = ("step", "global_step", "iter", "iteration", "update")
_MOST_LINES = 20_000


def _numbers(values: Any, prefix: str = "") -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in values.items() if isinstance(values, Mapping) else ():
        if isinstance(value, Mapping):
            found |= _numbers(value, f"{prefix}{key}/")
        elif not isinstance(value, str | bool):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                detached = value.detach() if isinstance(value, torch.Tensor) else value
                found[f"{prefix}{key}"] = float(detached)
    return found


class Outputs:
    def __init__(self, journal: Journal, forwards: Forwards, optimizers: Optimizers) -> None:
        self._journal, self._forwards, self._optimizers = journal, forwards, optimizers
        self._printing, self._printed = False, 0
        self._logging = False
        self._lines: dict[str, str | None] = {}
        self._rows = 0
        Saves(journal)
        wrap(builtins, "print", self._print)
        with contextlib.suppress(AttributeError):
            wrap(sys.stdout, "write", self._write)
        wrap(logging.Logger, "handle", self._handle)
        for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            when_imported(module, self._watch_tensorboard)
        for package in ("lightning.fabric", "lightning_fabric"):
            when_imported(f"{package}.loggers.logger", self._watch_lightning_loggers)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            when_imported(
                f"{package}.core.module", lambda m: wrap(m.LightningModule, "log", self._named)
            )
            when_imported(
                f"{package}.trainer.trainer", lambda m: wrap(m.Trainer, "__init__", self._configure)
            )
        when_imported("wandb.sdk.wandb_run", lambda m: self._watch(m.Run, "log", "W&B", "data"))
        when_imported("tqdm.std", self._watch_progress_bars)
        when_imported("mlflow", self._watch_mlflow)
        when_imported("accelerate.accelerator", self._watch_accelerate)
        when_imported("transformers.trainer", self._watch_trainer)

    def _sink(self, owner: Any, name: str, sink: str, read: Call) -> None:
        """Record each call of a logging function, unless another one is making it."""

        def around(original: Call, *args: Any, **kwargs: Any) -> Any:
            if self._logging:
                return original(*args, **kwargs)
            self._emit(sink, *read(functools.partial(argument, args, kwargs)))
            self._logging = True
            try:
                return original(*args, **kwargs)
            finally:
                self._logging = False

        wrap(owner, name, around)

    def _emit(self, sink: str, row: Any, x: Any) -> None:
        values = _numbers(row)
        if x is None:
            own = [v for key, v in values.items() if key.rpartition("/")[2] in _STEP_FIELDS]
            x = own[0] if own else self._rows if sink == "W&B" else None
        self._rows += 1
        line = self._journal.line()
        where = {
            key: self._lines.get(key.removesuffix("_step").removesuffix("_epoch"), line)
            for key in values
        }
        self._journal.emit(
            Log(values, _numbers({"x": x}).get("x"), sink, where, self._journal.guard())
        )

    def _watch(self, owner: Any, name: str, sink: str, keyword: str) -> None:
        self._sink(owner, name, sink, lambda get: (get(1, keyword), get(2, "step")))

    def _watch_tensorboard(self, module: Any) -> None:
        for name, tag, value in (
            ("add_scalar", "tag", "scalar_value"),
            ("add_scalars", "main_tag", "tag_scalar_dict"),
        ):

            def read(get: Call, tag: str = tag, value: str = value) -> tuple[Any, Any]:
                return {get(1, tag): get(2, value)}, get(3, "global_step")

            self._sink(module.SummaryWriter, name, "TensorBoard", read)

    def _watch_lightning_loggers(self, module: Any) -> None:
        def subclassed(logger: Any, /, **kwargs: Any) -> None:
            super(module.Logger, logger).__init_subclass__(**kwargs)
            if "log_metrics" in vars(logger):
                self._watch(logger, "log_metrics", logger.__name__, "metrics")

        module.Logger.__init_subclass__ = classmethod(subclassed)

    def _named(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self._lines[argument(args, kwargs, 1, "name")] = self._journal.line()
        return original(*args, **kwargs)

    def _watch_mlflow(self, module: Any) -> None:
        self._sink(module, "log_metrics", "MLflow", lambda get: (get(0, "metrics"), get(1, "step")))
        self._sink(
            module,
            "log_metric",
            "MLflow",
            lambda get: ({get(0, "key"): get(1, "value")}, get(2, "step")),
        )

    def _watch_accelerate(self, module: Any) -> None:
        def trimmed(original: Call, *args: Any, **kwargs: Any) -> Any:
            # It can only trim what has a row per sample, and not a sum or a mean.
            rows = [len(forward.rows) for forward in self._forwards.recent if forward.entry][-1:]
            tensors = list(tensors_in((args[1:], kwargs)))
            if not tensors or any(t.dim() and [len(t)] >= rows for t in tensors):
                self._journal.fact("gather_for_metrics")
            return original(*args, **kwargs)

        self._watch(module.Accelerator, "log", "Accelerate's trackers", "values")
        wrap(module.Accelerator, "gather_for_metrics", trimmed)

    def _watch_trainer(self, module: Any) -> None:
        def read(get: Call) -> tuple[Any, Any]:
            return get(1, "logs"), get(0, "self").state.global_step

        self._sink(module.Trainer, "log", "Trainer", read)
        wrap(module.Trainer, "__init__", self._configure)

    def _configure(self, original: Call, *args: Any, **kwargs: Any) -> None:
        self._journal.fact("configured")
        original(*args, **kwargs)

    def _show(self, text: Call, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Record a line that has a number, unless it only repeats a log or another such call."""
        evaluating = self._forwards.evaluating
        begun = evaluating or (self._optimizers.exist and self._journal.rank == 0)
        if not begun or self._printing or (self._logging and not evaluating):
            return original(*args, **kwargs)
        self._printing = True
        try:
            result = original(*args, **kwargs)
            with contextlib.suppress(TypeError, ValueError):
                if re.search(r"\d", line := text()[:2000]) and self._printed < _MOST_LINES:
                    self._printed += 1
                    self._journal.emit(Printed(line, self._journal.author_of(line), evaluating))
            return result
        finally:
            self._printing = False

    def _print(self, original: Call, *args: Any, **kwargs: Any) -> None:
        self._show(lambda: " ".join(map(str, args)), original, *args, **kwargs)

    def _write(self, original: Call, text: str) -> Any:
        redraws = "\r" in text or "\x1b" in text  # A progress bar.
        return self._show(
            lambda: "" if redraws or " " not in text.strip() else text, original, text
        )

    def _handle(self, original: Call, logger: logging.Logger, record: logging.LogRecord) -> None:
        self._show(record.getMessage, original, logger, record)

    def _watch_progress_bars(self, module: Any) -> None:
        def around(field: str, original: Call, bar: Any, /, *args: Any, **kwargs: Any) -> None:
            def text() -> str:
                return str(getattr(bar, field, "")) if self._journal.caller() else ""

            self._show(text, original, bar, *args, **kwargs)

        for name, field in (("set_postfix", "postfix"), ("set_description", "desc")):
            wrap(module.tqdm, name, functools.partial(around, field))
            wrap(module.tqdm, f"{name}_str", functools.partial(around, field))
