"""What a model's optimizers are set to for each parameter, however their groups are arranged."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from samestep.devices.transfers import kept, numbers_of
from samestep.record import files
from samestep.record.facts import Trained, named_weights, own_settings
from samestep.rng.keys import keys

_NO_BETAS = (None, None)


class Reading(NamedTuple):
    """Its numbers may still be tensors on a device."""

    trainable: int
    groups: list[tuple[Any, ...]]
    """For each that trains something, the sum of those tensors' marks, and then its `SETTINGS`."""
    ages: list[Any]
    """For each optimizer, 0 if its state holds no update."""


class Optimizers:
    """A parameter's mark is a random number for its place in the model, which no wrapper moves."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._marks: dict[int, int] = {}

    def read(self) -> tuple[Reading, list[Tensor]]:
        """With the gradients."""
        gradients: list[Tensor] = []
        groups, trainable = [], 0
        for optimizer in self._trained.optimizers:
            for group in optimizer.param_groups:
                held = group["params"]
                own = [found for each in held if (found := each.grad) is not None]
                if len(own) < len(held):
                    held = [each for each in held if each.requires_grad]
                if held:
                    get, betas = group.get, group.get("betas") or _NO_BETAS
                    values = get("lr"), get("weight_decay"), get("eps"), get("momentum", betas[0])
                    groups.append((self._mark(held), *map(_number, (*values, betas[:2][-1]))))
                gradients += own
                trainable += len(held)
        return Reading(trainable, groups, list(map(_age, self._trained.optimizers))), gradients

    def holders(self) -> dict[str, dict[str, int]]:
        """For each setting, and each of its values that is not "off", the marks of its tensors."""
        found: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for optimizer in self._trained.optimizers:
            marks = {
                f"groups[{nth}": self._mark(
                    [each for each in group["params"] if each.requires_grad]
                )
                for nth, group in enumerate(optimizer.param_groups)
            }
            for key, value in own_settings(optimizer).items():
                group, _, name = key.partition("].")
                if value and marks[group]:
                    found[name][str(value)] += marks[group]
        self._marks = {}  # FSDP may have put other tensors in the model for now.
        return {name: dict(values) for name, values in found.items()}

    def _mark(self, tensors: Sequence[Tensor]) -> int:
        try:
            return sum(map(self._marks.__getitem__, map(id, tensors)))
        except KeyError:
            weights = named_weights({"": self._trained}).values()
            # Stored records rest on these.
            marks = (keys(2, np.arange(len(weights))) >> np.uint64(40)).tolist()
            self._marks = {id(w): 1 + mark for w, mark in zip(weights, marks, strict=True)}
            return sum(self._marks.get(id(each), 1) for each in tensors)


def _age(optimizer: Any) -> Any:
    state = next(filter(None, getattr(optimizer, "state", {}).values()), None)
    return _number(state.get("step", 1)) if isinstance(state, dict) else 0.0


def _number(value: Any) -> Any:
    """Or a tensor that holds one. Adafactor's `eps` is a pair, and its rate None."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            return math.nan
        return value.item() if value.is_cpu else kept(value)
    return float(value) if isinstance(value, int | float | np.number) else math.nan


def fill(rows: files.Rows, readings: Sequence[Reading | None]) -> None:
    """Set the optimizers' columns, by one read of the device."""
    known = [each or Reading(0, [], []) for each in readings]
    numbers = [number for each in known for group in each.groups for number in group]
    split = len(numbers)
    numbers += [age for each in known for age in each.ages]
    if Tensor in set(map(type, numbers)):
        numbers = numbers_of(numbers)
    rows["trainable"] = np.array([each.trainable for each in known])
    has_state = np.array(numbers[split:], float) != 0
    rows["stateful"] = np.bincount(_owners([each.ages for each in known]), has_state, len(rows))

    table = np.array(numbers[:split], float).reshape(-1, 1 + len(files.SETTINGS))
    marks, values, owners = table[:, :1], table[:, 1:], _owners([each.groups for each in known])
    least, most, sums = (np.full((len(rows), values.shape[1]), n) for n in (np.nan, np.nan, 0.0))
    np.fmin.at(least, owners, values)
    np.fmax.at(most, owners, values)
    np.add.at(sums, owners, marks * np.nan_to_num(values))
    mean = sums / np.bincount(owners, marks[:, 0], len(rows))[:, None]
    rows["settings"] = np.stack([least, most, mean], axis=2)


def _owners(lists: Sequence[Sequence[Any]]) -> NDArray[np.int64]:
    return np.repeat(np.arange(len(lists)), list(map(len, lists)))
