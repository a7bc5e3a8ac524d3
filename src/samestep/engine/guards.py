"""What surrounds the passes of models with shards, experts or scaled rotary embeddings."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from samestep.data.step_input import StepInput
from samestep.distributed.communicator import Communicator
from samestep.engine import rotary
from samestep.engine.experts import Experts
from samestep.engine.findings import COUPLED, PADDING
from samestep.engine.tensor_parallel import following_splits
from samestep.modules.shard_order import same_shards
from samestep.modules.wrappers import Modules

_NOTHING = nullcontext()


class Guards:
    """One for each engine. For a model that needs none, each costs a look at a cached value."""

    def __init__(self, comm: Communicator, accept: Collection[str]) -> None:
        self._comm = comm
        self._checks_rotary = PADDING not in accept
        self._experts = Experts(is_accepted=COUPLED in accept)

    def splits(self, modules: Modules) -> AbstractContextManager[None]:
        return _NOTHING if self._comm.job is self._comm else following_splits(modules.all)

    def balancing(self, modules: Modules, step: StepInput | None) -> AbstractContextManager[None]:
        return self._experts.balancing(modules, lambda: step is not None and step.is_cut)

    def rotary(self, modules: Modules, step: StepInput) -> AbstractContextManager[None]:
        if modules.scaled_rotary and self._checks_rotary:
            return rotary.watching_step(modules, step)
        return _NOTHING

    def forward(self, modules: Modules, *, thorough: bool) -> AbstractContextManager[None]:
        """Around one forward pass."""
        if modules.sharded and self._comm.size > 1:
            # Between hosts a meeting for each layer is too slow for every step.
            is_cheap = self._comm.memory is not None or modules.device.type == "cpu"
            if is_cheap or thorough:
                return same_shards(self._comm, modules)
        return _NOTHING
