"""Moves Lightning's answers to signals to a point between steps that all ranks agree on.

Its handlers act at once. Slurm's would save half a step, and both talk to the other ranks, which
may be waiting in an exchange. So they only take note, and the note rides on the next exchange.
"""

import signal
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from samestep.distributed.communicator import Communicator

# Bits of the group's signal. The ranks agree on the largest, so requeueing comes before stopping.
_STOP, _REQUEUE = 1, 2


class Signals:
    """Make it before Lightning registers its handlers. All ranks call each method together."""

    def __init__(self, trainer: Any, comm: Communicator, undo: ExitStack) -> None:
        self._comm = comm
        self._connector = connector = trainer._signal_connector
        self._requeue = connector._slurm_sigusr_handler_fn
        self._cluster = trainer.strategy.cluster_environment
        self._has_parent = comm.size > 1 and trainer.strategy._start_method != "popen"
        # Otherwise Lightning only sets a flag.
        if comm.size > 1 or getattr(self._cluster, "auto_requeue", False):
            for name, bit in (
                ("_sigterm_notifier_fn", _STOP),
                ("_slurm_sigusr_handler_fn", _REQUEUE),
            ):
                setattr(connector, name, partial(self._note, bit))
                undo.callback(delattr, connector, name)
            undo.callback(self._forget, _STOP | _REQUEUE)
            # Lightning's own way to agree costs a collective on every step.
            loop = trainer.fit_loop.epoch_loop
            loop._broadcast_sigterm_tensor = lambda: None
            undo.callback(delattr, loop, "_broadcast_sigterm_tensor")

    def before_step(self) -> None:
        if not (asked := self._comm.agreed_signal):
            return
        self._forget(asked)
        if asked & _REQUEUE:
            self._requeue(self._cluster.requeue_signal, None)
        if asked & _STOP:
            self._connector.received_sigterm = True
            package = type(self._connector).__module__.partition(".trainer.")[0]
            stop = import_module(f"{package}.utilities.exceptions").SIGTERMException
            # After an exit code of 0, the parent would wait for a result for ever.
            raise stop(128 + signal.SIGTERM) if self._has_parent else stop()

    def after_gradient(self) -> None:
        """Lightning then stops at the end of this step, without its validation."""
        if self._comm.agreed_signal == _STOP and not self._has_parent:
            self._connector.received_sigterm = True

    def after_training(self) -> None:
        self._comm.exchange("the end of training", None)
        self.before_step()

    def _note(self, bit: int, number: int, frame: Any) -> None:
        self._comm.own_signal |= bit

    def _forget(self, bits: int) -> None:
        self._comm.own_signal &= ~bits
        self._comm.agreed_signal = 0
