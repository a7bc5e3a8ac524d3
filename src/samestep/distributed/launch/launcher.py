"""Runs a function on several local processes, from a script or a notebook.

The processes are fresh interpreters. A fork hangs once the parent has used threads, and
multiprocessing's spawn cannot find a function that a notebook defined.
"""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from samestep.arguments import whole_number
from samestep.distributed.launch import messages
from samestep.distributed.launch.rendezvous import rendezvous
from samestep.distributed.launch.supervisor import supervise
from samestep.errors import InputError, SamestepError

Result = TypeVar("Result")


def launch(fn: Callable[..., Result], *args: Any, processes: int) -> Result:
    """Run `fn(*args)` on `processes` new local processes, and return rank 0's result.

    Each gets a copy of `fn`, `args` and the globals that `fn` uses, and torchrun's environment
    variables. Their output shows here, and the first error among them is raised here. Ctrl-C and
    SIGTERM are passed on, so that a `Run` can finish its step and save; a second one kills them.
    """
    processes = whole_number("processes", processes)
    if not callable(fn):
        raise InputError(
            f"`launch` needs a function, but got {fn!r:.60}. "
            "Write `launch(train, config, processes=2)`, not `launch(train(config), processes=2)`."
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError(
            "`launch` was called in a process that torchrun or `launch` started, so every rank "
            "would start ranks of its own. Call the function directly here. If the call is at the "
            'top of a module that the ranks import, put it under `if __name__ == "__main__":`.'
        )
    if os.name != "posix":
        raise SamestepError("`launch` needs Linux or macOS. On Windows, use WSL or torchrun.")

    job = messages.pack_job(fn, args)
    with rendezvous(processes) as meeting:
        outcomes, interruption = supervise(job, meeting)
    failure = messages.first_failure(outcomes)
    if interruption is not None:
        if failure is not None and failure.kind is messages.Kind.RAISED:
            print(failure.text, file=sys.stderr, flush=True)
        # Now the signal does what it would have done without us.
        signal.raise_signal(interruption)
    if failure is not None:
        raise failure.error()
    result: Result = outcomes[0].result()
    return result
