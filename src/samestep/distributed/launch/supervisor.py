"""Starts the ranks and sees all of them to an end."""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any, TextIO

from samestep.distributed.launch.messages import Kind, Outcome, never_joined
from samestep.distributed.launch.relay import Relay
from samestep.distributed.launch.rendezvous import Rendezvous
from samestep.distributed.signals import discard_dead_output, unclaimed_stop_signals
from samestep.errors import warn

# Seconds until SIGTERM. Once the cause of a failure is known, the others get a moment to notice.
_AFTER_FAILURE = 2.0
# Otherwise a rank may still be writing a checkpoint, or uploading a tracker's last values.
_PATIENCE = 120.0
# Seconds from SIGTERM to SIGKILL.
_GRACE = 15.0

# The path comes first, since samestep itself may be found only through it.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from samestep.distributed.launch.child import main; main(int(sys.argv[1]))"
)


class Rank:
    """One child process, with whatever processes it starts."""

    def __init__(self, rank: int, environment: dict[str, str]) -> None:
        self.rank = rank
        self.outcome: Outcome | None = None
        self.running = True
        self.forced = False
        self.overstays_at = math.inf
        """When it should have exited, once it has reported its outcome."""
        self._channel, theirs = Pipe()
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(theirs.fileno()), path],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=_terminal_or_pipe(sys.stdout),
                stderr=_terminal_or_pipe(sys.stderr),
                pass_fds=[theirs.fileno()],
                # Terminals and Jupyter signal a whole group, and a rank must hear it only once.
                start_new_session=True,
            )
        pipes = [(self._process.stdout, sys.stdout), (self._process.stderr, sys.stderr)]
        self._relays = [Relay(pipe, target) for pipe, target in pipes if pipe is not None]

    def send(self, job: bytes) -> None:
        with suppress(OSError):  # It died at once, which `poll` reports.
            self._channel.send_bytes(job)

    def sources(self) -> list[Any]:
        pipes = [relay.pipe for relay in self._relays if not relay.pipe.closed]
        return pipes + ([self._channel] if self.outcome is None else [])

    def poll(self) -> None:
        code = self._process.poll()
        for relay in self._relays:
            relay.pump()
        if self.outcome is None and self._channel.poll():
            with suppress(EOFError, OSError):
                self.outcome = pickle.loads(self._channel.recv_bytes())
                self.overstays_at = time.monotonic() + _PATIENCE
        if code is not None or time.monotonic() > self.overstays_at + _GRACE:
            self.close()

    def signal(self, number: int) -> None:
        # Only the rank itself: it needs its DataLoader workers to finish the step.
        self._process.send_signal(number)

    def close(self) -> None:
        if not self.running:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        code = self._process.wait()
        self.running = False
        for relay in self._relays:
            relay.close()
        self._channel.close()
        if self.outcome is None:
            kind = Kind.KILLED if self.forced else Kind.DIED
            self.outcome = Outcome(self.rank, kind, f"Rank {self.rank} {_describe_exit(code)}")


def supervise(job: bytes, meeting: Rendezvous) -> tuple[list[Outcome], int | None]:
    """Each rank's outcome, and the signal that interrupted them if one did."""
    with _caught_signals() as signals, ExitStack() as stack:
        ranks = []
        for number, environment in enumerate(meeting.environments):
            ranks.append(Rank(number, environment))
            stack.callback(ranks[-1].close)
        for rank in ranks:
            rank.send(job)
        _watch(ranks, signals, meeting)
    return [rank.outcome for rank in ranks if rank.outcome], signals[0] if signals else None


def _watch(ranks: list[Rank], signals: list[int], meeting: Rendezvous) -> None:
    passed_on = False
    deadline = math.inf
    while running := [rank for rank in ranks if rank.running]:
        if signals and not passed_on:
            passed_on = True
            for rank in running:
                rank.signal(signals[0])
            discard_dead_output()
            print("Stopping the processes. Interrupt again to kill them.", file=sys.stderr)
        _fail_absentees(ranks, meeting)
        now = time.monotonic()
        deadline = min(deadline, now + _time_left(ranks, interrupted=bool(signals)))
        # A scheduler may repeat SIGTERM, and follows it with SIGKILL when it means to.
        if signal.SIGINT in signals[1:] or now > deadline + _GRACE:
            for rank in running:
                rank.forced = True
            return
        # The others may be waiting for a rank that has returned, until its connections close.
        _terminate([r for r in running if not r.forced and now > min(deadline, r.overstays_at)])
        wait([source for rank in running for source in rank.sources()], timeout=0.05)
        for rank in running:
            rank.poll()


def _fail_absentees(ranks: list[Rank], meeting: Rendezvous) -> None:
    """Ranks that wait to join hear nothing of one that has gone, until torch's timeout."""
    outcomes = [rank.outcome for rank in ranks if rank.outcome]
    if len(outcomes) < len(ranks) and all(each.kind is Kind.RETURNED for each in outcomes):
        absent = [each.rank for each in outcomes if not each.has_joined]
        if absent and meeting.has_begun():
            ranks[absent[0]].outcome = never_joined(absent[0])


def _time_left(ranks: list[Rank], *, interrupted: bool) -> float:
    kinds = [rank.outcome.kind for rank in ranks if rank.outcome is not None]
    if not interrupted and (Kind.RAISED in kinds or Kind.DIED in kinds):
        return _AFTER_FAILURE
    if any(kind is not Kind.RETURNED for kind in kinds):
        return _PATIENCE
    return math.inf


def _terminate(ranks: list[Rank]) -> None:
    for rank in ranks:
        rank.forced = True
        rank.signal(signal.SIGTERM)
    if ranks and all(rank.outcome and rank.outcome.kind is Kind.RETURNED for rank in ranks):
        warn(
            f"Rank {ranks[0].rank} returned from the function but did not exit, so it was ended. "
            "Join the threads and close the pools that the function starts."
        )


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in unclaimed_stop_signals("SIGINT", "SIGTERM"):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    previous = signal.signal(number, lambda number, _: caught.append(number))
                    stack.callback(signal.signal, number, previous)
        yield caught


def _terminal_or_pipe(stream: TextIO) -> int:
    """A terminal is handed on as it is, so that progress bars can draw on it."""
    with suppress(AttributeError, OSError, ValueError):
        if stream.isatty():
            return stream.fileno()
    return subprocess.PIPE


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before the function returned. Its output is above."
    cause = f"was killed by signal {-code} ({signal.strsignal(-code)})."
    if -code == signal.SIGKILL:
        return f"{cause} The usual cause is too little memory: lower `micro_batch` or `processes`."
    return f"{cause} Set PYTHONFAULTHANDLER=1 to see where a crash happens."
