"""How much larger a micro-batch may be, from the memory that the steps so far have taken."""

import math
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from samestep.devices.accelerator import module_of, properties

HOST_SHARE, DEVICE_SHARE = 0.5, 0.85

_CGROUPS = Path("/sys/fs/cgroup")
# The limit and the use, in versions 2 and 1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}


class Memory:
    """Make it between steps, once the gradients and the optimizer's state exist.

    It reads the peak of the process's whole life, which errs on the safe side and resets nothing.
    """

    def __init__(self, device: torch.device, ranks_on_host: int) -> None:
        self._device = device
        if device.type == "cpu":
            self._base = psutil.Process().memory_info().rss
            self._room = HOST_SHARE * min(_free_on_host()) / ranks_on_host
        elif total := getattr(properties(device), "total_memory", None):
            self._base = module_of(device).memory_allocated(device)
            self._room = DEVICE_SHARE * total - self._base
        else:
            self._base, self._room = 0, math.inf  # A step that does not fit is redone.

    def growth(self) -> float:
        if self._room == math.inf:
            return math.inf
        if self._device.type == "cpu":
            unit = 1 if sys.platform == "darwin" else 1024
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        else:
            peak = module_of(self._device).max_memory_allocated(self._device)
        return float(self._room / max(1, peak - self._base))


def _free_on_host() -> Iterator[int]:
    """A container or a Slurm job is killed at its own limit, whatever the host has."""
    yield psutil.virtual_memory().available
    for line in Path("/proc/self/cgroup").read_text().splitlines() if psutil.LINUX else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        own = Path(name.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (own, *own.parents)):
            limit, used = (folder / name for name in _CGROUP_FILES[controller])
            if limit.exists() and (text := limit.read_text().strip()) != "max":
                # The use includes cached files, which the kernel gives back.
                words = (folder / "memory.stat").read_text().split()
                cached = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                spare = cached.get("total_inactive_file", cached.get("inactive_file", 0))
                yield int(text) - int(used.read_text()) + spare
