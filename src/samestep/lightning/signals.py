"""Moves Lightning's answers to signals to a point between steps that all ranks agree on.

Its handlers act at once. Slurm's would save half a step, and both talk to the other ranks, which
may be waiting in an exchange. So they only take note, and the note rides on the next exchange.
"""

import signal
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from samestep.parallel.group import Group


class Signals:
    """Make it before Lightning registers its handlers. All ranks call each method together."""

    def __init__(self, trainer: Any, group: Group, undo: ExitStack) -> None:
        self._group = group
        self._connector = connector = trainer._signal_connector
        self._requeue = connector._slurm_sigusr_handler_fn
        cluster = trainer.strategy.cluster_environment
        self._requeue_signal = getattr(cluster, "auto_requeue", False) and cluster.requeue_signal
        # On one process, Lightning's SIGTERM handler only sets a flag.
        for name in ["_slurm_sigusr_handler_fn"] + ["_sigterm_notifier_fn"] * (group.size > 1):
            setattr(connector, name, self._note)
            undo.callback(delattr, connector, name)
        undo.callback(self._forget)

    def before_step(self) -> None:
        if (number := self._group.agreed_signal) and number == self._requeue_signal:
            self._forget()
            self._requeue(number, None)
            self._connector.received_sigterm |= number == signal.SIGTERM

    def after_gradient(self) -> None:
        """Lightning then stops at the end of this step."""
        if self._group.agreed_signal == signal.SIGTERM != self._requeue_signal:
            self._connector.received_sigterm = True

    def after_training(self) -> None:
        self._group.exchange("the end of training", None)
        is_stopped = self._group.agreed_signal == signal.SIGTERM
        self.before_step()
        if is_stopped:
            package = type(self._connector).__module__.partition(".trainer.")[0]
            raise import_module(f"{package}.utilities.exceptions").SIGTERMException

    def _note(self, number: int, frame: Any) -> None:
        self._group.own_signal = number

    def _forget(self) -> None:
        self._group.own_signal = self._group.agreed_signal = 0
