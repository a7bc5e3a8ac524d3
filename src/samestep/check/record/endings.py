"""How a process ends, and whether its training was over by then."""

import atexit
import sys
import traceback
from types import FrameType
from typing import Any

from ..events import End
from .flow import Place, can_return
from .journal import Journal, stack
from .patching import Call, wrap


def _places(error: BaseException) -> list[Place]:
    """Where each frame was when it first saw the error, outermost first."""
    found: dict[FrameType, Place] = {}
    link = error.__traceback__
    while link is not None:
        found[link.tb_frame] = (link.tb_frame.f_code, link.tb_lasti)
        link = link.tb_next
    return list(found.values())


def _after_loop(last_update: list[Place], places: list[Place], cause: BaseException | None) -> bool:
    """An error may also be a handler's answer to one that cut the training short."""
    stacks = [places]
    while cause is not None and len(stacks) < 20:
        stacks.append(_places(cause))
        cause = cause.__cause__ or cause.__context__
    codes = [code for code, _ in last_update]
    # A traceback leaves out the callers of the frame that caught it.
    known = [each for each in stacks if each and each[0][0] in codes]
    return bool(known) and not any(
        can_return(each, last_update[codes.index(each[0][0]) :]) for each in known
    )


def watch_endings(journal: Journal) -> None:
    def raised(error: BaseException) -> None:
        text = "".join(traceback.format_exception(error))
        journal.emit(End("error", text, _after_loop(journal.last_update, [], error)))
        journal.failed = True

    def on_error(original: Call, kind: type, error: BaseException, *rest: Any) -> None:
        raised(error)
        original(kind, error, *rest)

    def leave(original: Call, status: Any = None) -> None:
        if status not in (None, 0) and not journal.failed:
            error = sys.exception()
            text = "".join(traceback.format_exception(error)) if error else ""
            journal.emit(End("error", text, _after_loop(journal.last_update, stack(), error)))
        original(status)

    def spawned(original: Call, function: Call, *args: Any) -> None:
        """torch.multiprocessing hands a rank's error to the parent, past `sys.excepthook`."""

        def run(*arguments: Any) -> None:
            try:
                function(*arguments)
            except Exception as error:
                raised(error)
                raise
            journal.emit(End("exit"))  # A forked process runs no exit handlers.

        original(run, *args)

    wrap(sys, "excepthook", on_error, always=True)
    wrap(sys, "exit", leave)
    wrap(sys.modules["torch.multiprocessing.spawn"], "_wrap", spawned)
    atexit.register(lambda: journal.emit(End("exit")))
