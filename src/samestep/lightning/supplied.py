"""The steps that the strategy's `loss` supplies to a module that lacks them."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from samestep.distributed.communicator import Communicator
from samestep.lightning import compat
from samestep.lightning.loaders import (
    Options,
)
from samestep.lightning.logs import Tally
from samestep.lightning.losses import log_combined
from samestep.losses.rows import Encoded, assemble, checked_rows, combine
from samestep.losses.terms import Joint, Loss, functions_of
from samestep.losses.totals import on_host
from samestep.rng import seeds
from samestep.rng.generators import seed_all


def stand_in(batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
    """Never called: the strategy runs its `loss` in the place of this step."""


def supply_steps(module: Any, undo: ExitStack) -> None:
    """Lightning runs a loop only for a module that has its step."""
    trainer = module.trainer
    is_overridden = compat.module_of(trainer, "utilities.model_helpers").is_overridden
    validates = trainer.state.fn != "fit" or compat.has_validation_data(trainer)
    for name in ("training_step", "test_step", *["validation_step"] * validates):
        if not is_overridden(name, module):
            compat.replace(module, name, stand_in, undo)


class SuppliedStep:
    """Evaluates the loss on one loader."""

    def __init__(self, loss: Loss, trainer: Any, comm: Communicator, options: Options) -> None:
        plugin = trainer.precision_plugin
        self._precision = plugin.test_step_context if trainer.testing else plugin.val_step_context
        self._device = trainer.strategy.root_device
        self._loss = loss
        self._comm = comm
        self._options = options
        self._encoded: list[Encoded] = []

    def run(self, batch: Any, *_: Any) -> Any:
        loss = self._loss
        with self._precision():
            return functions_of(loss)[0](batch) if isinstance(loss, Joint) else loss(batch)

    def keep(self, rows: Any, indices: list[int]) -> None:
        """Takes what a `Joint` has encoded."""
        places = np.array(indices)
        self._encoded.append(Encoded(places, list(map(on_host, checked_rows(rows, places)))))

    def combine(self, tally: Tally, name: str) -> None:
        """Log a `Joint` over groups of a step's size, on which it depends. Every rank must call."""
        if not isinstance(self._loss, Joint):
            return
        ranks = self._comm.exchange("a `Joint`'s rows", self._encoded)
        tensors, _ = assemble([piece for pieces in ranks for piece in pieces])
        size = self._options.step_samples
        for start in range(0, len(tensors[0]), size):
            rows = [tensor[start : start + size].to(self._device) for tensor in tensors]
            seed_all(seeds.evaluation_combine(self._options.run_seed, start))
            with tally.listening(), tally.whole(len(rows[0])), self._precision():
                log_combined(tally, name, combine(self._loss, rows), len(rows[0]))
