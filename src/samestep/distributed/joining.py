"""Joins the process group that torchrun, srun or a launcher like them describes."""

import atexit
import os
import sys
import threading
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from samestep.arguments import optional_seconds
from samestep.devices import accelerator
from samestep.distributed import compat, failures, slurm
from samestep.errors import InputError, PeerError

DEFAULT_TIMEOUT = timedelta(minutes=30)

failure = threading.Event()
"""Set when this rank has failed while the others may still be computing."""


def is_main() -> bool:
    """Whether this is rank 0. Any rank may ask alone."""
    return (dist.get_rank() if is_joined() else _variable("RANK")) == 0


def device(*, timeout: float | timedelta | None = None) -> torch.device:
    """This process's device, after joining the process group. Call it on every rank.

    `timeout` is the most seconds that a rank waits for the others, by default 30 minutes. A process
    group that you have made yourself keeps its own.
    """
    seconds = optional_seconds("timeout", timeout)
    join(timedelta(seconds=seconds) if seconds else DEFAULT_TIMEOUT)
    if (kind := accelerator.available()) is None:
        return torch.device("cpu")
    local_rank = _variable("LOCAL_RANK")
    if accelerator.current(kind).index == 0 < local_rank < torch.accelerator.device_count():
        torch.accelerator.set_device_index(local_rank)  # The user joined, and chose no device.
    return accelerator.current(kind)


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def users_timeout() -> timedelta:
    """That of the default process group."""
    return compat.chosen_timeout() or DEFAULT_TIMEOUT


def join(timeout: timedelta = DEFAULT_TIMEOUT) -> None:
    if is_joined():
        return
    os.environ.update(slurm.variables())  # Other libraries, and the user, read them too.
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return
    backend = _take_device()
    try:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
    except RuntimeError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise PeerError(
            f"Rank {os.environ['RANK']} could not meet the other ranks at {place}: {error}\nCheck "
            "that all were started, and set MASTER_ADDR and MASTER_PORT to an address of rank 0's "
            "host that every host reaches, and a free port there."
        ) from error
    attempt = PrefixStore(_agree_on_attempt(store, rank, size, timeout), store)
    try:
        dist.init_process_group(backend, store=attempt, rank=rank, world_size=size, timeout=timeout)
        # gloo returns while others are still connecting, and they fail if this rank then ends.
        dist.all_reduce(torch.zeros(1, device="cpu"))
    except RuntimeError as error:
        raise failures.cannot_connect(rank, error) from error
    atexit.register(_leave)


def _variable(name: str) -> int:
    return int(os.environ.get(name) or slurm.variables().get(name, "0"))


def _take_device() -> str:
    """Choose this process's device, and return the back ends that suit it."""
    if (kind := accelerator.available()) is None:
        return "gloo"
    local_rank, devices = _variable("LOCAL_RANK"), torch.accelerator.device_count()
    if devices == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        local_rank = 0  # Slurm can show each task only its own.
    if local_rank >= devices:
        hide = 'set CUDA_VISIBLE_DEVICES="" to train on the CPU'
        other = (
            hide
            if kind.type == "cuda"
            else 'call `init_process_group("gloo")` and keep the model on the CPU'
        )
        raise InputError(
            f"This is process {local_rank + 1} on a machine with {devices} {kind.type} device(s). "
            f"Start one process for each, or {other}."
        )
    torch.accelerator.set_device_index(local_rank)
    native = dist.Backend.default_device_backend_map.get(kind.type, "gloo")
    # Windows has CUDA but no NCCL.
    if native == "gloo" or not dist.is_backend_available(native):
        return "gloo"
    return f"cpu:gloo,{kind.type}:{native}"


def _leave() -> None:
    # Left to the interpreter's own shutdown, gloo's threads sometimes abort the process.
    # After a failure, though, NCCL would wait here for peers that wait for this rank.
    failed = failure.is_set() or hasattr(sys, "last_value")
    if is_joined() and not (failed and accelerator.in_use()):
        dist.destroy_process_group()


def _agree_on_attempt(store: Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name that only the processes now alive share.

    torchrun's store outlives a restart, so without it new workers read their dead predecessors'
    addresses. The restart count cannot serve: it does not change when a job grows.
    """
    nonce = uuid.uuid4().hex
    store.set(f"samestep/hello/{rank}", nonce)
    if rank:
        attempt: str = store.get(f"samestep/reply/{nonce}").decode()
        store.set(f"samestep/{attempt}/heard/{rank}", "")
        return attempt
    deadline = time.monotonic() + timeout.total_seconds()
    waiting = list(range(1, size))
    while waiting := [p for p in waiting if not store.check([f"samestep/{nonce}/heard/{p}"])]:
        if time.monotonic() > deadline:
            raise PeerError(f"Ranks {waiting} never joined. Check that they were started.")
        for peer in waiting:
            if store.check([f"samestep/hello/{peer}"]):
                store.set(f"samestep/reply/{store.get(f'samestep/hello/{peer}').decode()}", nonce)
        time.sleep(0.01)
    return nonce
