"""The check from end to end: which runs to make, and in what order."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .command import Command, count_gpus, parse_command, require_gpus
from .compare.epochs import find_epochs
from .compare.feed import Feed, needs_feeding, plan_feed
from .compare.study import Trial
from .compare.timeline import RecordedRun, choose_identity
from .diagnose.conclude import conclude
from .errors import CheckError
from .events import Settings, Update
from .findings import CAUSES, TIMEOUT, CheckResult
from .launch import Recording, record
from .layouts import TrialLayout
from .outcomes import alone_error, needs_torchrun, require_usable, stayed_alone

Progress = Callable[[str, int], None]
"""Told what is running, and how many updates it has made."""


@dataclass
class Experiment:
    command: Command
    cwd: Path
    scratch: Path
    steps: int | None = None
    timeout: float = TIMEOUT
    progress: Progress = lambda *_: None
    _torchrun: bool = False
    _as_launcher: bool = False
    _runs: int = 0
    _feeds: dict[TrialLayout, dict[str, Any]] = field(default_factory=dict)

    def run(self, layout: TrialLayout, label: str = "", **options: Any) -> Recording:
        self._runs += 1
        directory, store = self.scratch / str(self._runs), self.scratch / "store"
        store.mkdir(exist_ok=True)
        settings = Settings(
            store=str(store),
            processes=layout.processes,
            micro_batch=layout.micro_batch,
            accumulation=layout.accumulation,
            target=self.command.target[-1],
            supervisor=os.getpid(),
            steps=self.steps,
            **options,
        )
        name = f"{layout} {label}".strip()
        self.progress(name, 0)
        torchrun = self._torchrun or layout.processes > 1
        recording = record(
            self.command,
            layout,
            settings,
            directory,
            cwd=self.cwd,
            timeout=self.timeout,
            torchrun=torchrun,
            as_launcher=self._as_launcher,
            progress=lambda updates: self.progress(name, updates),
        )
        shutil.rmtree(directory, ignore_errors=True)
        if not torchrun and needs_torchrun(recording):
            self._torchrun = True
            return self.run(layout, label, **options)
        if framework := stayed_alone(recording):
            if self._as_launcher or framework == "lightning":
                raise alone_error(layout, framework)
            self._as_launcher = True
            try:
                return self.run(layout, label, **options)
            except CheckError:
                raise alone_error(layout, framework) from None
        require_usable(recording, self.timeout)
        return recording

    def trials(self, layouts: Sequence[TrialLayout]) -> list[Trial]:
        reference = self.run(layouts[0], reference=True)
        if reference.ending == "stopped":
            self.steps = max(e.number for e in reference.ranks[0] if isinstance(e, Update))
        elif self.steps is None:
            # Far enough to see that another layout's epochs are twice as long.
            self.steps = 2 * sum(isinstance(e, Update) for e in reference.ranks[0]) + 2
        return [Trial(reference), *(self._trial(layout, reference) for layout in layouts[1:])]

    def _trial(self, layout: TrialLayout, reference: Recording) -> Trial:
        trial = Trial(self.run(layout))
        theirs, ours = runs = [RecordedRun(reference), RecordedRun(trial.own)]
        choose_identity(runs)
        find_epochs(runs)
        if trial.own.ending in ("failed", "hung") or not needs_feeding(theirs, ours):
            return trial
        store = self.scratch / "store"
        feed: Feed = plan_feed(theirs, ours, store) if ours.by_loader else {}
        replay = not ours.by_loader and any(store.glob("*.draws"))
        if not feed and not replay:
            trial.trouble = (
                "the reference's samples were too large to keep"
                if ours.by_loader
                else "the script chooses its samples with no DataLoader, and chose others"
            )
            return trial
        self._feeds[layout] = {"feed": feed, "replay": replay}
        try:
            fed = self.run(layout, "with the reference's samples", **self._feeds[layout])
        except CheckError:
            fed = None
        if fed is None or fed.ending in ("failed", "hung"):
            trial.trouble = "the script failed when it was given the reference's samples"
        else:
            trial.fed = fed
        return trial

    def run_free(self, trial: Trial) -> None:
        layout = trial.own.layout
        options = self._feeds[layout] if trial.fed else {}
        try:
            trial.free = self.run(layout, "left to drift", restore=False, **options)
        except CheckError:
            trial.free = None  # Only the note on rounding is the poorer for it.


def check(
    words: Sequence[str],
    layouts: Sequence[TrialLayout],
    *,
    steps: int | None = None,
    accept: Collection[str] = (),
    timeout: float = TIMEOUT,
    cwd: Path | None = None,
    progress: Progress = lambda *_: None,
    growth: bool = True,
) -> CheckResult:
    """Run a script under each layout and name what differs. The first is the reference.

    With `growth`, a script with no fault is run once more, to see how fast rounding grows.
    """
    if os.name != "posix":
        raise CheckError("The check runs on Linux and macOS. On Windows, use WSL.")
    if unknown := sorted(set(accept) - set(CAUSES)):
        raise CheckError(f"{unknown[0]!r} is not a cause. The causes are: {', '.join(CAUSES)}.")
    if (steps is not None and steps < 1) or not timeout > 0:
        raise CheckError("The number of steps and the timeout must be above zero.")
    cwd = (cwd or Path.cwd()).resolve()
    command = parse_command(words, layouts, cwd)
    if any(layout.processes > 1 for layout in layouts):
        require_gpus(layouts, count_gpus(command))
    with tempfile.TemporaryDirectory(prefix="samestep-", ignore_cleanup_errors=True) as scratch:
        experiment = Experiment(command, cwd, Path(scratch).resolve(), steps, timeout, progress)
        trials = experiment.trials(layouts)
        result = conclude(trials, shlex.join(words), accept)
        rounding = [f.layout for f in result.findings if f.cause == "rounding"]
        if growth and rounding and all(f.severity == "note" for f in result.findings):
            experiment.run_free(trials[result.layouts.index(rounding[0])])
            result = conclude(trials, shlex.join(words), accept)
    return result
