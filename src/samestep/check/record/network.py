"""Refuse connections to anything but the trial's own processes, and write down each refusal.

Where the kernel has closed the network, this only gives the refusal a name.
"""

import errno
import ipaddress
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .patching import Call, argument, when_imported, wrap


def keep_trackers_offline() -> None:
    def offline(original: Call, *args: Any, **kwargs: Any) -> Any:
        # The keyword beats the script's `settings`, which beat the environment.
        settings = kwargs.get("settings")
        mode = settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", "")
        wanted = kwargs.get("mode") or mode
        return original(*args, **kwargs | {"mode": wanted if wanted == "disabled" else "offline"})

    when_imported("wandb", lambda module: wrap(module, "init", offline, always=True))


def refuse_connections(directory: Path, ports: Collection[int], closed: bool) -> None:
    """`ports` are those of servers that were on this machine before the trial."""

    def note(name: str) -> str:
        with (directory / "refused").open("a", encoding="utf-8", errors="replace") as file:
            file.write(" ".join(name.split()) + "\n")
        return f"samestep check allows no connection to {name} without --network"

    def hub_offline(original: Call, error: Any, *args: Any) -> None:
        found = re.search(r"https?://(?:[^/@\s]*@)?([\w.:-]*\w)", str(args))
        note(found[1] if found else "the Hugging Face Hub")
        original(error, *args)

    def watch_hub(module: Any) -> None:
        if hasattr(module, "OfflineModeIsEnabled"):
            wrap(module.OfflineModeIsEnabled, "__init__", hub_offline)

    when_imported("socket", lambda module: _watch(module, note, ports, closed))
    when_imported("huggingface_hub.errors", watch_hub)


def _watch(socket: Any, note: Call, ports: Collection[int], closed: bool) -> None:
    def foreign(host: Any, port: Any) -> str | None:
        """The name of an address on another machine."""
        host = host.decode(errors="replace") if isinstance(host, bytes) else str(host or "")
        try:
            address = ipaddress.ip_address(host)
            local = address.is_loopback or address.is_unspecified
        except ValueError:
            local = host in ("", "localhost", socket.gethostname())
        return None if local else f"{host}:{port}" if port else host

    def send(original: Call, handle: Any, *args: Any) -> Any:
        if handle.family not in (socket.AF_INET, socket.AF_INET6) or type(args[-1]) is not tuple:
            return original(handle, *args)
        host, port = args[-1][:2]
        if foreign(host, port) or (port in ports and not closed):
            raise ConnectionRefusedError(errno.ECONNREFUSED, note(f"{host}:{port}"))
        try:
            return original(handle, *args)
        except ConnectionRefusedError:
            if port in ports:
                raise ConnectionRefusedError(errno.ECONNREFUSED, note(f"{host}:{port}")) from None
            raise

    def send_quietly(original: Call, handle: Any, *args: Any) -> Any:
        try:
            return send(original, handle, *args)
        except ConnectionRefusedError:
            return errno.ECONNREFUSED

    def look_up(original: Call, *args: Any, **kwargs: Any) -> Any:
        if name := foreign(argument(args, kwargs, 0, "host"), argument(args, kwargs, 1, "port")):
            raise socket.gaierror(socket.EAI_NONAME, note(name))
        return original(*args, **kwargs)

    for name in ("connect", "sendto", "sendmsg"):
        wrap(socket.socket, name, send, always=True)
    wrap(socket.socket, "connect_ex", send_quietly, always=True)
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        wrap(socket, name, look_up, always=True)
