"""Which parameters a `fit` may leave out of its optimizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from samestep.engine.norm.layers import layers_of
from samestep.engine.unfrozen import Unfrozen
from samestep.modules.wrappers import Modules


def unfrozen_since_now(trainer: Any) -> Callable[[], Unfrozen]:
    """Makes one for each loss."""
    modules = Modules([trainer.lightning_module])
    kinds = {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__}
    # With `train_bn=False` it unfreezes them too, and means the optimizer to leave them alone.
    layers = layers_of(modules) if "BaseFinetuning" in kinds else []
    trainable = [each for each in modules.parameters() if each.requires_grad]
    return partial(Unfrozen, trainable, Modules(layers).parameters())
