"""Connects ranks that all run on one Linux host, by sockets and a little shared memory.

Neither has a name in the file system, so a killed job leaves nothing behind.
"""

import mmap
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

from samestep.distributed.local.transport import SocketTransport
from samestep.errors import InputError

SLOT_BYTES = 1 << 20
"""Shared memory for each rank. It stays in the processor's cache; more was no faster."""

_SWITCH = "SAMESTEP_SHARED_MEMORY"
# Each rank talks to every other, which gloo's ring does not.
_MOST_RANKS = 16
_SECRET_BYTES = 16
_TIMEOUT_SECONDS = 10


class Link(NamedTuple):
    transport: SocketTransport
    memory: mmap.mmap
    """A slot for each rank, and one more."""


def link(rank: int, size: int, exchange: Callable[[Any], list[Any]]) -> Link | None:
    """Every rank must call. All get a link, or none does: on several hosts, or in a sandbox."""

    def on_all(attempt: Callable[[], Any]) -> list[Any] | None:
        try:
            own = attempt()
        except OSError:
            own = None
        answers = exchange(own)
        return None if None in answers else answers

    is_wanted = _is_wanted() and sys.platform == "linux" and size <= _MOST_RANKS
    with ExitStack() as undo:
        mesh = _Mesh(rank, size, undo)
        invitations = on_all(lambda: mesh.listen() if is_wanted else None)
        if invitations and on_all(lambda: mesh.connect(invitations)):
            for stage in (mesh.accept, mesh.share_memory):
                if not on_all(stage):
                    return None
            undo.pop_all()
            return Link(SocketTransport(mesh.peers), mesh.memory)
    return None


def _is_wanted() -> bool:
    if (setting := os.environ.get(_SWITCH) or "1") not in ("0", "1"):
        raise InputError(
            f"{_SWITCH} is {setting!r}. Set it to 0 to send everything through torch.distributed, "
            "or unset it."
        )
    return setting == "1"


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("samestep"), "r+b")
    # Python lacks that if it was built against an old C library, as conda's is.
    return tempfile.TemporaryFile(dir="/dev/shm")


class _Mesh:
    """The stages of connecting. Each finds all that it needs queued by the one before."""

    memory: mmap.mmap

    def __init__(self, rank: int, size: int, undo: ExitStack) -> None:
        self.peers: dict[int, socket.socket] = {}
        self._rank = rank
        self._size = size
        self._undo = undo
        # Any local user can find the address, but only the ranks are told this.
        self._secret = secrets.token_bytes(_SECRET_BYTES)

    def _own(self, opened: socket.socket) -> socket.socket:
        self._undo.enter_context(opened).settimeout(_TIMEOUT_SECONDS)
        return opened

    def listen(self) -> tuple[str, bytes]:
        address = f"\0samestep-{secrets.token_hex(16)}"
        self._listener = self._own(socket.socket(socket.AF_UNIX))
        self._listener.bind(address)
        self._listener.listen(self._size)
        return address, self._secret

    def connect(self, invitations: list[tuple[str, bytes]]) -> bool:
        for rank, (address, secret) in enumerate(invitations[: self._rank]):
            peer = self.peers[rank] = self._own(socket.socket(socket.AF_UNIX))
            peer.connect(address)
            peer.sendall(secret + bytes([self._rank]))
        return True

    def accept(self) -> bool:
        with self._listener:
            while len(self.peers) < self._size - 1:
                peer = self._own(self._listener.accept()[0])
                greeting = peer.recv(_SECRET_BYTES + 1)
                if not secrets.compare_digest(greeting[:-1], self._secret):
                    raise PermissionError("A process that is not a rank has connected.")
                self.peers[greeting[-1]] = peer
        if self._rank == 0:
            with _nameless_file() as file:
                os.posix_fallocate(file.fileno(), 0, (self._size + 1) * SLOT_BYTES)
                self._map(file.fileno())
                for peer in self.peers.values():
                    socket.send_fds(peer, [b"m"], [file.fileno()])
        return True

    def share_memory(self) -> bool:
        if self._rank:
            if not (descriptors := socket.recv_fds(self.peers[0], 1, 1)[1]):
                raise OSError("The memory's descriptor did not arrive.")
            with open(descriptors[0], "r+b") as file:
                self._map(file.fileno())
        return True

    def _map(self, descriptor: int) -> None:
        self.memory = self._undo.enter_context(mmap.mmap(descriptor, 0))
