"""The settings that a run began with, which loading a checkpoint would overwrite.

Comparing the script with them, and not with the checkpoint's values, tells the user's changes from
those that the loop made.
"""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from samestep import arguments
from samestep.checkpoint.module_flags import flag_differences, modes, trained
from samestep.checkpoint.settings import Settings, optimizer_settings, scheduler_settings
from samestep.checkpoint.structure import buffer_forms
from samestep.training.entries import Entry, Facts, LearnerEntry, ModuleEntry

# In a notebook, or a loop that retries, a model or optimizer comes back as the last run left it.
# The keys are ids, since a scheduler that is a dataclass has no hash.
_left_as: dict[int, tuple[Path, Settings]] = {}


class Beginning:
    """Make it before anything is loaded."""

    def __init__(self, entries: Mapping[str, Entry], directory: Path) -> None:
        self._entries = entries
        self._directory = directory.resolve()
        self.facts = {name: _facts(entry) for name, entry in entries.items()}
        """For each entry's part of the manifest."""

    def differences(self, name: str, facts: Facts) -> list[str]:
        entry, own = self._entries[name], self.facts[name]
        began = facts.get("began", facts)
        if "began" not in facts and isinstance(entry, LearnerEntry):
            # Older checkpoints hold the settings as they were when the learner was made.
            made = entry.value
            own = own | {"optimizers": made.optimizer_settings}
            own |= {"schedulers": made.scheduler_settings}
        found = []
        for role, parts in (("optimizer", entry.optimizers()), ("scheduler", entry.schedulers())):
            olds, news = began.get(f"{role}s", []), own[f"{role}s"]
            for part, old, new in zip(parts, olds, news, strict=False):
                if (left := self._left(part)) is not None:
                    old, new = left, _settings(part)
                found += arguments.differences(old, _comparable(new), f"the {role}'s ")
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
            for part in (*entry.optimizers(), *entry.schedulers(), *models):
                with suppress(TypeError):  # A class with slots takes no weak reference.
                    weakref.finalize(part, _left_as.pop, id(part), None)
                    _left_as[id(part)] = (self._directory, _settings(part))

    def _left(self, part: Any) -> Settings | None:
        directory, settings = _left_as.get(id(part), (None, None))
        return settings if directory == self._directory else None


def _facts(entry: Entry) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "optimizers": list(map(_settings, entry.optimizers())),
        "schedulers": list(map(_settings, entry.schedulers())),
    }
    if isinstance(entry, ModuleEntry):
        training = {f"`{n or 'model'}.training`": on for n, on in modes(entry.model).items()}
        facts |= {"flags": _settings(entry.model) | training, "buffers": buffer_forms(entry.model)}
    return facts


def _settings(part: Any) -> Settings:
    # Not the modes: `eval()` between two runs in one process is for predicting, and is undone.
    if isinstance(part, nn.Module):
        return {f"`{name}.requires_grad`": on for name, on in trained(part).items()}
    return optimizer_settings(part) if isinstance(part, Optimizer) else scheduler_settings(part)


def _comparable(settings: Settings) -> Settings:
    """The script may make at once the groups that the loop added."""
    return {name: value for name, value in settings.items() if name != "groups (length)"}
