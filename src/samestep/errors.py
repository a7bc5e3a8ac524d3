"""What samestep raises, warns with, says and stops on."""

import inspect
import os
import signal
import sys
import warnings
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)

_STOP_NAMES = "SIGTERM,SIGINT,SIGUSR1,SIGHUP,SIGQUIT,SIGUSR2,"
_STOP_NAMES += os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")  # torchrun's own list.
STOP_SIGNALS = [
    each for each in signal.Signals if each.name in map(str.strip, _STOP_NAMES.split(","))
]
"""How a launcher, a scheduler or a person asks a job to stop."""

_OUT_OF_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "out of memory",
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuDNN and their kin allocate outside torch's cache.
)
_ON_ALL_RANKS = "_samestep_on_all_ranks"
_LIBRARIES = {
    "samestep",
    "torch",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "trl",
    "contextlib",
}


class SamestepError(RuntimeError):
    """The base of every error that samestep raises."""


class InputError(SamestepError, ValueError):
    """An argument, or something that the user's code returned, cannot be used."""


class NonFiniteError(SamestepError, FloatingPointError):
    """A step's loss or gradient is NaN or infinite."""


class CheckpointError(SamestepError):
    """A checkpoint cannot be written, read or continued."""


class PeerError(SamestepError):
    """Another rank failed or left; the message holds its error when that is known."""


class SamestepWarning(UserWarning):
    """Training goes on, but not quite as asked."""


def raised_on_all_ranks(error: E) -> E:
    """Mark an error that every rank raises at this point, so that none waits to announce it."""
    vars(error)[_ON_ALL_RANKS] = True
    return error


def is_raised_on_all_ranks(error: BaseException) -> bool:
    return _ON_ALL_RANKS in vars(error)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    kind = type(error).__name__
    has_sign = kind in ("RuntimeError", "AcceleratorError") and any(
        sign in str(error) for sign in _OUT_OF_MEMORY
    )
    return has_sign or kind == "OutOfMemoryError" or isinstance(error, MemoryError)


def line_of(file: str, number: int | None) -> str:
    """A place in the user's code, for a message."""
    name, script = os.path.basename(file), getattr(sys.modules["__main__"], "__file__", "")
    return (
        f"line {number} of the script" if name == os.path.basename(script) else f"{name}:{number}"
    )


def users_line() -> str:
    """The file and line of the user's code that is running, for a message."""
    frame = _users_frame()[0]
    return line_of(frame.f_code.co_filename, frame.f_lineno)


def code_of(function: Any) -> CodeType | None:
    """What runs when a function, a partial, a module or another object is called."""
    if type(function) is FunctionType and not vars(function):
        return function.__code__
    function = getattr(function, "func", function)
    function = inspect.unwrap(getattr(function, "forward", function))
    found = function if hasattr(function, "__code__") else type(function).__call__
    return getattr(found, "__code__", None)


def definition_of(function: Any) -> str:
    code = code_of(function)
    if code is None:
        return repr(function)[:60]
    return f"`{code.co_name}`, {line_of(code.co_filename, code.co_firstlineno)}"


def say(message: str, prefix: str = "samestep: ") -> None:
    with suppress(OSError):  # The terminal may close before the signal to stop arrives.
        print(prefix + message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Warn, pointing at the nearest line of the user's code."""
    warnings.warn(message, SamestepWarning, stacklevel=_users_frame()[1])


def _users_frame() -> tuple[FrameType, int]:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return frame, level
