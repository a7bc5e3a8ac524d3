"""A run's directory: its lock, what goes into a checkpoint, and whether one can be continued."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samestep import arguments
from samestep.checkpoint import files, lock, pending
from samestep.checkpoint.best import Score
from samestep.checkpoint.saver import Saver
from samestep.checkpoint.sharing import Borrowed
from samestep.checkpoint.store import Checkpoint, CheckpointStore, numbered
from samestep.checkpoint.structure import tied_differences
from samestep.checkpoint.tree import copied
from samestep.checkpoint.weights import bullet_list
from samestep.data.changes import plan_changes
from samestep.data.feed import Feed
from samestep.data.plan import StepSamples, digest, membership
from samestep.devices import accelerator
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, raised_on_all_ranks, warn
from samestep.training.beginning import Beginning
from samestep.training.entries import ModuleEntry
from samestep.training.state import State
from samestep.training.step import StepRecord


class Position(NamedTuple):
    step: int
    """The last step that has ended."""
    is_finished: bool


class RunDirectory:
    def __init__(
        self,
        path: Path,
        comm: Communicator,
        feed: Feed,
        state: State,
        bits: dict[str, Any],
        keep: int | None,
    ) -> None:
        self.path = path
        self._comm = comm
        self._feed = feed
        self._plan = feed.plan
        self._state = state
        self._bits = bits
        self._keep = keep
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
        """Load the newest whole checkpoint, if any. Every rank must call."""
        checkpoint = self._store.newest()
        if checkpoint is None:
            return Position(0, False)
        folder, manifest = checkpoint
        step, facts, entries = int(manifest["step"]), manifest["state"], self._state.entries
        old, new = {name: each["kind"] for name, each in facts.items()}, self._kinds()
        if old != new:
            self._refuse(checkpoint, [f"`state` held {old}, now {new}"])
        position = Position(step, manifest.get("finished", False) or step == self._plan.steps)
        tree = files.read_tree(folder)
        for name, entry in entries.items():
            entry.prepare(facts[name], tree[name])
        templates = {name: entry.template() for name, entry in entries.items()}
        # A module and an optimizer put their own tensors in place, and need no second copy there.
        loose = [
            n for n, e in entries.items() if not (isinstance(e, ModuleEntry) or e.optimizers())
        ]
        saved = files.load(folder, manifest, tree, templates, dict.fromkeys(loose, self._home))
        found = self._plan_differences(manifest)
        for name, entry in entries.items():
            lines = entry.differences(facts[name], saved[name])
            lines += self._beginning.differences(name, facts[name])
            if position.is_finished and "update" in facts[name]:
                # These would apply from the next update on, but there is none.
                lines += arguments.differences(facts[name]["update"], entry.facts()["update"], "")
            found += [f'"{name}": {line}' for line in lines]
        if found := found or tied_differences(self._state.models_with(saved)):
            self._refuse(checkpoint, found)
        self._feed.resume(manifest)
        if self._comm.rank == 0 and not position.is_finished:
            self._warn_of_changes(manifest, saved)
        self._restore(checkpoint, saved)
        self._beginning.go_on_from(facts)
        return position

    def _restore(self, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> None:
        state, manifest = self._state, checkpoint.manifest
        if not self._schedule_differences(manifest):
            state.restore(saved, manifest.get("sharing"))
            return
        # A schedule may read the state, as one in tokens does, so it is asked again once loaded.
        before = state.dump()
        sharing, before = {"links": state.links(before), "borrowed": []}, copied(before)
        state.restore(saved, manifest.get("sharing"))
        if found := self._schedule_differences(manifest):
            state.restore(before, sharing)
            hint = "(a variable that the schedule reads and the loop changes must be in `state`)"
            self._refuse(checkpoint, [*found[:3], hint])

    def _schedule_differences(self, manifest: Mapping[str, Any]) -> list[str]:
        return [
            f'"{name}": {line}'
            for name, entry in self._state.entries.items()
            for line in entry.schedule_differences(manifest["state"][name])
        ]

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
        asked = {each or numbered(step.number): at for each, at in step.saves.items()}
        if not asked or (name is not None and name not in asked):
            return None
        if self._state.versions() not in (asked.values() if name is None else [asked[name]]):
            raise CheckpointError(
                f"Step {step.number} has changed the weights since its `save`, and a checkpoint "
                "holds those at the end of its step, so there is none to load yet. Call "
                "`load_weights` in the next step, or below the `with` block."
            )
        return pending.Pending(self._kinds(), lambda key: self._state.entries[key].dump())

    def _kinds(self) -> dict[str, str]:
        return {name: entry.kind for name, entry in self._state.entries.items()}

    def _facts(self, step: int) -> dict[str, Any]:
        plan = membership(self._plan) | {"steps": self._plan.steps, "last": self._digest(step)}
        return {
            **self._feed.history.dump(plan),
            **self._feed.position(step),
            "processes": self._comm.size,
            "bits": self._bits,
            "state": {
                name: entry.facts() | {"began": self._beginning.facts[name]}
                for name, entry in self._state.entries.items()
            },
        }

    def _digest(self, step: int) -> str | None:
        if self._plan.is_streamed:
            return None  # Its position has a checksum of the records.
        return digest(StepSamples(self._plan, step).indices)

    def _plan_differences(self, manifest: Mapping[str, Any]) -> list[str]:
        step = manifest["step"]
        if found := plan_changes(manifest["plan"], self._plan, step, "the plan's "):
            return [
                f"{line} (digests; another tokenizer or truncation?)" if "lengths" in line else line
                for line in found
            ]
        if step > self._plan.steps:
            return [f"it is at step {step}, but the plan now ends at step {self._plan.steps}"]
        if manifest["plan"]["last"] != self._digest(step):
            return [f"step {step} now holds other samples, as a carried tail does in a longer plan"]
        return []

    def _refuse(self, checkpoint: Checkpoint, found: list[str]) -> None:
        raise CheckpointError(
            f"This run cannot continue {checkpoint.folder}, which is another experiment:"
            f"{bullet_list(found)}Nothing was changed. Undo the change to resume. To go on from "
            f'these weights instead, call `load_weights(model, "{self.path}")` and use a new '
            "`directory`."
        )

    def _warn_of_changes(self, manifest: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        overrides = [
            f'"{name}": {line}'
            for name in self._state.entries
            for line in self._beginning.doubts(name, manifest["state"][name], saved[name])
        ]
        if overrides:
            warn(
                f"The checkpoint's settings replace the script's:{bullet_list(overrides)}"
                "That is right if the loop itself changed them. To train with the script's, use "
                "`load_weights` and a new `directory`."
            )
        changes = arguments.differences({"norm_group": None} | manifest["bits"], self._bits, "")
        changes += arguments.differences(manifest, {"noise": self._feed.history.noise}, "")
        if changes and (manifest["bits"]["bitwise"] or self._bits["bitwise"]):
            warn(f"The bits will differ from those of an unbroken run:{bullet_list(changes)}")
