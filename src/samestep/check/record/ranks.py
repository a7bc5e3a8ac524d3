"""Scripts that start their own ranks."""

import os
import sys
from typing import TYPE_CHECKING, Any

from .patching import Call, argument, when_imported, wrap

if TYPE_CHECKING:
    from .journal import Journal

_FIRST, _CHILDREN = "SAMESTEP_CHECK_FIRST", "SAMESTEP_CHECK_CHILDREN"


def _identity() -> str:
    return f"{os.getpid()} {os.environ.get('RANK')} {os.environ.get('LOCAL_RANK')}"


def child_number() -> int:
    """This process's rank, as far as that is known before the script has said so."""
    told = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", _CHILDREN))
    return int(next(filter(str.isdecimal, told), 0))


def number_children() -> None:
    os.environ.setdefault(_FIRST, _identity())

    def start(original: Call, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        os.environ[_CHILDREN] = str(int(os.environ.get(_CHILDREN, "0")) + 1)

    when_imported("multiprocessing.process", lambda m: wrap(m.BaseProcess, "start", start))
    when_imported("subprocess", lambda m: wrap(m.Popen, "__init__", start))


def watch_spawning(journal: "Journal") -> None:
    import multiprocessing

    def join(original: Call, *args: Any, **kwargs: Any) -> Any:
        (first, *theirs), (own, *ours) = os.environ[_FIRST].split(), _identity().split()
        # The one child of a wrapper script takes its rank from torchrun, as the wrapper would.
        numbered = ours != theirs or argument(args, kwargs, 4, "rank", -1) != -1
        if own != first and (numbered or multiprocessing.parent_process()):
            journal.fact("spawned")
        return original(*args, **kwargs)

    wrap(sys.modules["torch.distributed"], "init_process_group", join)
