"""Weights & Biases, through its own client.

The client hands rows to a service process, which drops what it holds when it is signalled or
killed. Those rows are sent again from `metrics.jsonl`.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.loggers.compat import define_literal_metric
from samestep.loggers.metrics_file import rows_from

_AXIS = "step"
_ID, _UNDELIVERED = "run-id", "undelivered-from"


class WeightsAndBiases:
    """Logs to the user's run, which stays open, or else to a run of its own."""

    def __init__(self, run: Any, directory: Path | None) -> None:
        self._run = run
        self._directory = directory
        self._owns_run = False
        self._first_undelivered = 1
        self._defined: set[str] = set()

    def start(self, first_step: int) -> None:
        import wandb

        self._first_undelivered = first_step if first_step > 1 else 0
        if self._owns_run and self._directory is None:
            self._use(wandb.init(id=self._run.id, resume="allow"))  # For a `log` after the run.
            return
        if not self._owns_run:
            self._run = self._run or wandb.run
            self._owns_run = self._run is None
        if not self._owns_run or self._directory is None:
            self._use(self._run or wandb.init())
            return
        folder = self._directory / "wandb"
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _read(folder / _ID) if first_step > 1 else ""
        options: dict[str, Any] = {"id": earlier, "resume": "allow"} if earlier else {}
        self._use(wandb.init(dir=self._directory, **options))
        # The file outlasts an attempt that was killed before W&B had taken everything.
        left = int(_read(folder / _UNDELIVERED) or first_step)
        self._first_undelivered = min(self._first_undelivered, left)
        (folder / _ID).write_text(self._run.id)
        (folder / _UNDELIVERED).write_text(str(self._first_undelivered))
        self._send_undelivered()

    def log_config(self, config: Mapping[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def log(self, step: int, values: Mapping[str, float | str]) -> None:
        try:
            self._send(step, values)
        except ConnectionError:
            if self._directory is None:
                raise  # Otherwise `close` sends the row.

    def close(self, ending: BaseException | None) -> None:
        from wandb.errors import Error

        try:
            if self._owns_run:
                self._run.finish(exit_code=_exit_code(ending))
            elif self._directory is not None:
                self._require_service()
        except (ConnectionError, Error):
            if self._directory is None:
                raise
            self._reopen()
            self._send_undelivered()
            if self._owns_run or ending is not None:
                self._run.finish(exit_code=_exit_code(ending))
        if self._owns_run and self._directory is not None:
            (self._directory / "wandb" / _UNDELIVERED).unlink(missing_ok=True)

    def _require_service(self) -> None:
        """`define_metric` raises once the connection is lost, unless the user has finished."""
        from wandb.errors import UsageError

        with suppress(UsageError):
            self._run.define_metric(_AXIS)

    def _reopen(self) -> None:
        import wandb

        lost = self._run.settings
        with suppress(ConnectionError, wandb.Error):
            wandb.teardown()
        where = {"dir": lost.root_dir, "project": lost.project, "entity": lost.entity}
        self._use(wandb.init(id=lost.run_id, resume="allow", mode=lost.mode, **where))

    def _use(self, run: Any) -> None:
        self._run = run
        self._defined.clear()
        run.define_metric(_AXIS)

    def _send_undelivered(self) -> None:
        assert self._directory is not None
        # A run that the server has resumed says how far it got.
        delivered = self._run.summary.get(_AXIS, -1) if self._run.resumed else -1
        for step, values in rows_from(self._directory, max(self._first_undelivered, delivered + 1)):
            self._send(step, values)

    def _send(self, step: int, values: Mapping[str, float | str]) -> None:
        # Name by name: defining "*" would also move the user's own charts to our axis.
        for name in values.keys() - self._defined:
            if "*" in name:
                define_literal_metric(self._run, name, _AXIS)
            else:
                self._run.define_metric(name, step_metric=_AXIS)
            self._defined.add(name)
        # `log(step=)` drops rows that go backwards, as those after a resume do.
        self._run.log({**values, _AXIS: step})


def _exit_code(ending: BaseException | None) -> int:
    if isinstance(ending, SystemExit) and isinstance(ending.code or 0, int):
        return int(ending.code or 0)
    return int(ending is not None)


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
