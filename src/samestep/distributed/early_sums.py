"""Sums that a rank starts before the ranks have met, on process groups that carry nothing else.

Every rank must start the same ones. If one fails first, the exchange that tells of it also tells
what was started, and that rank makes up for them with zeros. So none is left waiting.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

DESCRIPTION = "samestep gradients"


class Started(NamedTuple):
    group: tuple[str, str]
    elements: int
    dtype: torch.dtype


class EarlySums:
    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._groups: dict[tuple[str, str], tuple[dist.ProcessGroup, torch.device]] = {}
        self.started: list[Started] = []
        """Since the last exchange."""

    def group(self, name: str, device: torch.device) -> dist.ProcessGroup:
        """The first call for a name makes it, so every rank must make that call."""
        if (key := _key(name, device)) not in self._groups:
            backend = "gloo" if device.type == "cpu" else None
            group = dist.new_group(backend=backend, timeout=self._timeout, group_desc=DESCRIPTION)
            self._groups[key] = group, device
        return self._groups[key][0]

    def start(self, name: str, flat: Tensor) -> Any:
        """Returns the work to wait for."""
        key = _key(name, flat.device)
        self.started.append(Started(key, len(flat), flat.dtype))
        return dist.all_reduce(flat, group=self._groups[key][0], async_op=True)

    def make_up_for(self, own: Sequence[Started], ranks: Sequence[Sequence[Started]]) -> None:
        for key, (group, device) in self._groups.items():
            longest = max(([each for each in rank if each.group == key] for rank in ranks), key=len)
            for each in longest[sum(each.group == key for each in own) :]:
                zeros = torch.zeros(each.elements, dtype=each.dtype, device=device)
                dist.all_reduce(zeros, group=group, async_op=True)


def _key(name: str, device: torch.device) -> tuple[str, str]:
    # gloo aborts the process when sizes differ, as they would if the ranks updated different
    # learners by mistake. An accelerator's groups cost too much of its memory to have one each.
    return name if device.type == "cpu" else "", device.type
