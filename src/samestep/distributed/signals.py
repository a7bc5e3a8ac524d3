"""Which signals ask a job to stop, and how its output outlives whoever sent one."""

import os
import select
import signal

from samestep.errors import STOP_SIGNALS

# The reader of a pipe gets the same signal, and takes a moment to die of it.
_READER_MILLISECONDS = 50


def unclaimed_stop_signals(*always: str) -> list[int]:
    """Those of these names, and the others unless the program, or `nohup`, has settled them."""
    return [
        number
        for number in STOP_SIGNALS
        if number.name in always or signal.getsignal(number) is signal.SIG_DFL
    ]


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
