"""The check from end to end: which runs to make, and in what order."""

import contextlib
import os
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .command import parse_command, visible_gpus
from .compare.epochs import find_epochs
from .compare.feed import Feed, needs_feeding, plan_feed
from .compare.study import Trial
from .compare.timeline import RecordedRun, choose_identity
from .diagnose.conclude import conclude
from .errors import CheckError
from .events import Settings, Update
from .findings import CAUSES, TIMEOUT, CheckResult
from .launch import Launcher
from .layouts import TrialLayout
from .outcomes import (
    alone_error,
    met_foreign_file,
    needs_fabric_run,
    needs_torchrun,
    require_usable,
    stayed_alone,
)
from .recording import Recording
from .report.source import quote_lines
from .sandbox.choose import choose_sandbox, remove_scratch

Progress = Callable[[str, int], None]
"""Told what is running, and how many updates it has made."""


@dataclass
class Experiment:
    launcher: Launcher
    scratch: Path
    steps: int | None = None
    progress: Progress = lambda *_: None
    announce: Callable[[str], None] = lambda _: None
    """Told what trials can touch, before the first that can."""
    widest: int = 1
    _start: str | None = None
    """`torchrun` or `plain`, once the script is known to need that on every layout."""
    _as_fabric_run: bool = False
    _offer: int | None = None
    """How many GPUs the script is told of on the CPU, if not one for each process."""
    _failures: list[tuple[int, CheckError]] = field(default_factory=list)
    """The reference's, with how far each attempt got. The furthest shows the script's own error."""
    _needed: int | None = None
    _runs: int = 0
    _feeds: dict[TrialLayout, dict[str, Any]] = field(default_factory=dict)

    def run(self, layout: TrialLayout, label: str = "", **options: Any) -> Recording:
        """Record a layout, started in whichever way the script turns out to need."""
        torchrun = self._start == "torchrun" or (self._start is None and layout.processes > 1)
        recording = self._record(layout, f"{layout} {label}".strip(), torchrun, options)
        launcher = self.launcher
        if launcher.sandbox.overlaid and met_foreign_file(recording):
            network = launcher.sandbox.network == "open"
            launcher.sandbox = choose_sandbox(self.scratch, launcher.cwd, network, overlay=False)
            self.announce(launcher.sandbox.notice)
            return self.run(layout, label, **options)
        if self._start is None and ("spawned" in recording.facts or needs_torchrun(recording)):
            self._start = "plain" if "spawned" in recording.facts else "torchrun"
            if torchrun != (self._start == "torchrun") or len(self.launcher.gpus) > 1:
                return self.run(layout, label, **options)
        if needs_fabric_run(recording) and not self._as_fabric_run:
            self._as_fabric_run = True
            return self.run(layout, label, **options)
        if framework := stayed_alone(recording):
            if self._as_fabric_run or framework != "fabric":
                raise alone_error(recording)
            self._as_fabric_run = True
            try:
                return self.run(layout, label, **options)
            except CheckError:
                raise alone_error(recording) from None
        try:
            require_usable(recording, self.launcher.timeout, self._needed)
        except CheckError as error:
            if options.get("reference"):
                self._failures.append((sum(map(len, recording.ranks)), error))
                if self._offer_otherwise(recording):
                    return self.run(layout, f"with {self._offer} GPUs on offer", **options)
                raise max(self._failures, key=lambda failure: failure[0])[1] from None
            raise
        return recording

    def _offer_otherwise(self, recording: Recording) -> bool:
        """A script may insist on several GPUs, or choose something that only a real one can do."""
        if any(recording.count(Update)) or recording.ending == "hung" or self._offer == 0:
            return False
        if self._offer is None and "gpu-count" in recording.facts and self._start != "plain":
            self._offer = max(2, self.widest)
        elif {"gpu-count", "gpu-any"} & set(recording.facts):
            self._offer = 0
        else:
            return False
        return True

    def _record(
        self, layout: TrialLayout, name: str, torchrun: bool, options: dict[str, Any]
    ) -> Recording:
        self._runs += 1
        directory, store = self.scratch / str(self._runs), self.scratch / "store"
        if options.get("reference"):
            remove_scratch(store)  # An earlier attempt may have left draws there.
        store.mkdir(exist_ok=True)
        settings = Settings(
            store=str(store),
            processes=layout.processes,
            micro_batch=layout.micro_batch,
            accumulation=layout.accumulation,
            target=self.launcher.command.target[-1],
            supervisor=os.getpid(),
            cwd=str(self.launcher.cwd),
            on_cpu=not self.launcher.gpus,
            gpus=layout.processes if self._offer is None else self._offer,
            steps=self.steps,
            **options,
        )
        self.progress(name, 0)
        recording = self.launcher.record(
            layout,
            settings,
            directory,
            torchrun=torchrun,
            spawns=self._start == "plain",
            as_fabric_run=self._as_fabric_run,
            progress=lambda updates: self.progress(name, updates),
        )
        remove_scratch(directory)
        return recording

    def trials(self, layouts: Sequence[TrialLayout]) -> list[Trial]:
        reference = self.run(layouts[0], reference=True)
        self._needed = min(reference.count(Update))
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


@contextlib.contextmanager
def open_experiment(
    words: Sequence[str],
    layouts: Sequence[TrialLayout],
    *,
    steps: int | None = None,
    timeout: float = TIMEOUT,
    cwd: Path | None = None,
    constants: Sequence[str] = (),
    network: bool = False,
    progress: Progress = lambda *_: None,
    announce: Callable[[str], None] = lambda _: None,
) -> Iterator[Experiment]:
    """Choose the device and the sandbox, and keep a scratch folder for as long as they are used."""
    if os.name != "posix":
        raise CheckError("The check runs on Linux and macOS. On Windows, use WSL.")
    if (steps is not None and steps < 1) or not timeout > 0:
        raise CheckError("The number of steps and the timeout must be above zero.")
    cwd = (cwd or Path.cwd()).resolve()
    command = parse_command(words, layouts, cwd, constants)
    gpus, widest = visible_gpus(command), max(layout.processes for layout in layouts)
    if len(gpus) < widest:
        gpus = []  # All on the CPU, since another device would compute other numbers.
    scratch = Path(tempfile.mkdtemp(prefix="samestep-")).resolve()
    try:
        launcher = Launcher(command, cwd, choose_sandbox(scratch, cwd, network), timeout, gpus)
        announce(launcher.sandbox.notice)
        yield Experiment(launcher, scratch, steps, progress, announce, widest)
    finally:
        remove_scratch(scratch)


def check(
    words: Sequence[str],
    layouts: Sequence[TrialLayout],
    *,
    accept: Collection[str] = (),
    growth: bool = True,
    **options: Any,
) -> CheckResult:
    """Run a script under each layout and name what differs. The first is the reference.

    With `growth`, a script with no fault is run once more, to see how fast rounding grows.
    `options` are those of `open_experiment`.
    """
    if unknown := sorted(set(accept) - set(CAUSES)):
        raise CheckError(f"{unknown[0]!r} is not a cause. The causes are: {', '.join(CAUSES)}.")
    with open_experiment(words, layouts, **options) as experiment:
        launcher = experiment.launcher
        trials = experiment.trials(layouts)
        result = conclude(trials, shlex.join(words), accept)
        rounding = [f.layout for f in result.findings if f.cause == "rounding"]
        if growth and rounding and all(f.severity == "note" for f in result.findings):
            experiment.run_free(trials[result.layouts.index(rounding[0])])
            result = conclude(trials, shlex.join(words), accept)
    quote_lines(result, [launcher.cwd, (launcher.cwd / launcher.command.target[-1]).parent])
    return result
