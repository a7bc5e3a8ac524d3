"""A run's directory: its lock, which checkpoint it starts from, and what goes into one."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samestep.checkpoint import files, lock, pending, ranking
from samestep.checkpoint.best import Score
from samestep.checkpoint.finding import find_checkpoint
from samestep.checkpoint.mending import Mender
from samestep.checkpoint.saver import Saver
from samestep.checkpoint.sharing import Borrowed
from samestep.checkpoint.store import Checkpoint, CheckpointStore, numbered
from samestep.data.feed import Feed
from samestep.data.plan import membership
from samestep.devices import accelerator
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, raised_on_all_ranks, warn
from samestep.lineage import Lineage, require_steps_left
from samestep.training.beginning import Beginning
from samestep.training.entries import kinds_of
from samestep.training.resume import Resume, samples_digest
from samestep.training.state import State
from samestep.training.step import StepRecord


class Position(NamedTuple):
    step: int
    """The last step that has ended."""
    is_finished: bool
    is_new_branch: bool = False
    parent: Path | None = None
    """The directory of the run that it has just branched from."""


class RunDirectory:
    def __init__(
        self,
        path: Path,
        comm: Communicator,
        feed: Feed,
        state: State,
        bits: dict[str, Any],
        keep: int | None,
        lineage: Lineage,
    ) -> None:
        self.path = path
        self._comm = comm
        self._feed = feed
        self._plan = feed.plan
        self._state = state
        self._bits = bits
        self._keep = keep
        self._lineage = lineage
        lineage.refuse_parents([path], _homes)
        lineage.leave_out(own=[path])
        self._store = CheckpointStore(path, comm)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the directory for this run alone. Every rank must enter."""
        self._content()
        if self._comm.size > 1:
            self._state.refuse_partial_metrics()
        self._beginning = Beginning(self._state.entries, self.path)
        self._borrowed = Borrowed(self._state.dicts())
        self._comm.exchange("taking the directory", None)
        self.saver = Saver(self._store, self._comm, self._keep)
        with ExitStack() as stack:
            if self._comm.rank == 0:
                self._lock(stack)
            self._require_shared()
            try:
                yield
            except BaseException as error:
                try:
                    self.saver.close()
                except CheckpointError as failure:
                    error.add_note(f"The last save failed too: {failure}")
                raise
            self.saver.close()

    def _lock(self, stack: ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.saver.require_lock = stack.enter_context(lock.locked(self.path))
            self._store.tidy()
        except OSError as error:
            raise CheckpointError(
                f"The run cannot write to {self.path}: {error}. Nothing in it was changed. Mend "
                "the permissions or free some space, or copy it to a place that can be written."
            ) from error

    def _require_shared(self) -> None:
        # Even equal host names and paths prove nothing: containers have disks of their own.
        if self._comm.size == 1:
            return
        paths = self._comm.exchange("opening the directory", self.path)
        name = self._comm.from_main("marking the directory", self._leave_mark)
        is_seen = files.is_visible(self.path / name, waits=self._comm.memory is None)
        sees = self._comm.exchange("finding the mark", is_seen)
        if self._comm.rank == 0:
            (self.path / name).unlink()
        if not all(sees):
            rank = sees.index(False)
            problem = (
                f"Rank {rank} does not find in {paths[rank]} what rank 0 wrote to {paths[0]}, so "
                "checkpoints would be incomplete."
            )
            fix = "Give all ranks one `directory`, on a shared file system."
            raise raised_on_all_ranks(CheckpointError(f"{problem} {fix}"))

    def _leave_mark(self) -> str:
        mark = self.path / f".seen-{uuid.uuid4().hex}"
        mark.touch()
        return mark.name

    def resume(self) -> Position:
        """Load the newest whole checkpoint, or else the one to branch from. On every rank."""
        comm, lineage = self._comm, self._lineage
        own = self._store.newest(Mender(self._store, self._state.dump, comm))
        lineage.choose(comm, None, lambda: str(own.folder) if own else None, _latest)
        if not (checkpoint := own or self._parent()):
            return Position(0, False)
        step = checkpoint.manifest["step"]
        lineage.load(checkpoint.manifest, step)
        resume = Resume(
            self._feed, self._state, self._beginning, self._bits, self._home, comm.rank == 0
        )
        if own:
            start = Position(step, own.manifest.get("finished", False) or step == self._plan.steps)
            resume.go_on(own, is_finished=start.is_finished)
        else:
            start = Position(step, False, True, next(iter(_homes(checkpoint.folder)), None))
            require_steps_left(step, self._plan.steps)
            resume.branch(checkpoint)
        self.saver.follow(checkpoint)
        return start

    def _parent(self) -> Checkpoint | None:
        if not self._lineage.parent:
            return None
        folder = Path(self._lineage.parent)
        manifest = self._comm.from_main("`resume_from`", lambda: files.read_manifest(folder))
        return Checkpoint(folder, manifest)

    @property
    def first_position(self) -> int:
        """The step that the run began after."""
        return int(origin["step"]) if (origin := self._lineage.origin) else 0

    def leave(self) -> None:
        self._beginning.leave()

    def expect_saves(self, steps_done: int) -> None:
        content = self._content()
        if self._plan.steps - steps_done > 1:  # The last step's is written with no copy.
            self.saver.expect(content)

    def _content(self) -> files.Content:
        """It raises for state that cannot be saved."""
        return files.Content.of(self._state.dump(), {}, self._comm.rank, self._home)

    def save(
        self,
        step: int,
        names: Iterable[str | None],
        audits: Mapping[str, str],
        *,
        scores: Mapping[str, Score],
        for_good: bool,
        waits: bool,
    ) -> None:
        """Every rank must call. `for_good` marks a run that no longer plan is to continue."""
        state = self._state.dump()
        facts = {
            "step": step,
            "finished": for_good,
            **self._facts(step),
            "sharing": {
                "links": self._state.links(state),
                "borrowed": self._borrowed.paths(self._state.dicts()),
            },
            "audit": dict(audits),
        }
        # Named ones first: a resume from the numbered one would never write them.
        in_order = [name or numbered(step) for name in sorted(names, key=lambda n: n is None)]
        self.saver.save(in_order, state, facts, self._home, scores=scores, waits=waits)

    @property
    def _home(self) -> torch.device:
        """This rank's device."""
        if (
            self._state.parameters()
            or not accelerator.in_use()
            or not (kind := accelerator.available())
        ):
            return self._feed.device
        return accelerator.current(kind)

    def unwritten(self, step: StepRecord | None, name: str | None) -> pending.Pending | None:
        """The checkpoint of that name, or the newest, if the open step has asked for it."""
        self.saver.wait()  # Its files may be wanted.
        if step is None:
            return None
        asked = ranking.answering(self._store, step.number, step.saves, step.scores, name)
        if not asked:
            return None
        if self._state.versions() not in [step.saves[each] for each in asked]:
            raise CheckpointError(
                f"Step {step.number} has changed the weights since its `save`, and a checkpoint "
                "holds those at the end of its step, so there is none to load yet. Call "
                "`load_weights` in the next step, or below the `with` block."
            )
        entries, folder = (
            self._state.entries,
            self._store.folder / asked.get(None, max(asked.values())),
        )
        return pending.Pending(
            kinds_of(entries), lambda key: entries[key].dump(), step.number, folder
        )

    @contextmanager
    def loading(self, step: StepRecord | None) -> Iterator[None]:
        """Around `load_weights`, whose weights must not be saved with the value of others."""
        before = self._state.versions()
        yield
        if step is None or before == self._state.versions():
            return
        for name in list(step.scores):
            if ranking.answering(self._store, step.number, [name], step.scores, None):
                del step.saves[name], step.scores[name]
                warn(
                    f'`load_weights` has replaced the weights that `save("{name}", by=...)` was '
                    f"to write when step {step.number} ends, so that checkpoint is not written. To "
                    "keep it, load in the next step, or below the `with` block."
                )

    def _facts(self, step: int) -> dict[str, Any]:
        plan = membership(self._plan) | {
            "steps": self._plan.steps,
            "last": samples_digest(self._plan, step),
        }
        return {
            **self._lineage.dump(),
            **self._feed.history.dump(plan),
            **self._feed.position(step),
            "processes": self._comm.size,
            "bits": self._bits,
            "state": {
                name: entry.facts() | {"began": self._beginning.facts[name]}
                for name, entry in self._state.entries.items()
            },
        }


def _latest(given: str) -> str:
    return str(find_checkpoint(Path(given).resolve()).folder)


def _homes(checkpoint: Path) -> list[Path]:
    """The run's directory, unless the checkpoint was copied out of it."""
    return [checkpoint.parent.parent] if checkpoint.parent.name == "checkpoints" else []
