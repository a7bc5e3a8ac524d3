"""Keeps a second run out of a directory, and never outlasts a run that was killed."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import SoftFileLease, Timeout, lock_descriptor, unlock_descriptor

from samestep.errors import CheckpointError

# After a restart, the processes of the attempt before may still be ending.
_SECONDS_FOR_LOCK = 3.0
LEASE_SECONDS = 30.0

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(directory: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if another run has taken the directory since."""
    busy = CheckpointError(
        f"Another run is using {directory}, and the two would overwrite each other. "
        "Stop it first, or give this run another `directory`."
    )
    with (directory / ".lock").open("a") as file:
        try:
            deadline = time.monotonic() + _SECONDS_FOR_LOCK
            while not lock_descriptor(file.fileno(), blocking=False):
                if time.monotonic() > deadline:
                    raise busy
                time.sleep(0.05)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
        else:
            try:
                yield lambda: None
            finally:
                unlock_descriptor(file.fileno())  # A loader's worker may share the descriptor.
            return
    # Some Lustre mounts have no `flock`. A marker that its holder no longer renews is taken over.
    lease = SoftFileLease(directory / ".lease", lease_duration=LEASE_SECONDS, thread_local=False)

    def require_held() -> None:
        if lease.compromise:
            raise busy

    try:
        lease.acquire(timeout=LEASE_SECONDS * 1.5)
    except Timeout:
        raise busy from None
    try:
        yield require_held
    finally:
        lease.release()
