"""What crosses between the processes: the job one way, and each rank's outcome the other."""

import enum
import io
import linecache
import marshal
import pickle
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import cloudpickle

from samestep.errors import InputError, PeerError, SamestepError

# gloo reports a lost peer as a bare RuntimeError.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|gloo.*Broken pipe")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops a function's file name, and with it the source lines of tracebacks.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class Kind(enum.IntEnum):
    """How a rank ended. The lower the number, the more it says about why a launch failed."""

    RAISED = 0
    DIED = 1
    STOPPED = 2
    ECHOED = 3
    """It failed because another rank did."""
    KILLED = 4
    """The launcher ended it."""
    RETURNED = 5


class RankTraceback(Exception):
    """Shows a rank's traceback as the cause of its error."""


@dataclass(frozen=True)
class Outcome:
    rank: int
    kind: Kind
    text: str = ""
    pickled: bytes | None = None
    # The monotonic clock is shared by all processes of a machine.
    moment: float = field(default_factory=time.monotonic)
    has_joined: bool = False
    """Whether a rank that returned was ever in a process group."""

    def result(self) -> Any:
        assert self.pickled is not None
        try:
            return pickle.loads(self.pickled)
        except Exception as error:
            raise SamestepError(
                f"All ranks finished, but rank 0's result cannot be rebuilt here: {error!r}. "
                "Return plain values, such as numbers or a `state_dict()` on the CPU."
            ) from error

    def error(self) -> Exception:
        """The rank's own exception when it survives the trip, so that `except` clauses work."""
        try:
            error = pickle.loads(self.pickled or b"")
        except Exception:
            error = None
        if not isinstance(error, Exception):
            return SamestepError(self.text)
        error.__cause__ = RankTraceback(self.text)
        return error


def first_failure(outcomes: Sequence[Outcome]) -> Outcome | None:
    first = min(outcomes, key=lambda outcome: (outcome.kind, outcome.moment))
    return None if first.kind is Kind.RETURNED else first


def returned(rank: int, result: Any) -> Outcome:
    try:
        pickled = _dumps(result if rank == 0 else None)
    except Exception as error:
        problem = InputError(
            f"The function finished, but its result cannot be sent back: {error}. "
            "Return plain values, such as numbers or a `state_dict()` on the CPU."
        )
        return raised(rank, problem)
    return Outcome(rank, Kind.RETURNED, pickled=pickled, has_joined=_has_joined())


def _has_joined() -> bool:
    if "torch.distributed" not in sys.modules:
        return False  # Importing torch only to ask would take seconds.
    from samestep.distributed.compat import has_ever_joined

    return has_ever_joined()


def never_joined(rank: int) -> Outcome:
    problem = InputError(
        f"Rank {rank} returned without joining the process group, and the others would wait for "
        "it. Let every rank reach `ss.device()`, `Run` or `init_process_group` before any returns."
    )
    return Outcome(rank, Kind.RAISED, str(problem), _dumps(problem))


def raised(rank: int, error: BaseException) -> Outcome:
    moment = time.monotonic()
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return returned(rank, None)
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return Outcome(rank, Kind.STOPPED, f"Rank {rank} was stopped by {error!r}.")
    text = f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}"
    echo = isinstance(error, PeerError) or (
        type(error).__module__.startswith(("builtins", "torch"))
        and isinstance(error, RuntimeError)
        and _LOST_PEER.search(str(error))
    )
    return Outcome(rank, Kind.ECHOED if echo else Kind.RAISED, text, _faithful(error), moment)


def _faithful(error: BaseException) -> bytes | None:
    """`error` pickled, unless it would come back with another message, as many custom ones do."""
    try:
        pickled = _dumps(error)
        return pickled if str(pickle.loads(pickled)) == str(error) else None
    except Exception:
        return None


def pack_job(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    # A notebook's cells exist only in linecache; tracebacks and `inspect` read them there.
    cells = {
        name: entry
        for name, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None
    }
    try:
        call = _dumps((fn, args))
    except Exception as error:
        culprit = next(
            (name for name, value in _parts(fn, args) if not _can_pickle(value)),
            "the function or something that it uses",
        )
        raise InputError(
            f"`launch` cannot copy {culprit} to the new processes: {error}. Create open files, "
            "locks, trackers and the like inside the function."
        ) from error
    return pickle.dumps((sys.argv, cells, call))


def unpack_job(job: bytes) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    sys.argv, cells, call = pickle.loads(job)
    linecache.cache.update(cells)
    try:
        fn, args = pickle.loads(call)
    except ImportError as error:
        raise InputError(
            f"The new processes cannot import what the function needs: {error}. Put the module's "
            "folder on `sys.path`, or call `cloudpickle.register_pickle_by_value(module)` first."
        ) from error
    return fn, args


def _parts(fn: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    for position, value in enumerate(args, 1):
        yield f"argument {position} (a {type(value).__name__})", value
    if (code := getattr(fn, "__code__", None)) is None:
        return
    used = {name: fn.__globals__[name] for name in code.co_names if name in fn.__globals__}
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            used[name] = cell.cell_contents
    for name, value in used.items():
        yield f"`{name}` (a {type(value).__name__}), which the function uses,", value


def _can_pickle(value: Any) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True
