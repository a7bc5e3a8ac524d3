"""What a loss of the user's keeps beside its weights, such as a counter or a bank of negatives."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samestep.data.batches import leaves_in, to_device
from samestep.sentence_transformers import kinds

_FILE = "samestep_loss_attributes.pt"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NUMBERS = (bool, int, float, type(None))


def numbers_of(trainer: Any) -> dict[str, Any]:
    """One that training leaves alone is a setting, which a resume takes from the script."""
    found = ((name, vars(part)[key]) for name, part, key in _attributes(trainer))
    return {name: value for name, value in found if type(value) in _NUMBERS}


def data_of(trainer: Any) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each attribute that a checkpoint could hold, with its owner and its name."""
    for _, part, key in _attributes(trainer):
        value = vars(part)[key]
        if type(value) in _NUMBERS or _is_data(list(value) if isinstance(value, deque) else value):
            yield part, key, value


def save(trainer: Any, folder: str, first_numbers: dict[str, Any]) -> None:
    saved = {}
    for name, part, key in _attributes(trainer):
        value = vars(part)[key]
        value = list(value) if isinstance(value, deque) else value
        if type(value) in _NUMBERS:
            if name not in first_numbers or value != first_numbers[name]:
                saved[name] = value
        elif _is_data(value):
            saved[name] = value
    if saved:
        torch.save(saved, Path(folder, _FILE))


def load(trainer: Any, folder: str) -> None:
    if not (path := Path(folder, _FILE)).exists():
        return
    saved = torch.load(path, map_location="cpu", weights_only=True)
    parts = dict(_parts(trainer))
    for name, value in to_device(saved, trainer.args.device).items():
        owner, _, key = name.rpartition(".")
        if owner in parts:
            old = vars(parts[owner]).get(key)
            vars(parts[owner])[key] = deque(value, old.maxlen) if isinstance(old, deque) else value


def _is_data(value: Any) -> bool:
    """Whether it is a list or holds tensors, and can be loaded without running code."""
    if type(value) not in (Tensor, list, tuple, dict):
        return False
    kinds_in = set(map(type, leaves_in(value)))
    return kinds_in <= {Tensor, *_NUMBERS} and (Tensor in kinds_in or type(value) is list)


def _parts(trainer: Any) -> Iterator[tuple[str, nn.Module]]:
    for dataset, loss in kinds.losses_of(trainer).items():
        for nth, part in enumerate(kinds.parts_of(loss)):
            if not kinds.is_encoder(part) and not kinds.is_theirs(type(part)):
                yield f"{dataset}.{nth}", part


def _attributes(trainer: Any) -> Iterator[tuple[str, nn.Module, str]]:
    for owner, part in _parts(trainer):
        for key in sorted(vars(part).keys() - _OF_EVERY_MODULE):
            yield f"{owner}.{key}", part, key
