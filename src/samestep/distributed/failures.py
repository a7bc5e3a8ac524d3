"""What a rank can learn, and say, of another that has failed, ended or gone elsewhere.

The first failure is also kept in the group's store, for peers that sit inside one of FSDP's or the
user's collectives and so miss the exchange that announces it.
"""

from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from samestep.errors import InputError, PeerError, warn

WARN_AFTER = timedelta(seconds=120)

_KEY = "samestep/failure"
_EVERY_RANK = (
    "`update`, `evaluate`, `backward`, `save` and `finish` must be called on every rank, in the "
    "same order. Move the call out of any `if is_main():`, and guard only what prints or "
    "writes."
)


def record(group: dist.ProcessGroup, error: BaseException, text: str) -> None:
    """Store this rank's failure. If another came first, `error` gets a note of that."""
    own = f"{group.rank()} "
    first = group.get_group_store().compare_set(_KEY, "", own + text).decode()
    if not first.startswith(own):
        error.add_note(f"Rank {first.split()[0]} failed first: {first.splitlines()[-1]}")


def forget(group: dist.ProcessGroup) -> None:
    group.get_group_store().delete_key(_KEY)


def lost_peer(group: dist.ProcessGroup, tag: str, timeout: timedelta) -> PeerError:
    """Why an exchange broke off, as far as the store tells."""
    with suppress(RuntimeError):
        store = group.get_group_store()
        if store.check([_KEY]):
            rank, text = store.get(_KEY).decode().split(" ", 1)
            return peer_failed(int(rank), text)
    return peer_left(group.rank(), tag, timeout)


def peer_failed(rank: int, text: str) -> PeerError:
    return PeerError(f"Rank {rank} failed, so this rank stops too:\n\n{text}")


def peer_left(own_rank: int, tag: str, timeout: timedelta) -> PeerError:
    return PeerError(
        f"Another rank ended, or stopped answering, while rank {own_rank} waited at {tag}. "
        f"See that rank's output for an error. If it needed more than {timeout.total_seconds():g} "
        f"s, raise the process group's `timeout`. If it ended normally: {_EVERY_RANK}"
    )


def cannot_connect(own_rank: int, error: Exception) -> PeerError:
    return PeerError(
        f"Rank {own_rank} could not connect to the other ranks over gloo: {error}\ngloo takes the "
        "address that this host's name resolves to, which other hosts may not reach. Set "
        "GLOO_SOCKET_IFNAME on each host to the network interface that joins them; `ip -brief "
        "address` lists the interfaces."
    )


def out_of_step(main_tag: str, rank: int, tag: str) -> InputError:
    return InputError(f"Rank 0 is at {main_tag}, but rank {rank} is at {tag}. {_EVERY_RANK}")


def warn_of_wait(own_rank: int, tag: str) -> None:
    warn(
        f"Rank {own_rank} has waited {WARN_AFTER.seconds} s at {tag} for the others, and goes on "
        f"waiting. If they are not merely slow: {_EVERY_RANK}"
    )
