"""How much more memory this host can give, without a scheduler's limit ending the job."""

import math
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def spare_bytes() -> float:
    """Infinite where Linux's files do not tell."""
    spare = [math.inf]
    with suppress(OSError):
        spare.append(_fields(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                own = _CGROUPS / controllers / path.lstrip("/")
                spare += map(_left_in, (own, *own.parents))
    return min(spare)


def _left_in(group: Path) -> float:
    """Cached files do not count as used, since the kernel gives them up."""
    with suppress(OSError, ValueError, KeyError):
        used = _fields(group / "memory.stat")
        if "hierarchical_memory_limit" in used:  # Version 1 of cgroups.
            return (
                used["hierarchical_memory_limit"] - used["total_rss"] - used.get("total_shmem", 0)
            )
        return int((group / "memory.max").read_text()) - used["anon"] - used["shmem"]
    return math.inf


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
