"""What the engine assumes of torch's insides, tried out once before the first step.

If one of these changed, nothing else would raise, and a step could be wrong.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.distributed.compat import is_unshared
from samestep.versions import unsupported

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "broadcast", "gather", "reduce")


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def _counts_writes() -> bool:
    tensor = _zeros(2)
    before = tensor._version
    tensor[1:].add_(1)
    return tensor._version > before


def _counts_views() -> bool:
    tensor = _zeros(2)
    was_unshared, view = is_unshared(tensor), tensor[1:]
    return was_unshared and not is_unshared(view)


def _lists_gradient_hooks() -> bool:
    parameter: Any = _zeros(1).requires_grad_()
    parameter.register_hook(id)
    parameter.register_post_accumulate_grad_hook(repr)
    hooks = *parameter._backward_hooks.values(), *parameter._post_accumulate_grad_hooks.values()
    return hooks == (id, repr)


def _lists_a_modules_parts() -> bool:
    module = nn.Module()
    module.child, module.weight = nn.Module(), nn.Parameter(_zeros(1))
    module.register_buffer("scale", _zeros(1), persistent=False)
    stores = module._modules, module._parameters, module._buffers
    found = [list(each) for each in (*stores, module._non_persistent_buffers_set)]
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return found == [["child"], ["weight"], ["scale"], ["scale"]] and hooks == (print, print)


def _keeps_the_denominator() -> bool:
    labels = torch.tensor([0, -100, 1], device="cpu")
    node: Any = torch.ops.aten.cross_entropy_loss(_zeros(3, 2).requires_grad_(), labels).grad_fn
    is_kept = hasattr(node, "_raw_saved_total_weight") and node._saved_total_weight == 2
    return bool(is_kept and node._saved_reduction == 1)


def _collectives_ask_for_the_group() -> bool:
    if not dist.is_available():
        return True
    codes = (inspect.unwrap(getattr(dist.distributed_c10d, n)).__code__ for n in _COLLECTIVES)
    # Code from elsewhere is a profiler's wrapper, which hides torch's own.
    own = (code for code in codes if code.co_filename.endswith("distributed_c10d.py"))
    return all("_rank_not_in_group" in code.co_names for code in own)


_ASSUMPTIONS: dict[str, Callable[[], bool]] = {
    "a tensor's `_version` does not count its changes": _counts_writes,
    "`_storage_Use_Count` does not count the tensors that share memory": _counts_views,
    "a parameter's hooks are not in its `_backward_hooks`": _lists_gradient_hooks,
    "a module's `_parameters`, `_buffers` or `_forward_hooks` has changed": _lists_a_modules_parts,
    "cross-entropy does not keep its denominator as `_saved_total_weight`": _keeps_the_denominator,
    "a collective does not call `_rank_not_in_group`": _collectives_ask_for_the_group,
}


@cache
def require_known_torch() -> None:
    with torch.inference_mode(False), torch.enable_grad():
        for fact, holds in _ASSUMPTIONS.items():
            try:
                if not holds():
                    raise unsupported("torch", fact)
            except (AttributeError, TypeError) as error:
                raise unsupported("torch", fact) from error
