"""Joins the process group that torchrun, or a launcher like it, describes."""

import atexit
import os
import sys
import threading
import time
import uuid

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from samestep.errors import InputError, PeerError

failure = threading.Event()
"""Set when this rank has failed while the others may still be computing."""


def is_main() -> bool:
    """Whether this is rank 0. Any rank may ask alone."""
    return (dist.get_rank() if is_joined() else int(os.environ.get("RANK", 0))) == 0


def device() -> torch.device:
    """This process's device, after joining the process group. Call it on every rank."""
    join()
    if torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if torch.cuda.current_device() == 0 < local_rank < torch.cuda.device_count():
            torch.cuda.set_device(local_rank)  # The user joined the group, and chose no device.
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def join() -> None:
    if is_joined():
        return
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        _refuse_unjoined_slurm_tasks()
        return
    backend = "gloo"
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if gpus == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            local_rank = 0  # Slurm can show each task only its own GPU.
        if local_rank >= gpus:
            raise InputError(
                f"This is process {local_rank + 1} on a machine with {gpus} GPU(s). Start one "
                'process for each GPU, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
            )
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"
    store, rank, size = next(rendezvous("env://", timeout=dist.default_pg_timeout))
    attempt = PrefixStore(_agree_on_attempt(store, rank, size), store)
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=size)
    atexit.register(_leave)


def _leave() -> None:
    # Left to the interpreter's own shutdown, gloo's threads sometimes abort the process.
    # After a failure, though, NCCL would wait here for peers that wait for this rank.
    failed = failure.is_set() or hasattr(sys, "last_value")
    if is_joined() and not (failed and torch.cuda.is_initialized()):
        dist.destroy_process_group()


def _refuse_unjoined_slurm_tasks() -> None:
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1:
        raise InputError(
            f"srun started {tasks} tasks, but RANK and WORLD_SIZE are not set, so each would train "
            "alone. Run torchrun under srun, with one task a node, or set WORLD_SIZE=1 and RANK=0 "
            "(with MASTER_ADDR and MASTER_PORT) in tasks that are meant to be independent."
        )


def _agree_on_attempt(store: Store, rank: int, size: int) -> str:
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
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    waiting = list(range(1, size))
    while waiting := [p for p in waiting if not store.check([f"samestep/{nonce}/heard/{p}"])]:
        if time.monotonic() > deadline:
            raise PeerError(f"Ranks {waiting} never joined. Check that they were started.")
        for peer in waiting:
            if store.check([f"samestep/hello/{peer}"]):
                store.set(f"samestep/reply/{store.get(f'samestep/hello/{peer}').decode()}", nonce)
        time.sleep(0.01)
    return nonce
