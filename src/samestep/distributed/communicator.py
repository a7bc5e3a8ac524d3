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
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from samestep.distributed import failures, messages
from samestep.distributed.early_sums import EarlySums, Started
from samestep.distributed.joining import DEFAULT_TIMEOUT, failure, is_joined, join, users_timeout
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


class _Frame(NamedTuple):
    tag: str
    signal: int
    started: list[Started]
    message: messages.Message


class Communicator:
    """The ranks of a job; with one process, a stand-in that sends nothing."""

    def __init__(
        self, control: dist.ProcessGroup | None = None, timeout: timedelta = DEFAULT_TIMEOUT
    ) -> None:
        self.control = control
        """A CPU group of our own, which the user's and FSDP's collectives cannot disturb."""
        self.on_device: dist.ProcessGroup | None = None
        """The group for an accelerator's tensors; None is the default one."""
        self.peers: frozenset[int] = frozenset()
        """In a split model, the job's ranks that hold the same part as this one."""
        self.views: dict[Any, Communicator] = {}
        """The job's replicas for each way of splitting a model, since their groups are costly."""
        self.timeout = timeout
        self.device = torch.device("cpu")
        """Tensors that are on it arrive on it. All others arrive on the CPU."""
        self.early_sums = EarlySums(timeout)
        self._apart: Communicator | None = None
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

    @property
    def job(self) -> "Communicator":
        """All processes, where these are only one of each replica of a split model."""
        return self

    @property
    def is_main(self) -> bool:
        return self.job.rank == 0

    def apart(self) -> "Communicator":
        """The same ranks over a group of their own, for another thread. Every rank must call."""
        if self.control is None:
            return Communicator()
        if self._apart is None:
            group = dist.new_group(backend="gloo", timeout=self.timeout)
            self._apart = Communicator(group, self.timeout)
        return self._apart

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
        message, own = messages.encode(payload, self.device)
        try:
            frames = self._gather(tag, message, self.timeout)
        except TransportError as error:
            lost = failures.lost_peer(self.control, tag, self.timeout)
            raise raised_on_all_ranks(lost) from error
        tags, signals, _, received = zip(*frames, strict=True)
        if _FAILED in tags:
            rank = tags.index(_FAILED)
            raise raised_on_all_ranks(failures.peer_failed(rank, received[rank].body.decode()))
        for rank, other in enumerate(tags):
            if other != tags[0]:
                raise raised_on_all_ranks(failures.out_of_step(tags[0], rank, other))
        self.agreed_signal = max(signals)
        beside: list[Any] = [()] * self.size
        if any(each.forms for each in received):
            beside = messages.gather_tensors(received, own, self.device)
        return [
            payload if rank == self.rank else messages.decode(each, beside[rank])
            for rank, each in enumerate(received)
        ]

    def of_replicas(self, answers: list[T]) -> list[T]:
        """Of the answers to an exchange of the whole `job`, those that `exchange` would give."""
        return answers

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
            message = messages.Message(text.encode(errors="replace"), [])
            self._gather(_FAILED, message, _FAILURE_PATIENCE)
            failures.forget(self.control)

    def _gather(self, tag: str, message: messages.Message, timeout: timedelta) -> list[_Frame]:
        assert self._transport is not None
        started, self.early_sums.started = self.early_sums.started, []
        own = pickle.dumps(_Frame(tag, self.own_signal, started, message), pickle.HIGHEST_PROTOCOL)
        warning = partial(failures.warn_of_wait, self.rank, tag)
        patience = Patience(timeout, failures.WARN_AFTER, warning)
        frames: list[_Frame] = list(map(pickle.loads, self._transport.gather(own, patience)))
        if any(frame.started != started for frame in frames):
            self.early_sums.make_up_for(started, [frame.started for frame in frames])
        return frames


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
        comm = Communicator()
        if world is not None:
            timeout = users_timeout()
            comm = Communicator(_new_control_group(tag, timeout), timeout)
            comm.link_host()
        _current = (world, comm)
    return _current[1]


def _new_control_group(tag: str, timeout: timedelta) -> dist.ProcessGroup:
    patience, rank = failures.WARN_AFTER, dist.get_rank()
    watchdog = threading.Timer(patience.seconds, failures.warn_of_wait, (rank, tag))
    watchdog.daemon = True
    watchdog.start()
    try:
        # Unlike making a group, a barrier notices that a rank has gone.
        dist.barrier()
    except RuntimeError as error:
        raise failures.peer_left(rank, tag, timeout) from error
    finally:
        watchdog.cancel()
    try:
        control: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=min(patience, timeout))
    except RuntimeError as error:
        raise failures.cannot_connect(rank, error) from error
    control.set_timeout(timeout)
    return control
