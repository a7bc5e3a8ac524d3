"""Moves Lightning's answers to signals to a point between steps that all ranks agree on.

Its handlers act at once. Slurm's would save half a step, and both talk to the other ranks, which
may be waiting in an exchange. So they only take note, and the note rides on the next exchange.
"""

import signal
from contextlib import ExitStack
from functools import partial
from typing import Any

from samestep.distributed.communicator import Communicator
from samestep.lightning import compat

# Bits of the group's signal. The ranks agree on the largest, so requeueing comes before stopping.
_STOP, _REQUEUE = 1, 2


class Signals:
    """Make it before Lightning registers its handlers. All ranks call each method together."""

    def __init__(self, trainer: Any, comm: Communicator, undo: ExitStack) -> None:
        self._comm = comm
        self._trainer = trainer
        self._requeue = compat.requeue_handler(trainer)
        self._cluster = trainer.strategy.cluster_environment
        self._has_parent = comm.size > 1 and compat.start_method(trainer.strategy) != "popen"
        # Otherwise Lightning only sets a flag.
        if comm.size > 1 or getattr(self._cluster, "auto_requeue", False):
            stop, requeue = partial(self._note, _STOP), partial(self._note, _REQUEUE)
            compat.replace_signal_handlers(trainer, stop, requeue, undo)
            undo.callback(self._forget, _STOP | _REQUEUE)

    def before_step(self) -> None:
        if not (asked := self._comm.agreed_signal):
            return
        self._forget(asked)
        if asked & _REQUEUE:
            self._requeue(self._cluster.requeue_signal, None)
        if asked & _STOP:
            compat.note_sigterm(self._trainer)
            stop = compat.module_of(self._trainer, "utilities.exceptions").SIGTERMException
            # After an exit code of 0, the parent would wait for a result for ever.
            raise stop(128 + signal.SIGTERM) if self._has_parent else stop()

    def after_gradient(self) -> None:
        """Lightning then stops at the end of this step, without its validation."""
        if self._comm.agreed_signal == _STOP and not self._has_parent:
            compat.note_sigterm(self._trainer)

    def after_training(self) -> None:
        self._comm.exchange("the end of training", None)
        self.before_step()

    def _note(self, bit: int, number: int, frame: Any) -> None:
        self._comm.own_signal |= bit

    def _forget(self, bits: int) -> None:
        self._comm.own_signal &= ~bits
        self._comm.agreed_signal = 0
