"""SyncBatchNorm for the CPU, where torch refuses it."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import SyncBatchNorm, _BatchNorm

from .patching import Call, wrap


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, tensor.contiguous().clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _total(gradient, ctx.group), None


_total: Call = _Total.apply


def _forward(_: Call, layer: Any, input: torch.Tensor) -> torch.Tensor:
    group = layer.process_group
    if not (layer.training and dist.is_initialized() and dist.get_world_size(group) > 1):
        return _BatchNorm.forward(layer, input)
    values = input.movedim(1, -1).double()
    flat = values.reshape(-1, input.shape[1])
    own = torch.stack([flat.sum(0), flat.square().sum(0), torch.full_like(flat[0], len(flat))])
    total, squares, count = _total(own, group)
    mean = total / count
    variance = squares / count - mean.square()
    if layer.track_running_stats:
        layer.num_batches_tracked += 1
        share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        unbiased = variance * count / (count - 1)
        for running, new in ((layer.running_mean, mean), (layer.running_var, unbiased)):
            running.lerp_(new.detach().to(running.dtype), share)
    values = (values - mean) * (variance + layer.eps).rsqrt()
    values = values * layer.weight if layer.weight is not None else values
    values = values + layer.bias if layer.bias is not None else values
    result: torch.Tensor = values.movedim(-1, 1).to(input.dtype).contiguous()
    return result


def pool_on_cpu() -> None:
    wrap(SyncBatchNorm, "forward", _forward, always=True)
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap(ddp, "_passing_sync_batchnorm_handle", lambda *_: None, always=True)
