"""`model_init` renews the model, but a trial would inherit what the loss has learned."""

from copy import deepcopy
from typing import Any

from torch import nn

from samestep.sentence_transformers import kinds, loss_attributes, loss_state


class FirstLoss:
    """A trainer's loss as it is before any training."""

    def __init__(self, trainer: Any, given: Any) -> None:
        """`given` is the trainer's argument, which may hold functions of a model."""
        named = given if isinstance(given, dict) else {"loss": given}
        self._makers = {n: f for n, f in named.items() if f and not isinstance(f, nn.Module)}
        self._losses = dict(kinds.losses_of(trainer))
        self._tensors = [(each, each.clone()) for each in loss_state.tensors_of(trainer).values()]
        self._attributes = [
            (part, key, deepcopy(value)) for part, key, value in loss_attributes.data_of(trainer)
        ]

    def is_in(self, trainer: Any) -> bool:
        """False if the user has given the trainer another loss."""
        now = kinds.losses_of(trainer)
        kept = self._losses.keys() - self._makers.keys()
        return now.keys() == self._losses.keys() and all(now[n] is self._losses[n] for n in kept)

    def restore(self, trainer: Any) -> None:
        """Call before `call_model_init`, which calls those functions again."""
        for tensor, first in self._tensors:
            tensor.copy_(first)
        for part, key, value in self._attributes:
            vars(part)[key] = deepcopy(value)
        losses = self._losses | self._makers
        trainer.loss = losses if isinstance(trainer.loss, dict) else losses["loss"]
