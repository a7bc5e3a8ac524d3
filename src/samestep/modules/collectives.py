"""Refuses a collective inside a loss, which the ranks call different numbers of times."""

import sys
import threading
from typing import Any

from torch.distributed import distributed_c10d

from samestep.distributed.early_sums import DESCRIPTION
from samestep.errors import InputError, users_line

_QUERIES = ("get_", "_set_")
# They keep the ranks in step with fillers, or stay silent under `no_sync`.
_WRAPPERS = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.nn.")


class NoCollectives:
    """Every collective of torch.distributed first asks `_rank_not_in_group`, however imported."""

    def __init__(self, processes: int) -> None:
        self._is_needed = processes > 1

    def __enter__(self) -> None:
        if self._is_needed:
            self._thread = threading.get_ident()
            self._original = distributed_c10d._rank_not_in_group
            distributed_c10d._rank_not_in_group = self._refuse

    def __exit__(self, *_: object) -> None:
        if self._is_needed:
            distributed_c10d._rank_not_in_group = self._original

    def _refuse(self, group: Any) -> bool:
        frame: Any = sys._getframe(1)
        name = frame.f_code.co_name
        is_ours = getattr(group, "group_desc", None) == DESCRIPTION
        if is_ours or name.startswith(_QUERIES) or threading.get_ident() != self._thread:
            return self._original(group)
        while (home := frame.f_globals.get("__name__", "")).startswith(("torch.", "typing_ext")):
            if home.startswith(_WRAPPERS):
                return self._original(group)
            frame = frame.f_back
        if home.startswith("samestep.distributed"):
            return self._original(group)
        raise InputError(
            f"The loss communicates with other ranks (`{name}`, from {users_line()}). They run "
            "different numbers of micro-batches, so it would hang or mix the wrong ones. Return "
            "this micro-batch's own values: samestep adds sums, counts and logs over all ranks. "
            "For a loss that couples samples, use `Joint(encode, combine)` in a `Run`."
        )
