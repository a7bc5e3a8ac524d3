"""A run's directory: its lock, what goes into a checkpoint, and whether one can be continued."""

import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from samestep import arguments
from samestep.checkpoint import files
from samestep.checkpoint.store import Checkpoint, CheckpointStore, numbered
from samestep.checkpoint.tree import Encoder
from samestep.checkpoint.weights import bullet_list
from samestep.data.plan import PlanSpec, StepSamples, digest, membership
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, warn
from samestep.training.state import State

# After a restart, the processes of the attempt before may still be ending.
_SECONDS_FOR_LOCK = 3.0
# Network file systems show another machine's files late.
_SECONDS_FOR_SHARING = 60.0


class RunDirectory:
    def __init__(
        self,
        path: Path,
        comm: Communicator,
        plan: PlanSpec,
        state: State,
        bits: dict[str, Any],
        keep: int | None,
    ) -> None:
        self.path = path
        self._comm = comm
        self._plan = plan
        self._state = state
        self._bits = bits
        self._keep = keep
        self._store = CheckpointStore(path, comm)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the directory for this run alone. Every rank must enter."""
        for name, entry in self._state.dump().items():
            Encoder().encode(entry, name)  # What cannot be saved should fail before training.
        with ExitStack() as stack:
            if self._comm.rank == 0:
                self._lock(stack)
            self._require_shared()
            yield

    def _lock(self, stack: ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(self.path / ".lock", timeout=_SECONDS_FOR_LOCK))
            self._store.tidy()
        except Timeout:
            raise CheckpointError(
                f"Another run is using {self.path}, and the two would overwrite each other. "
                "Stop it first, or give this run another `directory`."
            ) from None
        except OSError as error:
            raise CheckpointError(
                f"The run cannot write to {self.path}: {error}. Nothing in it was changed. Mend "
                "the permissions or free some space, or copy it to a place that can be written."
            ) from error

    def _require_shared(self) -> None:
        places = self._comm.exchange("opening the directory", (socket.gethostname(), self.path))
        if len(set(places)) == 1:
            return
        name = self._comm.from_main("marking the directory", self._leave_mark)
        is_local = places[self._comm.rank][0] == places[0][0]
        deadline = time.monotonic() + (0 if is_local else _SECONDS_FOR_SHARING)
        while not (self.path / name).exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        sees = self._comm.exchange("finding the mark", (self.path / name).exists())
        if self._comm.rank == 0:
            (self.path / name).unlink()
        if not all(sees):
            rank = sees.index(False)
            raise CheckpointError(
                f"Rank {rank}'s {places[rank][1]} is not rank 0's {places[0][1]}, so checkpoints "
                "would be incomplete. Give all ranks one `directory`, on a shared file system."
            )

    def _leave_mark(self) -> str:
        mark = self.path / f".seen-{uuid.uuid4().hex}"
        mark.touch()
        return mark.name

    def resume(self) -> int:
        """Load the newest whole checkpoint, if any, and return its step. Every rank must call."""
        checkpoint = self._store.newest()
        if checkpoint is None:
            return 0
        folder, manifest = checkpoint
        entries = self._state.entries
        old, new = (
            {n: e["kind"] for n, e in f["state"].items()} for f in (manifest, self._facts())
        )
        if old != new:
            self._refuse(checkpoint, [f"`state` held {old}, now {new}"])
        tree = files.read_tree(folder)
        for name, entry in entries.items():
            entry.prepare(manifest["state"][name], tree[name])
        templates = {name: entry.template() for name, entry in entries.items()}
        saved = files.load(folder, manifest, tree, templates)
        found = self._plan_differences(manifest)
        for name, entry in entries.items():
            lines = entry.differences(manifest["state"][name], saved[name])
            found += [f'"{name}": {line}' for line in lines]
        if found:
            self._refuse(checkpoint, found)
        if self._comm.rank == 0 and manifest["step"] < self._plan.steps:
            self._warn_of_changes(manifest, saved)
        for name, entry in entries.items():
            entry.restore(saved[name])
        return int(manifest["step"])

    def save(self, step: int, names: list[str | None], audits: Mapping[str, str]) -> None:
        """Every rank must call."""
        state = self._state.dump()
        facts = {"step": step, **self._facts(step), "audit": dict(audits)}
        # Named ones first: a resume from the numbered one would never write them.
        for name in sorted(names, key=lambda name: name is None):
            self._store.save(name or numbered(step), state, facts)
        if self._keep and self._comm.rank == 0:
            self._store.prune(self._keep, step)

    def _facts(self, step: int = 1) -> dict[str, Any]:
        plan = membership(self._plan) | {"steps": self._plan.steps, "last": self._digest(step)}
        return {
            "plan": plan,
            "processes": self._comm.size,
            "bits": self._bits,
            "state": {name: entry.facts() for name, entry in self._state.entries.items()},
        }

    def _digest(self, step: int) -> str | None:
        return digest(StepSamples(self._plan, step).indices)

    def _plan_differences(self, manifest: Mapping[str, Any]) -> list[str]:
        step = manifest["step"]
        if found := arguments.differences(manifest["plan"], membership(self._plan), "the plan's "):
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
            for name, entry in self._state.entries.items()
            for line in entry.overrides(manifest["state"][name], saved[name])
        ]
        if overrides:
            warn(
                f"The checkpoint's settings replace the script's:{bullet_list(overrides)}"
                "That is right if the loop itself changed them. To train with the script's, use "
                "`load_weights` and a new `directory`."
            )
        changes = arguments.differences(manifest["bits"], self._bits, "")
        if changes and (manifest["bits"]["bitwise"] or self._bits["bitwise"]):
            warn(f"The bits will differ from those of an unbroken run:{bullet_list(changes)}")
