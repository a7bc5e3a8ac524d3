"""The variables that torchrun would have set, for tasks that `srun` started."""

import os
import re

# Below the ports that Linux gives to outgoing connections.
_PORTS = range(15000, 30000)


def variables() -> dict[str, str]:
    """Empty unless this is one of several tasks. What the user has set is kept."""
    given = os.environ
    if int(given.get("SLURM_STEP_NUM_TASKS", 1)) < 2:
        return {}
    # Two steps of one job may share a host.
    step = int(given.get("SLURM_JOB_ID", 0)) * 16 + int(given.get("SLURM_STEP_ID", 0))
    found = {
        "RANK": given.get("SLURM_PROCID"),
        "WORLD_SIZE": given["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": given.get("SLURM_LOCALID"),
        "MASTER_ADDR": first_host(
            given.get("SLURM_STEP_NODELIST") or given.get("SLURM_NODELIST", "")
        ),
        "MASTER_PORT": str(_PORTS[step % len(_PORTS)]),
    }
    return {name: value for name, value in found.items() if value and name not in given}


def first_host(hosts: str) -> str:
    """That of task 0, from a list such as `rack[3-4]-gpu[07,09-12],spare`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]
