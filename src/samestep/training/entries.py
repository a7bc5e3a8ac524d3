"""What a checkpoint takes of each kind of entry in a run's `state`, and how it is put back."""

from collections import deque
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain, repeat
from typing import Any

from numpy import ndarray
from torch import Tensor, nn
from torch.optim import Optimizer

from samestep import arguments
from samestep.checkpoint import settings, weights
from samestep.checkpoint.module_flags import flag_differences, module_flags, set_module_flags
from samestep.checkpoint.optimizers import load_optimizer_state, optimizer_template
from samestep.engine.loss_scale import LossScale
from samestep.errors import InputError
from samestep.modules.wrappers import plain_name
from samestep.training.learner import Learner, LearnerRecord, record_of


class Entry:
    """Anything with `state_dict` and `load_state_dict`."""

    kind = "object"

    def __init__(self, value: Any) -> None:
        self.value = value
        is_fresh_scheduler = hasattr(value, "optimizer") and getattr(value, "last_epoch", 1) <= 0
        self._settings = [settings.scheduler_settings(value)] if is_fresh_scheduler else []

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
        return {"kind": self.kind, "schedulers": self._settings}

    def differences(self, facts: Mapping[str, Any], saved: Any) -> list[str]:
        """Why the saved entry cannot be continued by this one."""
        pairs = zip(facts["schedulers"], self._settings, strict=False)
        return [line for pair in pairs for line in arguments.differences(*pair, "the scheduler's ")]

    def overrides(self, facts: Mapping[str, Any], saved: Any) -> list[str]:
        """The script's settings that the checkpoint's will replace."""
        return []

    def prepare(self, facts: Mapping[str, Any], node: Any) -> None:
        """Make room for the saved entry, whose tensors are not read yet."""


class DictEntry(Entry):
    """The loop's own variables, such as the best score so far."""

    def dump(self) -> Any:
        return dict(self.value)

    def restore(self, saved: Any) -> None:
        _in_place(self.value, saved)


def _in_place(current: Any, saved: Any) -> Any:
    """`saved`, in the objects of `current`, to which the user may hold other references."""
    if isinstance(current, dict) and isinstance(saved, Mapping):
        for name, value in saved.items():
            current[name] = _in_place(current.get(name), value)
    elif isinstance(current, list | tuple) and isinstance(saved, list | tuple):
        items = list(map(_in_place, chain(current, repeat(None)), saved))
        if isinstance(current, tuple):
            return type(current)(*items) if hasattr(current, "_fields") else tuple(items)
        current[:] = items
    elif isinstance(current, set | deque) and type(saved) is type(current):
        current.clear()
        (current.update if isinstance(current, set) else current.extend)(saved)
    elif _is_like(current, saved):
        (current.detach() if isinstance(current, Tensor) else current)[...] = saved
    else:
        return saved
    return current


def _is_like(current: Any, saved: Any) -> bool:
    both = any(isinstance(current, kind) and isinstance(saved, kind) for kind in (Tensor, ndarray))
    return both and (current.shape, current.dtype) == (saved.shape, saved.dtype)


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

    def differences(self, facts: Mapping[str, Any], saved: Any) -> list[str]:
        return weights.module_differences(self.model, saved["model"], dtypes=True)

    def overrides(self, facts: Mapping[str, Any], saved: Any) -> list[str]:
        return flag_differences(self.model, saved)


class LearnerEntry(ModuleEntry):
    kind = "learner"
    value: LearnerRecord

    @property
    def model(self) -> nn.Module:
        return self.value.model

    def outsiders(self) -> list[Tensor]:
        """Parameters that the optimizers train but the model does not hold: a temperature, say."""
        own = set(map(id, self.model.parameters()))
        return [parameter for parameter in self.value.parameters() if id(parameter) not in own]

    def _groups(self) -> list[list[list[str]]]:
        """The names of each optimizer's parameters, by group."""
        names = {id(p): plain_name(self.model, name) for name, p in self.model.named_parameters()}
        return [
            [
                [names.get(id(p), str(tuple(p.shape))) for p in g["params"]]
                for g in each.param_groups
            ]
            for each in self.value.optimizers
        ]

    def dump(self) -> Any:
        learner = self.value
        return super().dump() | {
            "other_parameters": self.outsiders(),
            "optimizers": [optimizer.state_dict() for optimizer in learner.optimizers],
            "optimizer_parameters": self._groups(),
            "schedulers": [scheduler.state_dict() for scheduler in learner.schedulers],
            "updates": learner.updates,
            "loss_scale": asdict(learner.loss_scale),
            "count_per_unit": learner.expected.count_per_unit,
        }

    def template(self) -> Any:
        return super().template() | {
            "other_parameters": self.outsiders(),
            "optimizers": list(map(optimizer_template, self.value.optimizers)),
        }

    def restore(self, saved: Any) -> None:
        learner = self.value
        super().restore(saved)
        for parameter, value in zip(self.outsiders(), saved["other_parameters"], strict=True):
            parameter.detach().copy_(value)
        # Schedulers first: some write to their optimizer as they load.
        for scheduler, state in zip(learner.schedulers, saved["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for optimizer, state in zip(learner.optimizers, saved["optimizers"], strict=True):
            load_optimizer_state(optimizer, state)
        learner.updates = saved["updates"]
        learner.loss_scale = LossScale(**saved["loss_scale"])
        learner.expected.count_per_unit = saved["count_per_unit"]

    def facts(self) -> dict[str, Any]:
        learner = self.value
        return self._made_with(learner.updates) | {"updates": learner.updates}

    def _made_with(self, updates: int) -> dict[str, Any]:
        learner = self.value
        schedulers = zip(learner.schedulers, learner.scheduler_settings, strict=True)
        optimizers = zip(learner.optimizers, learner.optimizer_settings, strict=True)
        return {
            "kind": self.kind,
            "optimizers": [{"type": type(each).__name__} | made for each, made in optimizers],
            "schedulers": [made | settings.function_values(s, updates) for s, made in schedulers],
        }

    def differences(self, facts: Mapping[str, Any], saved: Any) -> list[str]:
        found = super().differences(facts, saved)
        if not found and saved["optimizer_parameters"] != self._groups():
            found.append("the optimizers hold other parameters, or hold them in other groups")
        current = self._made_with(facts["updates"])
        for role in ("optimizers", "schedulers"):
            old, new = ([each["type"] for each in side[role]] for side in (facts, current))
            if old != new:
                return [*found, f"the {role} were {old}, now {new}"]
        for pair in zip(facts["schedulers"], current["schedulers"], strict=True):
            found += arguments.differences(*pair, "the scheduler's ")
        return found

    def overrides(self, facts: Mapping[str, Any], saved: Any) -> list[str]:
        found = super().overrides(facts, saved)
        for pair in zip(facts["optimizers"], self.value.optimizer_settings, strict=True):
            found += arguments.differences(*pair, "the optimizer's ")
        return found

    def prepare(self, facts: Mapping[str, Any], node: Any) -> None:
        """Add again the groups that the loop added with `add_param_group`."""
        by_name = {plain_name(self.model, name): p for name, p in self.model.named_parameters()}
        saved = zip(facts["optimizers"], node["optimizer_parameters"], strict=True)
        for optimizer, own, (made, groups) in zip(
            self.value.optimizers, self._groups(), saved, strict=False
        ):
            if own == groups[: made["groups (length)"]]:
                for names in groups[len(own) :]:
                    if by_name.keys() >= set(names):
                        optimizer.add_param_group({"params": [by_name[name] for name in names]})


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
