"""What samestep raises, warns with and stops on."""

import os
import signal
import sys
import warnings
from typing import TypeVar

E = TypeVar("E", bound=BaseException)

_STOP_NAMES = "SIGTERM,SIGINT,SIGUSR1,SIGHUP,SIGQUIT,SIGUSR2,"
_STOP_NAMES += os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")  # torchrun's own list.
STOP_SIGNALS = [
    each for each in signal.Signals if each.name in map(str.strip, _STOP_NAMES.split(","))
]
"""How a launcher, a scheduler or a person asks a job to stop."""

_ON_ALL_RANKS = "_samestep_on_all_ranks"
_LIBRARIES = {"samestep", "torch", "lightning", "pytorch_lightning", "transformers", "contextlib"}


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


def warn(message: str) -> None:
    """Warn, pointing at the nearest line of the user's code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SamestepWarning, stacklevel=level)
