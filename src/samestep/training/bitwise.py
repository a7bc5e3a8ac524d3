"""The conditions of `bitwise=True`: what it refuses, what it controls, and what it depends on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from samestep.data.layout import Layout
from samestep.data.plan import PlanSpec, digest
from samestep.errors import InputError
from samestep.modules.wrappers import Modules, is_compiled
from samestep.record.facts import processor_name
from samestep.training.state import State


def refuse_unrepeatable(modules: Modules, layout: Layout) -> None:
    if layout.micro_batch is None and layout.micro_tokens is None:
        raise InputError(
            "`bitwise=True` needs `micro_batch` or `micro_tokens`: the bits depend on the "
            "micro-batches, so these must not follow the number of processes. Pass one that fits "
            "your smallest machine."
        )
    for found, what, fix in (
        (
            modules.has_shards,
            "FSDP2 or tensor parallelism, which add in their own order",
            "Use a plain module",
        ),
        (any(map(is_compiled, modules.all)), "a compiled module", "Remove `torch.compile`"),
        (
            modules.of_type(nn.SyncBatchNorm) and not layout.norm_group,
            "SyncBatchNorm",
            "Give the plan a `norm_group`",
        ),
        (
            any(len(wrapper.device_ids) > 1 for wrapper in modules.of_type(nn.DataParallel)),
            "DataParallel over several devices",
            "Start one process for each device",
        ),
    ):
        if found:
            raise InputError(
                f"`bitwise=True` cannot keep its promise with {what}. {fix}, or use "
                "`bitwise=False`, which is exact up to rounding."
            )


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """One thread, as torchrun would give, and deterministic kernels; put back afterwards."""
    deterministic: Any = torch.utils.deterministic
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    mode, fills = torch.get_deterministic_debug_mode(), deterministic.fill_uninitialized_memory
    torch.set_num_threads(1)
    torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.benchmark = deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark, deterministic.fill_uninitialized_memory = benchmark, fills


def what_bits_depend_on(plan: PlanSpec, state: State, layout: Layout) -> dict[str, Any]:
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    on_cuda = (device := state.modules().device).type == "cuda"
    return {
        "bitwise": layout.bitwise,
        "micro_batch": layout.micro_batch,
        "norm_group": layout.norm_group,
        "micro_tokens": layout.micro_tokens,
        "packed": bool(layout.packing),
        "lengths": digest(plan.lengths),
        "processor": processor_name(device),
        # cuBLAS chooses its kernels by the workspace, and reads this once, at the first product.
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG") if on_cuda else None,
        "torch": str(torch.__version__),
        "samestep": version("samestep"),
        "precision": [learner.precision for learner in state.learners.values()],
        "float32 precision": [b.fp32_precision for b in (matmul, cudnn.conv, mkldnn.matmul)],
        "optimizer kernels": [
            [group.get("fused"), group.get("foreach")]
            for learner in state.learners.values()
            for optimizer in learner.optimizers
            for group in optimizer.param_groups
        ],
    }
