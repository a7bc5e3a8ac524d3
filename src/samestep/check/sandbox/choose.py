"""The strongest protection that this system allows, found by trying."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from . import kernel
from .mirror import LARGEST_COPY, Mirror, is_within
from .overlay import Overlay, service_sockets

_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_PACKAGES = os.path.realpath(sysconfig.get_path("purelib"))


def _caches() -> list[str]:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    named = [f"{home}/{library}" for library in ("huggingface", "torch", "matplotlib")]
    named += filter(None, map(os.environ.get, _CACHES))
    paths = sorted({os.path.realpath(os.path.expanduser(path)) for path in named})
    return [path for index, path in enumerate(paths) if not is_within(path, paths[:index])]


@dataclass(frozen=True)
class Sandbox:
    files: str = "mirror"
    """`overlay`, `overlay in memory`, `locked mirror` or `mirror`."""
    network: str = "filtered"
    """`closed` by the kernel, `filtered` in Python, or `open`."""

    @property
    def overlaid(self) -> bool:
        return self.files.startswith("overlay")

    @property
    def outside(self) -> str | None:
        """The name of a namespace that no process of a trial may be in."""
        kind = "mnt" if self.overlaid else "net" if self.network == "closed" else None
        return kind and os.readlink(f"/proc/self/ns/{kind}")

    def unshielded(self, directory: Path, cwd: Path) -> list[str]:
        """The folders that a mirror leaves as they are."""
        apart = (c for c in _caches() if not (is_within(c, [str(cwd)]) or cwd.is_relative_to(c)))
        caches = filter(os.path.isdir, apart)
        devices = ["/proc", "/sys", "/dev"]
        if cwd.is_relative_to("/dev"):  # A working directory in shared memory is shielded too.
            devices[2:] = [path for path in map(str, Path("/dev").iterdir()) if path != "/dev/shm"]
        return [*devices, str(directory.parent), *caches]

    def prepare(self, directory: Path, cwd: Path, replaced: Mapping[str, str]) -> Mirror | None:
        """What is done before the trial's process starts."""
        if self.overlaid:
            return None
        mirror = Mirror(str(directory / "root"), self.unshielded(directory, cwd))
        mirror.create(str(cwd))
        for path, stand_in in replaced.items():
            shutil.copy(stand_in, place := mirror.own(path) + ".new")
            os.replace(place, mirror.own(path))
        return mirror

    def enter(self, directory: Path, cwd: Path, replaced: Mapping[str, str]) -> None:
        """What is done in the trial's process, between fork and exec."""
        kinds = kernel.MOUNTS * self.overlaid | kernel.NETWORK * (self.network == "closed")
        sockets = service_sockets() if self.overlaid else []
        unprivileged = bool(kinds) and kernel.unshare(kinds)
        (directory / "leader").write_text(str(os.getpid()))
        if self.network == "closed":
            kernel.start_loopback()
        if self.overlaid:
            # Packages that were installed uncompiled are then compiled once, not in every trial.
            kept = [*_caches(), _PACKAGES]
            overlay = Overlay(directory, cwd, unprivileged)
            overlay.enter(kept, replaced, sockets, "memory" in self.files)
        elif self.files == "locked mirror":
            folders = [*self.unshielded(directory, cwd), "/dev/shm"]
            kernel.allow_writes_only_in(filter(os.path.isdir, folders))

    @property
    def notice(self) -> str:
        """What trials can still touch, to be said before the first."""
        if self.overlaid:
            text = "Trials run in a scratch view of all your files, and change none outside /dev."
        else:
            text = "Trials run in a scratch copy of this folder. They may add to the caches of "
            text += "torch, Hugging Face and matplotlib"
            if self.files == "locked mirror":
                text += ", and can change no other file outside /dev."
            else:
                text += (
                    ". This system cannot stop compiled code or other programs from writing by an "
                    "absolute path, or to what was too large to copy (files over "
                    f"{LARGEST_COPY >> 20} MiB, and the far end of a large tree)."
                )
        if self.network == "closed":
            return text + " They have no network, only this machine's Unix sockets."
        if self.network == "open":
            return text + " They may use the network, and so may upload; trackers stay offline."
        return text + (
            " Python's connections are refused, but this system cannot stop those of compiled code "
            "or other programs."
        )


def remove_scratch(folder: Path) -> None:
    """Remove a folder of ours. An overlay leaves folders in it that not even we may read."""
    for parent, children, _ in os.walk(folder):
        for path in (Path(parent, child) for child in children):
            if not path.is_symlink():
                with contextlib.suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def choose_sandbox(scratch: Path, cwd: Path, network: bool, overlay: bool = True) -> Sandbox:
    sandbox = Sandbox(network="open" if network else "filtered")
    if sys.platform == "linux":
        if not network and works(closed := Sandbox(network="closed"), scratch, cwd):
            sandbox = closed
        for files in ("overlay", "overlay in memory") * overlay + ("locked mirror",):
            if works(stronger := dataclasses.replace(sandbox, files=files), scratch, cwd):
                return stronger
    return sandbox


def works(sandbox: Sandbox, scratch: Path, cwd: Path) -> bool:
    directory = Path(tempfile.mkdtemp(dir=scratch))
    try:
        subprocess.run(
            [sys.executable, "-ISc", ""],
            preexec_fn=lambda: sandbox.enter(directory, cwd, {}),
            capture_output=True,
            timeout=30,
            check=True,
        )
    except (subprocess.SubprocessError, OSError):
        return False
    finally:
        remove_scratch(directory)
    return True
