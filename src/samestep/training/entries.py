"""What a checkpoint takes of each kind of entry in a run's `state`, and how it is put back."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from samestep import arguments
from samestep.checkpoint import settings, structure, weights
from samestep.checkpoint.module_flags import module_flags, set_module_flags
from samestep.checkpoint.optimizers import load_optimizer_state, optimizer_template
from samestep.errors import InputError
from samestep.modules.wrappers import plain_name
from samestep.training.learner import Learner, LearnerRecord, record_of

Facts = Mapping[str, Any]
"""An entry's part of the manifest."""

_SCHEDULER = "the scheduler's "


class Entry:
    """Anything with `state_dict` and `load_state_dict`."""

    kind = "object"

    def __init__(self, value: Any) -> None:
        self.value = value

    def optimizers(self) -> list[Optimizer]:
        return [self.value] if isinstance(self.value, Optimizer) else []

    def schedulers(self) -> list[Any]:
        return [self.value] if settings.is_scheduler(self.value) else []

    def dump(self) -> Any:
        return self.value.state_dict()

    def template(self) -> Any:
        """State whose tensors show the loader where the saved ones belong."""
        return optimizer_template(self.value) if isinstance(self.value, Optimizer) else self.dump()

    def restore(self, saved: Any) -> None:
        if isinstance(self.value, Optimizer):
            load_optimizer_state(self.value, saved)
        else:
            self.value.load_state_dict(saved)

    def facts(self) -> dict[str, Any]:
        """For the manifest."""
        return {"kind": self.kind, "values": self._values(None)}

    def _values(self, facts: Facts | None) -> settings.Settings:
        if not (self.schedulers() and hasattr(self.value, "last_epoch")):
            return {}
        steps = self.value.last_epoch if facts is None else facts.get("values", {}).get("steps", 0)
        return {"steps": steps} | settings.function_values(self.value, int(steps))

    def prepare(self, facts: Facts, node: Any) -> None:
        """Make room for the saved entry, whose tensors are not read yet."""

    def differences(self, facts: Facts, saved: Any) -> list[str]:
        """Why the saved entry cannot be continued by this one."""
        return []

    def scheduler_differences(self, facts: Facts) -> list[str]:
        """In the kinds of scheduler, which only a branch may change."""
        return []

    def schedule_differences(self, facts: Facts) -> list[str]:
        """Where the schedulers' functions give other values than they did for the steps so far."""
        return arguments.differences(facts.get("values", {}), self._values(facts), _SCHEDULER)


class DictEntry(Entry):
    """The loop's own variables, such as the best score so far. `State` fills them."""

    def dump(self) -> Any:
        return self.value


class ModuleEntry(Entry):
    kind = "module"

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.value
        return model

    def dump(self) -> Any:
        return {"model": weights.module_state(self.model), **module_flags(self.model)}

    def template(self) -> Any:
        return {"model": weights.shards_of(self.model)}

    def restore(self, saved: Any) -> None:
        weights.load_module_state(self.model, saved["model"])
        set_module_flags(self.model, saved)

    def facts(self) -> dict[str, Any]:
        return {"kind": self.kind, "buffers": structure.buffer_forms(self.model)}

    def prepare(self, facts: Facts, node: Any) -> None:
        if "began" in facts:
            structure.reform_buffers(self.model, facts["began"]["buffers"], facts["buffers"])

    def differences(self, facts: Facts, saved: Any) -> list[str]:
        return weights.module_differences(self.model, saved["model"], dtypes=True)


class LearnerEntry(ModuleEntry):
    kind = "learner"
    value: LearnerRecord

    @property
    def model(self) -> nn.Module:
        return self.value.model

    def optimizers(self) -> list[Optimizer]:
        return self.value.optimizers

    def schedulers(self) -> list[Any]:
        return self.value.schedulers

    def dump(self) -> Any:
        return super().dump() | self.value.dump()

    def template(self) -> Any:
        return super().template() | {
            "other_parameters": self.value.outsiders(),
            "optimizers": list(map(optimizer_template, self.value.optimizers)),
        }

    def restore(self, saved: Any) -> None:
        super().restore(saved)
        self.value.load(saved)

    def facts(self) -> dict[str, Any]:
        learner = self.value
        optimizers = zip(learner.optimizers, learner.optimizer_settings, strict=True)
        return super().facts() | {
            "optimizers": [{"type": type(each).__name__} | made for each, made in optimizers],
            "schedulers": [
                {"type": type(each).__name__} | settings.function_values(each, learner.updates)
                for each in learner.schedulers
            ],
            "functions": [_first_places(_functions(each)) for each in learner.schedulers],
            "updates": learner.updates,
            "update": {"clip_norm": repr(learner.clip_norm), "precision": learner.precision},
        }

    def prepare(self, facts: Facts, node: Any) -> None:
        """Also add again the groups that the loop added with `add_param_group`."""
        super().prepare(facts, node)
        by_name = {plain_name(self.model, name): p for name, p in self.model.named_parameters()}
        saved = zip(facts["optimizers"], node["optimizer_parameters"], strict=True)
        for optimizer, own, (made, groups) in zip(
            self.value.optimizers, self.value.group_names(), saved, strict=False
        ):
            if own == groups[: made["groups (length)"]]:
                for names in groups[len(own) :]:
                    if by_name.keys() >= set(names):
                        has_names = "param_names" in optimizer.param_groups[0]
                        held = [(n, by_name[n]) if has_names else by_name[n] for n in names]
                        optimizer.add_param_group({"params": held})
        for functions, places in self._functions_with(facts):
            for place in places[len(functions) :]:
                if place >= len(functions):
                    break
                functions.append(functions[place])

    def _functions_with(self, facts: Facts) -> list[tuple[list[Any], list[int]]]:
        own = map(_functions, self.value.schedulers)
        return [pair for pair in zip(own, facts.get("functions", []), strict=False) if pair[0]]

    def differences(self, facts: Facts, saved: Any) -> list[str]:
        learner, found = self.value, super().differences(facts, saved)
        if not found and saved["optimizer_parameters"] != learner.group_names():
            found.append("the optimizers hold other parameters, or hold them in other groups")
        return found + _type_differences("optimizers", facts, learner.optimizers)

    def scheduler_differences(self, facts: Facts) -> list[str]:
        found = _type_differences("schedulers", facts, self.value.schedulers)
        if any(len(own) < len(places) for own, places in self._functions_with(facts)):
            found.append(
                "the loop gave the scheduler a new function, which no checkpoint holds; make its "
                "group before the scheduler, with the parameters still frozen"
            )
        return found

    def schedule_differences(self, facts: Facts) -> list[str]:
        return [
            line
            for old, scheduler in zip(facts["schedulers"], self.value.schedulers, strict=False)
            for line in arguments.differences(
                old, settings.function_values(scheduler, facts["updates"]), _SCHEDULER
            )
        ]


def _type_differences(role: str, facts: Facts, own: list[Any]) -> list[str]:
    old, new = [each["type"] for each in facts[role]], [type(each).__name__ for each in own]
    return [f"the {role} were {old}, now {new}"] * (old != new)


def kinds_of(entries: Mapping[str, Entry]) -> dict[str, str]:
    return {name: entry.kind for name, entry in entries.items()}


def _functions(scheduler: Any) -> list[Any]:
    """LambdaLR's own list, with one for each group."""
    return getattr(scheduler, "lr_lambdas", [])


def _first_places(items: list[Any]) -> list[int]:
    return [items.index(item) for item in items]


def make_entry(name: str, value: Any) -> Entry:
    if isinstance(value, Learner):
        return LearnerEntry(record_of(value))
    if isinstance(value, nn.Module):
        return ModuleEntry(value)
    if isinstance(value, dict) and not hasattr(value, "state_dict"):
        return DictEntry(value)
    if not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
        raise InputError(
            f'`state["{name}"]` is a {type(value).__name__}, which cannot be saved and restored. '
            "Pass a learner, a module, a dict, or an object with `state_dict` and "
            "`load_state_dict`."
        )
    return Entry(value)
