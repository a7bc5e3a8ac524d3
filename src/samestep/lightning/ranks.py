"""How the strategy joins its ranks and talks to them. One device needs no process group."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.distributed.communicator import Communicator, current_communicator
from samestep.distributed.tensors import broadcast
from samestep.errors import InputError, raised_on_all_ranks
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
        self._is_in_step = False

    def _configure_launcher(self) -> None:
        if self.num_processes * self.num_nodes > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            super().setup_distributed()
            self._comm = current_communicator("the Trainer's start")

    def _setup_model(self, model: Any) -> Any:
        """No DDP wrapper: the engine reduces the gradients."""
        modules, comm = Modules([model]), self._comm
        modules.refuse_unsupported(comm.size)
        if comm.size > 1:
            weights = [parameter.detach() for parameter in modules.parameters()]
            shapes = hash(tuple(weight.shape for weight in weights))
            if len(set(comm.exchange("the model's setup", shapes))) > 1:
                raise raised_on_all_ranks(
                    InputError("The ranks built different models. Build the same one.")
                )
            broadcast(comm, weights, 0)
            Buffers(modules).share(comm, 0, same_shapes=False)
        return model

    def on_exception(self, exception: BaseException) -> None:
        self._comm.announce(exception)

    def _is_alone(self) -> bool:
        if self._is_in_step and self.world_size > 1:
            raise InputError(
                "A training or evaluation step communicates with other ranks, but they run "
                "different numbers of micro-batches. `self.log` reduces by itself, and a hook that "
                "ends the epoch may gather. For a loss that couples samples, use `samestep.Run` "
                "with a `Joint`."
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
        is_world = group in (None, torch.distributed.group.WORLD)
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
            tensor = tensor.double()  # Lightning would round the ranks' mean sample count down.
        return super().reduce(tensor, group, reduce_op)
