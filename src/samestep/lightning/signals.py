"""Moves the answer to a signal to a point that all ranks agree on, and saves there.

Lightning's handlers act at once. Slurm's would save half a step, and both talk to the other ranks,
which may be waiting in an exchange. So ours only take note, and the next exchange carries the note.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from samestep.distributed.communicator import Communicator
from samestep.distributed.signals import note_stop, stop
from samestep.errors import raised_on_all_ranks
from samestep.lightning import compat

_NO_STOP = 1000
"""No signal's number: it only makes the ranks compare their notes."""


class Signals:
    """Those of a `fit`. Make it before Lightning registers its handlers."""

    def __init__(self, trainer: Any, comm: Communicator, undo: ExitStack) -> None:
        self._comm = comm
        self._trainer = trainer
        self._requeue = compat.requeue_handler(trainer)
        self._requeues = False
        compat.replace_sigterm_handler(trainer, partial(note_stop, comm), undo)
        compat.replace_requeue_handler(trainer, self._note_requeue, undo)
        compat.wrap(trainer.fit_loop.epoch_loop, "advance", self._advance, undo)

    def look(self) -> None:
        """Act on any signal so far. Every rank must call."""
        if not self._trainer.sanity_checking:
            self._comm.exchange("a look for signals", None)
            self._act()

    def _advance(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        stock(fetcher)
        self._act()

    def _act(self) -> None:
        comm, trainer = self._comm, self._trainer
        if not comm.agreed_signal:
            return
        requeues, self._requeues = self._requeues, False
        comm.own_signal %= _NO_STOP
        notes = comm.exchange("a signal", (comm.own_signal % _NO_STOP, requeues))
        if any(requeues for _, requeues in notes):
            self._requeue(trainer.strategy.cluster_environment.requeue_signal, None)
        if number := max(number for number, _ in notes):
            compat.save_last(trainer)
            end(trainer, number)

    def _note_requeue(self, *_: Any) -> None:
        self._requeues = True
        self._comm.own_signal = self._comm.own_signal or _NO_STOP


def end(trainer: Any, number: int, _: Any = None) -> NoReturn:
    """Lightning's own exception for SIGTERM gives the status of a success."""
    compat.note_sigterm(trainer)
    kind = compat.module_of(trainer, "utilities.exceptions").SIGTERMException
    if compat.is_child_of_rank_zero(trainer):
        # After any other status, rank 0 would kill itself while its loggers still write.
        raise raised_on_all_ranks(kind())
    stop(number, kind)
