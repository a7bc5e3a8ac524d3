"""Turns a request to stop into a note that the ranks act on together at the end of the step."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from samestep.distributed.communicator import Communicator
from samestep.distributed.signals import discard_dead_output, unclaimed_stop_signals
from samestep.errors import raised_on_all_ranks


@contextmanager
def stop_requests(comm: Communicator) -> Iterator[None]:
    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and comm.own_signal == signal.SIGINT:
            raise KeyboardInterrupt
        comm.own_signal = number
        discard_dead_output()
        if number == signal.SIGINT and comm.rank == 0:
            with suppress(OSError):  # Not print, which the signal may have interrupted.
                os.write(2, b"\nsamestep: saving after this step; Ctrl-C again stops at once\n")

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = unclaimed_stop_signals("SIGTERM", "SIGINT", "SIGUSR1") if in_main_thread else []
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        comm.own_signal = comm.agreed_signal = 0


def stop(number: int) -> NoReturn:
    """End the process as the signal would have, past any `except Exception`."""
    if number == signal.SIGINT:
        raise raised_on_all_ranks(KeyboardInterrupt())
    try:
        sys.exit(128 + number)  # W&B takes a run's status from this call, not from the exception.
    except SystemExit as ending:
        raised_on_all_ranks(ending)
        raise
