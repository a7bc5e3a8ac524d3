"""Two ways to send every rank's bytes to all: gloo, and sockets between the ranks of one host."""

import os
import select
import socket
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist

SMALL_BYTES = 1 << 17
"""Up to this much, over all ranks, is cheaper inside an exchange than in its own collective."""

_MESSAGE_BYTES = 1024
_HEADER_BYTES = 8

Bytes = bytes | bytearray | memoryview


class TransportError(RuntimeError):
    """A rank has gone, or did not answer in time. The transport is of no further use."""


class Patience(NamedTuple):
    timeout: timedelta
    warn_after: timedelta
    warn: Callable[[], None]


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(_HEADER_BYTES) + data


class GlooTransport:
    """All ranks know the size of a first collective beforehand; a second carries what is longer."""

    def __init__(self, control: dist.ProcessGroup) -> None:
        self._control = control
        self._width = _MESSAGE_BYTES

    def gather(self, data: bytes, patience: Patience) -> Sequence[Bytes]:
        data = _framed(data)
        try:
            frames = self._all_gather(data[: self._width], self._width, patience)
            longest = _HEADER_BYTES + max(int.from_bytes(each[:_HEADER_BYTES]) for each in frames)
            if longest > self._width:
                frames = self._all_gather(data, longest, patience)
                if longest * len(frames) <= 2 * SMALL_BYTES:
                    self._width = longest + _MESSAGE_BYTES  # The next step's will be as long.
        except RuntimeError as error:
            raise TransportError(str(error)) from error
        return [each[_HEADER_BYTES:][: int.from_bytes(each[:_HEADER_BYTES])] for each in frames]

    def _all_gather(self, data: bytes, width: int, patience: Patience) -> list[memoryview]:
        own = torch.frombuffer(bytearray(data.ljust(width, b"\0")), dtype=torch.uint8)
        received = own.new_empty(self._control.size(), width)
        work = self._control.allgather(list(received), own, timeout=patience.timeout)
        try:
            work.wait(patience.warn_after)
        except RuntimeError:
            if not work.is_completed():
                patience.warn()
            work.wait()
        return [row.data for row in received.numpy()]


class SocketTransport:
    """A socket to each other rank. It needs no thread, whose wake-ups are most of gloo's time."""

    def __init__(self, peers: dict[int, socket.socket]) -> None:
        self._peers = peers
        self._is_in_step = True
        for peer in peers.values():
            peer.setblocking(False)
        _open_transports.add(self)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._is_in_step = False
        for peer in self._peers.values():
            peer.close()

    def gather(self, data: bytes, patience: Patience) -> Sequence[Bytes]:
        try:
            if not self._is_in_step:
                raise TransportError("An earlier exchange was broken off.")
            # A signal's handler can raise anywhere, and half a message must never be read on.
            self._is_in_step = False
            messages: list[Bytes] = [data] * (len(self._peers) + 1)
            frame = memoryview(_framed(data))
            transfers = [(peer, _send(peer, frame)) for peer in self._peers.values()]
            transfers += [(peer, _receive(peer, messages, r)) for r, peer in self._peers.items()]
            _complete(transfers, patience)
            self._is_in_step = True
        except TransportError:
            for peer in self._peers.values():
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)  # So that no rank goes on waiting for this one.
            raise
        return messages


_open_transports: WeakSet[SocketTransport] = WeakSet()


def _close_in_child() -> None:
    """A loader's worker that kept the sockets would hide its rank's death from the others."""
    for transport in _open_transports:
        transport.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)

Transfer = Iterator[int]
"""Goes on until it would block, and then yields the event that it waits for."""


def _send(peer: socket.socket, data: memoryview) -> Transfer:
    while data:
        try:
            data = data[peer.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            yield select.POLLOUT


def _receive(peer: socket.socket, messages: list[Bytes], rank: int) -> Transfer:
    header = yield from _read(peer, _HEADER_BYTES)
    messages[rank] = yield from _read(peer, int.from_bytes(header))


def _read(peer: socket.socket, size: int) -> Generator[int, None, bytearray]:
    missing = memoryview(data := bytearray(size))
    while missing:
        try:
            if not (received := peer.recv_into(missing)):
                raise ConnectionResetError("A rank closed its socket.")
            missing = missing[received:]
        except BlockingIOError:
            yield select.POLLIN
    return data


def _complete(transfers: list[tuple[socket.socket, Transfer]], patience: Patience) -> None:
    """Send and receive at once: if all sent first, long messages would fill every buffer."""
    started, has_warned = time.monotonic(), False
    while True:
        events: dict[socket.socket, int] = {}
        unfinished = []
        for peer, transfer in transfers:
            try:
                event = next(transfer, 0)
            except ConnectionError as error:
                raise TransportError(str(error)) from error
            if event:
                events[peer] = events.get(peer, 0) | event
                unfinished.append((peer, transfer))
        if not (transfers := unfinished):
            return
        poll = select.poll()
        for peer, event in events.items():
            poll.register(peer, event)
        limit = patience.timeout if has_warned else min(patience.timeout, patience.warn_after)
        if not poll.poll(max(0, limit.total_seconds() - (time.monotonic() - started)) * 1000):
            if limit == patience.timeout:
                raise TransportError(f"No answer came in {limit.total_seconds():g} s.")
            has_warned = True
            patience.warn()
