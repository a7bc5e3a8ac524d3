"""Whether a run can go on from a checkpoint, and loading it if so."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from samestep import arguments
from samestep.checkpoint import files
from samestep.checkpoint.store import Checkpoint
from samestep.checkpoint.structure import tied_differences
from samestep.checkpoint.tree import copied
from samestep.checkpoint.weights import bullet_list
from samestep.data.changes import plan_changes
from samestep.data.feed import Feed
from samestep.data.plan import PlanSpec, StepSamples, digest
from samestep.errors import CheckpointError, say, warn
from samestep.training.beginning import Beginning
from samestep.training.branch import Branch, entry_differences
from samestep.training.entries import ModuleEntry, kinds_of
from samestep.training.state import State


def samples_digest(plan: PlanSpec, step: int) -> str | None:
    if plan.is_streamed:
        return None  # Its position has a checksum of the records.
    return digest(StepSamples(plan, step).indices)


@dataclass
class Resume:
    """Every rank must make the same calls."""

    feed: Feed
    state: State
    beginning: Beginning
    bits: dict[str, Any]
    home: torch.device
    is_main: bool

    def go_on(self, checkpoint: Checkpoint, *, is_finished: bool) -> None:
        """From the run's own checkpoint, as the same experiment."""
        manifest, facts = checkpoint.manifest, checkpoint.manifest["state"]
        old, new = (
            {name: each["kind"] for name, each in facts.items()},
            kinds_of(self.state.entries),
        )
        if old != new:
            _refuse(checkpoint, [f"`state` held {old}, now {new}"])
        saved = self._load(checkpoint)
        found = self._plan_differences(manifest)
        for name, entry in self.state.entries.items():
            lines = entry.differences(facts[name], saved[name])
            lines += entry.scheduler_differences(facts[name])
            lines += self.beginning.differences(name, facts[name])
            if is_finished and "update" in facts[name]:
                # These would apply from the next update on, but there is none.
                lines += arguments.differences(facts[name]["update"], entry.facts()["update"], "")
            found += [f'"{name}": {line}' for line in lines]
        if found := found or tied_differences(self.state.models_with(saved)):
            _refuse(checkpoint, found)
        self.feed.resume(manifest)
        if self.is_main and not is_finished:
            self._warn_of_changes(manifest, saved)
        self._restore(checkpoint, saved)
        self.beginning.go_on_from(facts)

    def branch(self, checkpoint: Checkpoint) -> None:
        """From another run's checkpoint, with the script's rates, schedule and config."""
        manifest, facts, plan = checkpoint.manifest, checkpoint.manifest["state"], self.feed.plan
        found = self._plan_differences(manifest) + entry_differences(self.state, facts)
        if not found:
            branch = Branch(self.state, self.beginning.facts, facts)
            saved = self._load(checkpoint)
            found = [
                f'"{name}": {line}'
                for name, value in saved.items()
                for line in self.state.entries[name].differences(facts[name], value)
            ] or tied_differences(self.state.models_with(saved))
        if found:
            raise CheckpointError(
                f"This run cannot branch from {checkpoint.folder}:{bullet_list(found)}Nothing was "
                "changed. A branch has the same model, optimizer and steps so far, and a plan "
                "that counts them. To take only the weights, use `load_weights`."
            )
        self.feed.resume(manifest)
        rates = branch.restore(saved, manifest.get("sharing"), manifest["step"], plan.steps)
        if self.is_main:
            where = f"{checkpoint.folder} after step {manifest['step']} of {plan.steps}"
            say("; ".join([f"branching from {where}", *rates]))

    def _load(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The entries that the script has too."""
        folder, manifest = checkpoint.folder, checkpoint.manifest
        tree, facts = files.read_tree(folder), manifest["state"]
        entries = {name: entry for name, entry in self.state.entries.items() if name in facts}
        for name, entry in entries.items():
            entry.prepare(facts[name], tree[name])
        templates = {name: entry.template() for name, entry in entries.items()}
        # A module and an optimizer put their own tensors in place, and need no second copy there.
        loose = [
            n for n, e in entries.items() if not (isinstance(e, ModuleEntry) or e.optimizers())
        ]
        nodes = {name: node for name, node in tree.items() if name in entries}
        return files.load(folder, manifest, nodes, templates, dict.fromkeys(loose, self.home))

    def _restore(self, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> None:
        state, manifest = self.state, checkpoint.manifest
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
            _refuse(checkpoint, [*found[:3], hint])

    def _schedule_differences(self, manifest: Mapping[str, Any]) -> list[str]:
        return [
            f'"{name}": {line}'
            for name, entry in self.state.entries.items()
            for line in entry.schedule_differences(manifest["state"][name])
        ]

    def _plan_differences(self, manifest: Mapping[str, Any]) -> list[str]:
        step, plan = manifest["step"], self.feed.plan
        if found := plan_changes(manifest["plan"], plan, step, "the plan's "):
            return [
                f"{line} (digests; another tokenizer or truncation?)" if "lengths" in line else line
                for line in found
            ]
        if step > plan.steps:
            return [f"it is at step {step}, but the plan now ends at step {plan.steps}"]
        if manifest["plan"]["last"] != samples_digest(plan, step):
            return [f"step {step} now holds other samples, as a carried tail does in a longer plan"]
        return []

    def _warn_of_changes(self, manifest: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        overrides = [
            f'"{name}": {line}'
            for name in self.state.entries
            for line in self.beginning.doubts(name, manifest["state"][name], saved[name])
        ]
        if overrides:
            warn(
                f"The checkpoint's settings replace the script's:{bullet_list(overrides)}"
                "That is right if the loop itself changed them. To train with the script's, use "
                "`load_weights` and a new `directory`."
            )
        changes = arguments.differences({"norm_group": None} | manifest["bits"], self.bits, "")
        changes += arguments.differences(manifest, {"noise": self.feed.history.noise}, "")
        if changes and (manifest["bits"]["bitwise"] or self.bits["bitwise"]):
            warn(f"The bits will differ from those of an unbroken run:{bullet_list(changes)}")


def _refuse(checkpoint: Checkpoint, found: list[str]) -> NoReturn:
    path = checkpoint.folder.parent.parent
    raise CheckpointError(
        f"This run cannot continue {checkpoint.folder}, which is another experiment:"
        f"{bullet_list(found)}Nothing was changed. Undo the change to resume. Or use a new "
        f'`directory`: with `resume_from="{path}"` to go on under another rate, schedule or '
        f'config, or with `load_weights(model, "{path}")` to take only the weights.'
    )
