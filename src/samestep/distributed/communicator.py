"""How ranks take decisions together.

Every meeting of the ranks opens with `exchange`, which pairs with any other exchange. So a rank
that has failed, or is somewhere else in the program, is noticed by all, where two different
collectives would hang or abort. No user code runs between an exchange and the tensor collectives
that follow it.
"""

import mmap
import pickle
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from samestep.distributed import failures
from samestep.distributed.joining import failure, is_joined, join
from samestep.distributed.local import host
from samestep.distributed.local.transport import (
    GlooTransport,
    Patience,
    SocketTransport,
    TransportError,
)
from samestep.errors import InputError, is_raised_on_all_ranks, raised_on_all_ranks

T = TypeVar("T")

_FAILED = "failed"
# Peers inside one of FSDP's or the user's collectives never come to hear of a failure.
_FAILURE_PATIENCE = timedelta(seconds=5)


class Communicator:
    """The ranks of a job; with one process, a stand-in that sends nothing."""

    def __init__(self, control: dist.ProcessGroup | None = None) -> None:
        self.control = control
        """A CPU group of our own, which the user's and FSDP's collectives cannot disturb."""
        self.rank = 0 if control is None else control.rank()
        self.size = 1 if control is None else control.size()
        self.own_signal = 0
        """A request to stop, as a number. The next exchange agrees on the ranks' largest."""
        self.agreed_signal = 0
        self.memory: mmap.mmap | None = None
        """What the ranks share, if they are on one host."""
        self._transport: GlooTransport | SocketTransport | None = (
            None if control is None else GlooTransport(control)
        )

    def link_host(self) -> None:
        """Use the quicker ways of one host, if the ranks are on one. Every rank must call."""
        with self.together():
            link = host.link(
                self.rank, self.size, partial(self.exchange, "the ranks' first meeting")
            )
        if link is not None:
            self._transport, self.memory = link

    def exchange(self, tag: str, payload: T) -> list[T]:
        """Every rank's payload, by rank. `tag` says what this rank is doing."""
        if self.control is None:
            self.agreed_signal = self.own_signal
            return [payload]
        try:
            messages = self._gather((tag, self.own_signal, payload), dist.default_pg_timeout)
        except TransportError as error:
            raise raised_on_all_ranks(failures.lost_peer(self.control, tag)) from error
        tags, signals, payloads = zip(*messages, strict=True)
        if _FAILED in tags:
            rank = tags.index(_FAILED)
            raise raised_on_all_ranks(failures.peer_failed(rank, payloads[rank]))
        for rank, other in enumerate(tags):
            if other != tags[0]:
                raise raised_on_all_ranks(failures.out_of_step(tags[0], rank, other))
        self.agreed_signal = max(signals)
        return list(payloads)

    def from_main(self, tag: str, compute: Callable[[], T]) -> T:
        """What `compute` returns on rank 0, which alone calls it."""
        result: Any = compute() if self.rank == 0 else None
        first: T = self.exchange(tag, result)[0]
        return first

    def require_same(self, tag: str, own: Mapping[str, Any], fix: str) -> None:
        """Raise unless all ranks pass equal values. `own` names each for the message."""
        first, *others = self.exchange(tag, own)
        for rank, other in enumerate(others, 1):
            for name, value in first.items():
                if other.get(name) != value:
                    problem = (
                        f"The ranks differ in {name}: {value!r:.200} on rank 0, but "
                        f"{other.get(name)!r:.200} on rank {rank}."
                    )
                    raise raised_on_all_ranks(InputError(f"{problem} {fix}"))

    def together(self) -> AbstractContextManager[None]:
        """Let an exception in this block end the other ranks too."""
        return _Announcer(self)

    def announce(self, error: BaseException) -> None:
        """Tell the other ranks of `error`, unless they know."""
        if self.control is None or is_raised_on_all_ranks(error):
            return
        raised_on_all_ranks(error)
        failure.set()
        text = "".join(traceback.format_exception(error)).strip()
        with suppress(RuntimeError):
            failures.record(self.control, error, text)
            self._gather((_FAILED, 0, text), _FAILURE_PATIENCE)
            failures.forget(self.control)

    def _gather(self, message: tuple[str, int, Any], timeout: timedelta) -> list[Any]:
        assert self._transport is not None
        warning = partial(failures.warn_of_wait, self.rank, message[0])
        patience = Patience(timeout, failures.WARN_AFTER, warning)
        frames = self._transport.gather(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), patience)
        return [message if n == self.rank else pickle.loads(each) for n, each in enumerate(frames)]


class _Announcer:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._comm.announce(error)


_current: tuple[dist.ProcessGroup | None, Communicator] = (None, Communicator())


def current_communicator(tag: str) -> Communicator:
    """The job's ranks. The first call joins them, so every rank must make it."""
    global _current
    join()
    world = dist.group.WORLD if is_joined() and dist.get_world_size() > 1 else None
    if world is not _current[0]:
        comm = Communicator(None if world is None else _new_control_group(tag))
        if world is not None:
            comm.link_host()
        _current = (world, comm)
    return _current[1]


def _new_control_group(tag: str) -> dist.ProcessGroup:
    patience = failures.WARN_AFTER
    watchdog = threading.Timer(patience.seconds, failures.warn_of_wait, (dist.get_rank(), tag))
    watchdog.daemon = True
    watchdog.start()
    try:
        # Unlike making a group, a barrier notices that a rank has gone.
        dist.barrier()
        control: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=patience)
    except RuntimeError as error:
        raise failures.peer_left(dist.get_rank(), tag) from error
    finally:
        watchdog.cancel()
    control.set_timeout(dist.default_pg_timeout)
    return control
