"""The main program of a launched process."""

import io
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from samestep.distributed.launch import messages


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    rank = int(os.environ["RANK"])
    streams = [s for s in (sys.stdout, sys.stderr) if isinstance(s, io.TextIOWrapper)]
    for stream in streams:
        # A line at a time: it shows at once, and stays whole among the other ranks' lines.
        stream.reconfigure(line_buffering=True, write_through=False)
    try:
        job = parent.recv_bytes()
        threading.Thread(target=_die_with_parent, args=(os.dup(descriptor),), daemon=True).start()
        fn, args = messages.unpack_job(job)
        del job
        outcome = messages.returned(rank, fn(*args))
    except BaseException as error:
        outcome = messages.raised(rank, error)
    # A late Ctrl-C must not cut the report short.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
    with suppress(OSError):
        parent.send_bytes(pickle.dumps(outcome))
    dist = sys.modules.get("torch.distributed")
    # A group that is left to the interpreter's shutdown can abort the process. After a failure,
    # though, NCCL's shutdown would wait for peers that never come.
    if dist is not None and dist.is_initialized() and outcome.kind is messages.Kind.RETURNED:
        dist.destroy_process_group()


def _die_with_parent(descriptor: int) -> None:
    """The parent sends nothing after the job, so this read returns only once it is gone."""
    with suppress(OSError):
        os.read(descriptor, 1)
    os.killpg(os.getpid(), signal.SIGKILL)
