"""Loads another run's state under the script's own rates, schedules and frozen layers."""

from collections.abc import Iterable, Mapping
from typing import Any

from samestep.checkpoint.branching import ScriptRates, can_be_replayed
from samestep.checkpoint.module_flags import modes, trained
from samestep.checkpoint.settings import step_needs_argument
from samestep.errors import CheckpointError
from samestep.training.entries import DictEntry, Entry, Facts, LearnerEntry, ModuleEntry
from samestep.training.state import State


def entry_differences(state: State, facts: Mapping[str, Facts]) -> list[str]:
    """A branch may leave entries out, and add those that owe nothing to the steps taken."""
    found = []
    for name, entry in state.entries.items():
        old, own = facts.get(name, {}), f'`state["{name}"]`'
        if old and old["kind"] != entry.kind:
            found.append(f"{own} was a {old['kind']}, now a {entry.kind}")
        elif not (old or isinstance(entry, DictEntry) or _is_scheduler(entry)):
            found.append(f"{own} is not in the checkpoint, which holds {list(facts)}")
    return found


class Branch:
    """What the script makes as the old run's script did is loaded as a resume would load it."""

    def __init__(self, state: State, own: Mapping[str, Facts], old: Mapping[str, Facts]) -> None:
        """`own` is what the script began with, and `old` the manifest's `state`.

        Make it before the entries are prepared, which adds the groups of the old loop.
        """
        self._state, self._own, self._old = state, own, old
        self._began = {name: facts.get("began", facts) for name, facts in old.items()}
        self._has_lost_scheduler = any(
            began.get("schedulers") and name not in state.entries and old[name]["kind"] == "object"
            for name, began in self._began.items()
        )
        self._trainers = {
            name: self._rates(name) for name, entry in state.entries.items() if entry.optimizers()
        }

    def restore(self, saved: dict[str, Any], sharing: Any, step: int, steps: int) -> list[str]:
        """Returns a few words on the rate of each entry that has an optimizer."""
        entries, trainers = self._state.entries, self._trainers
        was = {name: _rates_in(saved[name].get("optimizers", [saved[name]])) for name in trainers}
        is_new = {name: self._has_new_settings(name, rates) for name, rates in trainers.items()}
        for name, entry in entries.items():
            if isinstance(entry, ModuleEntry):
                self._keep_own_flags(name, entry, saved[name])
        for name in filter(is_new.get, trainers):
            for each in self._scheduling(name):
                if isinstance(entry := entries[each], LearnerEntry):
                    saved[each]["schedulers"] = entry.value.dump()["schedulers"]
                else:
                    saved.pop(each, None)
        if sharing:  # Nothing can be shared with an entry that is left out.
            loaded = tuple(f"{name}[" for name in saved)
            links = {k: to for k, to in sharing["links"].items() if f"{to[0]}[".startswith(loaded)}
            sharing = sharing | {"links": links}
        self._state.restore(saved, sharing)
        lines = []
        for name, rates in trainers.items():
            # A schedule's function may read the state, so it is asked once that is loaded.
            is_changed = is_new[name] or any(
                entries[each].schedule_differences(self._old[each])
                for each in self._scheduling(name)
            )
            taken = self._steps_taken(name) if is_changed else None
            # Each is taken to go on at its pace so far, as once an epoch.
            left = [round(done * (steps - step) / step) for done in taken or ()]
            rates.apply(self._optimizers_began(name), taken, left)
            now = _rates_in({"param_groups": o.param_groups} for o in entries[name].optimizers())
            lines.append(f'the rate of "{name}" is {now}, and was {was[name]}')
        return lines

    def _scheduling(self, name: str) -> list[str]:
        """The entries whose schedulers set this one's rates."""
        own = self._state.entries[name]
        others = [
            other
            for other, entry in self._state.entries.items()
            if _is_scheduler(entry) and entry.value.optimizer in own.optimizers()
        ]
        return [name] * isinstance(own, LearnerEntry) + others

    def _rates(self, name: str) -> ScriptRates:
        entries = self._state.entries
        schedulers = [s for each in self._scheduling(name) for s in entries[each].schedulers()]
        return ScriptRates(entries[name].optimizers(), schedulers)

    def _optimizers_began(self, name: str) -> list[dict[str, Any]]:
        return self._began[name].get("optimizers") or [{}]

    def _has_new_settings(self, name: str, rates: ScriptRates) -> bool:
        began = (self._began.get(each, {}) for each in self._scheduling(name))
        schedulers = [settings for each in began for settings in each.get("schedulers", [])]
        is_new = rates.has_new_schedule(self._optimizers_began(name), schedulers)
        return is_new or self._has_lost_scheduler

    def _steps_taken(self, name: str) -> list[int]:
        """By each scheduler."""
        taken = []
        for each in self._scheduling(name):
            entry, old = self._state.entries[each], self._old.get(each, {})
            if isinstance(entry, LearnerEntry):
                taken += [entry.value.updates] * len(entry.schedulers())
            elif step_needs_argument(entry.value):
                taken.append(0)  # It is told the time, or it follows a metric and begins anew.
            elif can_be_replayed(entry.value) and "steps" in old.get("values", {}):
                taken.append(int(old["values"]["steps"]))
            elif own := self._own[each]["schedulers"][0].get("last_epoch"):
                taken.append(own)
            else:
                raise CheckpointError(
                    f"A branch brings its new schedule up to its first step, but nothing tells how "
                    f'often the loop would have stepped `state["{each}"]` by then. Count it in '
                    "updates and give it to the `Learner`, or step a scheduler of torch's that "
                    "often before the run."
                )
        return taken

    def _keep_own_flags(self, name: str, entry: ModuleEntry, saved: dict[str, Any]) -> None:
        """Those that the script sets otherwise than the old one did."""
        began = self._began[name].get("flags", {})
        for key, flags, label in (
            ("frozen", trained(entry.model), "`{}.requires_grad`"),
            ("in_eval_mode", modes(entry.model), "`{}.training`"),
        ):
            own = {n: on for n, on in flags.items() if began.get(label.format(n or "model")) != on}
            saved[key] = [n for n in saved[key] if n not in own] + [n for n in own if not own[n]]


def _is_scheduler(entry: Entry) -> bool:
    return not isinstance(entry, LearnerEntry) and bool(entry.schedulers())


def _rates_in(optimizers: Iterable[Mapping[str, Any]]) -> str:
    rates = (group["lr"] for each in optimizers for group in each["param_groups"])
    return " / ".join(dict.fromkeys("its own" if r is None else f"{float(r):.4g}" for r in rates))
