"""The meeting point of a launch, and the environment that leads each rank to it."""

import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

_HOST = "127.0.0.1"


class Rendezvous(NamedTuple):
    environments: list[dict[str, str]]
    """Each rank's."""
    has_begun: Callable[[], bool]
    """Whether any rank has begun to join the process group."""


@contextmanager
def rendezvous(processes: int) -> Iterator[Rendezvous]:
    """Host the store, as torchrun's agent does."""
    # Not at the top: a rank imports this package before it starts to watch for its parent's death.
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    # Handing over a bound socket leaves no moment for another program to take the port, and
    # keeps the store off the other interfaces, where it would listen by default.
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    store: TCPStore | None = TCPStore(
        _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = {
        **_defaults(processes),
        **os.environ,
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
    try:
        yield Rendezvous(ranks, lambda: store is not None and store.num_keys() > 0)
    finally:
        # A notebook keeps the last traceback, whose frames would keep the port open.
        store = None


def _defaults(processes: int) -> dict[str, str]:
    """Settings that the user's own environment overrides."""
    import torch

    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes))}
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            defaults |= {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        # Otherwise each `Accelerator()` silently believes that it is the only process.
        defaults["ACCELERATE_USE_CPU"] = "true"
    return defaults
