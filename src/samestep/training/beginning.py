"""The settings that a run began with, which loading a checkpoint would overwrite.

Comparing the script with them, and not with the checkpoint's values, tells the user's changes from
those that the loop made.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from samestep import arguments
from samestep.checkpoint.module_flags import flag_differences, modes, trained
from samestep.checkpoint.settings import Settings, optimizer_settings
from samestep.checkpoint.structure import buffer_forms
from samestep.training.entries import Entry, Facts, LearnerEntry, ModuleEntry

# In a notebook, or a loop that retries, a model or optimizer comes back as the last run left it.
_left_as: WeakKeyDictionary[Any, tuple[Path, Settings]] = WeakKeyDictionary()


class Beginning:
    """Make it before anything is loaded."""

    def __init__(self, entries: Mapping[str, Entry], directory: Path) -> None:
        self._entries = entries
        self._directory = directory.resolve()
        self.facts = {name: _facts(entry) for name, entry in entries.items()}
        """For each entry's part of the manifest."""

    def differences(self, name: str, facts: Facts) -> list[str]:
        entry, own = self._entries[name], self.facts[name]
        began = facts.get("began", {})
        olds, news = began.get("optimizers", []), own["optimizers"]
        if not began and isinstance(entry, LearnerEntry):
            # Older checkpoints hold only what a learner's optimizers were made with.
            olds, news = facts["optimizers"], entry.value.optimizer_settings
        found = []
        for optimizer, old, new in zip(entry.optimizers(), olds, news, strict=False):
            if (left := self._left(optimizer)) is not None:
                old, new = left, _settings(optimizer)
            found += arguments.differences(old, _comparable(new), "the optimizer's ")
        if isinstance(entry, ModuleEntry):
            old = self._left(entry.model) or began.get("flags", {})
            found += arguments.differences(old, own["flags"], "")
        return found

    def doubts(self, name: str, facts: Facts, saved: Any) -> list[str]:
        """Differences that an older checkpoint cannot tell from the loop's own changes."""
        entry = self._entries[name]
        if "began" in facts or not isinstance(entry, ModuleEntry):
            return []
        return flag_differences(entry.model, saved)

    def go_on_from(self, state_facts: Mapping[str, Facts]) -> None:
        self.facts = {name: state_facts[name].get("began", own) for name, own in self.facts.items()}

    def leave(self) -> None:
        for entry in self._entries.values():
            models = [entry.model] if isinstance(entry, ModuleEntry) else []
            for part in (*entry.optimizers(), *models):
                _left_as[part] = (self._directory, _settings(part))

    def _left(self, part: Any) -> Settings | None:
        directory, settings = _left_as.get(part, (None, None))
        return settings if directory == self._directory else None


def _facts(entry: Entry) -> dict[str, Any]:
    facts: dict[str, Any] = {"optimizers": list(map(_settings, entry.optimizers()))}
    if isinstance(entry, ModuleEntry):
        training = {f"`{n or 'model'}.training`": on for n, on in modes(entry.model).items()}
        facts |= {"flags": _settings(entry.model) | training, "buffers": buffer_forms(entry.model)}
    return facts


def _settings(part: Any) -> Settings:
    # Not the modes: `eval()` between two runs in one process is for predicting, and is undone.
    if isinstance(part, nn.Module):
        return {f"`{name}.requires_grad`": on for name, on in trained(part).items()}
    return optimizer_settings(part)


def _comparable(settings: Settings) -> Settings:
    """The script may make at once the groups that the loop added."""
    return {name: value for name, value in settings.items() if name != "groups (length)"}
