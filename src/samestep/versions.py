"""Stops with a library's version where it lacks something private that samestep rests on."""

import sys
from functools import cache
from pkgutil import resolve_name
from typing import Any

from samestep.errors import SamestepError

TESTED = {"torch": "2.9 to 2.16", "transformers": "5.19 to 5.27"}

# Those that the core imports or calls, by their owner. A test finds any that is left out.
TORCH_NAMES = {
    "torch": "_assert_async _foreach_add_ _foreach_copy_ _foreach_mul_ _foreach_norm",
    "torch._C": "DisableTorchFunction DispatchKey _current_graph_task_id _dispatch_key_for_device "
    "_dispatch_get_registrations_for_dispatch_key _dispatch_keyset_full_after "
    "_functions.AccumulateGrad _get_operation_overload _storage_Use_Count",
    "torch._C._dynamo": "eval_frame.set_code_exec_strategy eval_frame._FrameAction.SKIP "
    "eval_frame._FrameExecStrategy",
    "torch._guards": "CompileContext.try_get",
    "torch._ops": "OpOverload.redispatch",
    "torch._utils": "_flatten_dense_tensors _unflatten_dense_tensors",
    "torch.backends": "mkldnn.matmul.fp32_precision",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torch.nn.modules.module": "Module._call_impl Module._compiled_call_impl",
    "torch.nn.utils.parametrizations": "_SpectralNorm",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils._pytree": "tree_leaves tree_map_only",
}


def unsupported(library: str, fact: str) -> SamestepError:
    """`library` is the name under which it was imported."""
    version = getattr(sys.modules[library], "__version__", "of this version")
    tested = f" ({TESTED[library]})" if library in TESTED else ""
    return SamestepError(
        f"samestep cannot work with {library} {version}: {fact}. Results could be wrong. Install a "
        f"version of {library} that this samestep was tested with{tested}, or a later samestep."
    )


def require_attributes(library: str, owner: Any, *names: str) -> None:
    """For names that samestep sets or reads with a default, where a lack would go unnoticed."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        title = getattr(owner, "__name__", type(owner).__name__)
        raise unsupported(library, f"`{title}` has no `{missing[0]}`")


@cache
def require_torch_names() -> None:
    """The packages that use them call this first, so that no bare ImportError comes before."""
    import torch  # noqa: F401

    for home, names in TORCH_NAMES.items():
        for name in names.split():
            try:
                resolve_name(f"{home}:{name}")
            except (ImportError, AttributeError) as error:
                raise unsupported("torch", f"it has no `{home}.{name}`") from error
