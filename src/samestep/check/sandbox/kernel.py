"""The Linux calls that Python has no binding for. None needs privileges."""

import ctypes
import os
import socket
import struct
from collections.abc import Iterable
from pathlib import Path

MOUNTS, NETWORK, _USER = 0x20000, 0x40000000, 0x10000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
# These calls have the same numbers on every architecture.
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446


def _call(name: str, *arguments: int | str | bytes | None) -> int:
    converted = [
        ctypes.c_long(a) if isinstance(a, int) else os.fsencode(a) if isinstance(a, str) else a
        for a in arguments
    ]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def unshare(kinds: int) -> bool:
    """Enter new namespaces, and say whether that took a user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        # First without one, in which root could no longer read other users' files.
        _call("unshare", kinds)
    except PermissionError:
        _call("unshare", kinds | _USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        return True
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]


def join(directory: str) -> None:
    """Enter the namespaces and the root of the trial in `directory`."""
    leader, cwd = f"/proc/{Path(directory, 'leader').read_text()}", os.getcwd()
    root = os.open(f"{leader}/root", os.O_RDONLY)
    for kind in ("user", "net", "mnt"):
        if os.readlink(f"{leader}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(f"{leader}/ns/{kind}") as handle:
                _call("setns", handle.fileno(), 0)
    os.fchdir(root)
    os.chroot(".")
    os.chdir(cwd)
    os.close(root)


def mount(source: str, target: str, flags: int = 0, kind: str = "", options: str = "") -> None:
    _call("mount", source, target, kind or None, flags, options or None)


def make_read_only(target: str) -> None:
    here, every_mount_below = -100, 0x8000
    attributes = struct.pack("4Q", 1, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, here, target, every_mount_below, attributes, len(attributes))


def start_loopback() -> None:
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        _call("ioctl", handle.fileno(), set_flags, struct.pack("16sH22x", b"lo", up))


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """Landlock: from now on this process and its children can change nothing else."""
    version = _call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    if version < 3:
        raise OSError("This Landlock cannot stop a file from being truncated.")
    changes = 0x7FF2  # Write, remove, make, link and truncate.
    rules = _call("syscall", _LANDLOCK_CREATE, struct.pack("Q", changes), 8, 0)
    for folder in folders:
        handle = os.open(folder, os.O_RDONLY)
        _call("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", changes, handle), 0)
    no_new_privileges = 38
    _call("prctl", no_new_privileges, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT, rules, 0)
