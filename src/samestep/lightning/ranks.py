"""How the strategy joins its ranks and talks to them. One device needs no process group."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import HashStore  # type: ignore[attr-defined]

from samestep.distributed.communicator import Communicator, current_communicator
from samestep.distributed.joining import is_joined
from samestep.errors import InputError, raised_on_all_ranks
from samestep.integrations import shards
from samestep.lightning import compat
from samestep.lightning.refusals import is_users
from samestep.modules.buffers import Buffers
from samestep.modules.wrappers import Modules

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object


class Ranks(_Base):
    def __init__(self, **launching: Any) -> None:
        super().__init__(**launching)
        self._comm = Communicator()
        self._has_group_of_one = False

    @property
    def _is_in_step(self) -> bool:
        """Whether code is running that other ranks run another number of times."""
        return False

    def _configure_launcher(self) -> None:
        if self.num_processes * self.num_nodes > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        module: Any = self.lightning_module
        may_shard = is_users(module.configure_model)
        if self.world_size > 1:
            super().setup_distributed()
            self._comm = current_communicator("the Trainer's start")
        elif may_shard and not is_joined():
            # `fully_shard` needs a group, and a script must run on one device too.
            dist.init_process_group(store=HashStore(), rank=0, world_size=1)
            self._has_group_of_one = True
        if may_shard and dist.get_world_size() == self.world_size:
            compat.offer_mesh(module, self.root_device.type, self.world_size)

    def _setup_model(self, model: Any) -> Any:
        """No DDP wrapper: the engine reduces the gradients."""
        modules, comm = Modules([model]), self._comm
        modules.refuse_unsupported(comm.size)
        if self._has_group_of_one and not modules.has_shards:
            dist.destroy_process_group()
        self._has_group_of_one = False
        if comm.size > 1:
            shapes = hash(tuple(weight.shape for weight in modules.parameters()))
            if len(set(comm.exchange("the model's setup", shapes))) > 1:
                raise raised_on_all_ranks(
                    InputError("The ranks built different models. Build the same one.")
                )
            shards.start_alike(comm, modules)
            Buffers(modules).share(comm, 0, same_shapes=False)
        return model

    @property
    def _has_shards(self) -> bool:
        assert self.lightning_module is not None
        return Modules([self.lightning_module]).has_shards

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        return shards.gathered(self._comm, state) if self._has_shards else state

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        state = super().optimizer_state(optimizer)
        return shards.gathered(self._comm, state) if self._has_shards else state

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._has_shards:
            assert self.lightning_module is not None
            own = shards.module_shards(self.lightning_module, checkpoint["state_dict"])
            checkpoint = {**checkpoint, "state_dict": own}
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._has_shards:
            own = map(shards.optimizer_shards, self.optimizers, checkpoint["optimizer_states"])
            checkpoint = {**checkpoint, "optimizer_states": list(own)}
        super().load_optimizer_state_dict(checkpoint)

    def on_exception(self, exception: BaseException) -> None:
        self._comm.announce(exception)

    def _is_alone(self) -> bool:
        if self._is_in_step and self.world_size > 1:
            raise InputError(
                "A training or evaluation step communicates with other ranks, but they run "
                "different numbers of micro-batches. `self.log` reduces by itself, and a hook that "
                "ends the epoch may gather. For a loss that couples samples, pass the strategy a "
                "`Joint` as its `loss`."
            )
        return self.world_size == 1

    def barrier(self, name: str | None = None) -> None:
        if not self._is_alone():
            super().barrier(name)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._is_alone() else super().broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Ranks hold no padding, so their rows may differ in number; they are then joined."""
        if self._is_alone():
            return tensor
        is_world = group in (None, dist.group.WORLD)
        shapes = self._comm.exchange("`all_gather`", tensor.shape) if is_world else []
        if len(set(shapes)) <= 1:
            return super().all_gather(tensor, group, sync_grads)
        if len({shape[1:] for shape in shapes}) > 1 or not all(shapes):
            problem = f"`all_gather` got the shapes {list(map(tuple, shapes))} from the ranks."
            raise raised_on_all_ranks(
                InputError(f"{problem} Pad them, so that only the first size differs.")
            )
        rows = [shape[0] for shape in shapes]
        padding = tensor.new_zeros(max(rows) - len(tensor), *tensor.shape[1:])
        gathered = super().all_gather(torch.cat([tensor, padding]), group, sync_grads)
        return torch.cat([part[:own] for part, own in zip(gathered, rows, strict=True)])[None]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._is_alone() or not isinstance(tensor, Tensor):
            return tensor
        if reduce_op in ("mean", "avg") and not tensor.is_floating_point():
            # Lightning would round the ranks' mean sample count down.
            tensor = tensor.double() if tensor.is_cpu else tensor.float()
        return super().reduce(tensor, group, reduce_op)
