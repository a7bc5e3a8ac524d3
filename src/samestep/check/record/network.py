"""Refuse connections to anything but the trial's own processes, and write down each refusal.

Where the kernel has closed the network, this only gives the refusal a name.
"""

import errno
import ipaddress
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .patching import Call, argument, when_imported, wrap


def refuse_connections(directory: Path, taken_ports: Collection[int]) -> None:
    """`taken_ports` are those of servers that were on this machine before the trial."""
    when_imported("socket", lambda module: _watch(module, directory, taken_ports))


def _watch(socket: Any, directory: Path, taken_ports: Collection[int]) -> None:
    def is_local(host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host in ("", "localhost", socket.gethostname())
        return address.is_loopback or address.is_unspecified

    def require_own(host: Any, port: Any, connects: bool) -> None:
        host = host.decode(errors="replace") if isinstance(host, bytes) else str(host or "")
        if is_local(host) and not (connects and port in taken_ports):
            return
        name = f"{host}:{port}" if port else host
        with (directory / "refused").open("a", encoding="utf-8", errors="replace") as file:
            file.write(" ".join(name.split()) + "\n")
        reason = f"samestep check allows no connection to {name} without --network"
        if connects:
            raise ConnectionRefusedError(errno.ECONNREFUSED, reason)
        raise socket.gaierror(socket.EAI_NONAME, reason)

    def send(original: Call, handle: Any, *args: Any) -> Any:
        if handle.family in (socket.AF_INET, socket.AF_INET6) and isinstance(args[-1], tuple):
            require_own(*args[-1][:2], connects=True)
        return original(handle, *args)

    def send_quietly(original: Call, handle: Any, *args: Any) -> Any:
        try:
            return send(original, handle, *args)
        except ConnectionRefusedError:
            return errno.ECONNREFUSED

    def look_up(original: Call, *args: Any, **kwargs: Any) -> Any:
        require_own(argument(args, kwargs, 0, "host"), argument(args, kwargs, 1, "port"), False)
        return original(*args, **kwargs)

    for name in ("connect", "sendto", "sendmsg"):
        wrap(socket.socket, name, send, always=True)
    wrap(socket.socket, "connect_ex", send_quietly, always=True)
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        wrap(socket, name, look_up, always=True)
