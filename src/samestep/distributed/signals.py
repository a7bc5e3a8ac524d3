"""Turns a request to stop into a note that the ranks act on together at the end of the step."""

import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from samestep.distributed.communicator import Communicator
from samestep.errors import STOP_SIGNALS, raised_on_all_ranks

# The reader of a pipe gets the same signal, and takes a moment to die of it.
_READER_MILLISECONDS = 50


def unclaimed_stop_signals(*always: str) -> list[int]:
    """Those of these names, and the others unless the program, or `nohup`, has settled them."""
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    return [n for n in STOP_SIGNALS if n.name in always or signal.getsignal(n) in defaults]


@contextmanager
def stop_requests(comm: Communicator, *always: str) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = unclaimed_stop_signals(*always) if in_main_thread else []
    previous = {number: signal.signal(number, partial(note_stop, comm)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        unanswered, comm.own_signal, comm.agreed_signal = comm.own_signal, 0, 0
    if unanswered in numbers:
        signal.raise_signal(unanswered)  # It came after the ranks' last exchange.


def note_stop(comm: Communicator, number: int, _: Any) -> None:
    if number == signal.SIGINT and comm.own_signal == signal.SIGINT:
        raise KeyboardInterrupt
    comm.own_signal = number
    discard_dead_output()
    if number == signal.SIGINT and comm.rank == 0:
        with suppress(OSError):  # Not print, which the signal may have interrupted.
            os.write(2, b"\nsamestep: saving after this step; Ctrl-C again stops at once\n")


def stop(number: int, kind: type[SystemExit] = SystemExit) -> NoReturn:
    """End the process as the signal would have, past any `except Exception`."""
    if number == signal.SIGINT:
        raise raised_on_all_ranks(KeyboardInterrupt())
    with suppress(SystemExit):
        sys.exit(128 + number)  # W&B takes a run's status from this call, not from the exception.
    raise raised_on_all_ranks(kind(128 + number))


def discard_dead_output() -> None:
    """Let a print to a closed terminal, or to a `tee` that has ended, succeed from now on."""
    if os.name != "posix":
        return
    for descriptor in (1, 2):
        watch = select.poll()
        watch.register(descriptor, 0)
        events = watch.poll(_READER_MILLISECONDS)
        if events and events[0][1] & (select.POLLERR | select.POLLHUP):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
