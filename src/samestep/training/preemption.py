"""Turns a request to stop into a note that the ranks act on together at the end of the step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from samestep.distributed.communicator import Communicator
from samestep.errors import STOP_SIGNALS, raised_on_all_ranks


@contextmanager
def stop_requests(comm: Communicator) -> Iterator[None]:
    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and comm.own_signal == signal.SIGINT:
            raise KeyboardInterrupt
        comm.own_signal = number
        if number == signal.SIGINT and comm.rank == 0:
            with suppress(OSError):  # Not print, which the signal may have interrupted.
                os.write(2, b"\nsamestep: saving after this step; Ctrl-C again stops at once\n")

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        comm.own_signal = comm.agreed_signal = 0


def stop(number: int) -> BaseException:
    """What ends a process as the signal would have, and passes `except Exception`."""
    error: BaseException = (
        KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
    )
    return raised_on_all_ranks(error)
