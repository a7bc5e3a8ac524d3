"""What one start of a run is made of, as flat JSON by section."""

import platform
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.checkpoint.settings import optimizer_settings, scheduler_settings
from samestep.data.feed import Feed
from samestep.data.plan import digest, membership
from samestep.devices.accelerator import properties
from samestep.distributed.tensors import held_by
from samestep.modules.compat import is_fabric_module
from samestep.modules.wrappers import Modules, fsdp_groups, is_compiled, plain_name
from samestep.record.arguments import argument_digests
from samestep.record.code import code_facts, may_autocast
from samestep.record.files import by_setting, numbered
from samestep.record.reads import OF_WRAPPERS

Facts = dict[str, Any]

_LIBRARIES = (
    "torch numpy triton transformers tokenizers datasets accelerate peft trl lightning "
    "pytorch_lightning sentence_transformers torchvision torchaudio timm diffusers PIL"
)
_NO_END = 1 << 62
"""The steps of a plan whose end a framework decides."""
_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16", "16": "float16"}


class Trained(NamedTuple):
    """A model, with what updates it. One with no optimizers only has its weights recorded."""

    model: nn.Module
    optimizers: Sequence[Any] = ()
    schedulers: Sequence[Any] = ()
    autocast: str | None = None
    """As the framework spells it, such as "bf16" or "16-mixed"."""


def describe(
    feed: Feed, trained: Mapping[str, Trained], processes: int, directory: Path, done: int
) -> dict[str, Facts]:
    plan, layout = feed.plan, feed.layout
    modules = Modules(each.model for each in trained.values())
    length = {"steps": plan.steps} if plan.steps < _NO_END else {}
    facts = {
        "plan": membership(plan) | length | {"noise": feed.history.noise},
        "model": {},
        "optimizer": {},
        "scheduler": {},
        "code": code_facts(),
        "options": argument_digests(directory, is_resumed=done > 0),
        "layout": {
            "processes": processes,
            "micro_batch": layout.micro_batch,
            "micro_tokens": layout.micro_tokens,
            "packed": bool(layout.packing),
            "lengths": digest(plan.lengths),
            "bitwise": layout.bitwise,
            "workers": feed.workers.number,
            "wrappers": _wrappers(modules, is_split=layout.processes < processes),
        },
        "precision": _precision(modules, trained),
        "hardware": {
            "device": feed.device.type,
            "processor": processor_name(feed.device),
            "threads": torch.get_num_threads(),
            "system": f"{platform.system()} {platform.machine()}",
        },
        "libraries": _libraries(feed.device),
    }
    is_alone = sum(bool(each.optimizers) for each in trained.values()) == 1
    for name, each in trained.items():
        prefix = "" if is_alone and each.optimizers else f"{name}: "
        facts["model"] |= numbered([_model(each)], prefix)
        facts["optimizer"] |= numbered(list(map(_optimizer, each.optimizers)), prefix)
        facts["scheduler"] |= numbered(list(map(scheduler_settings, each.schedulers)), prefix)
    return facts


def named_weights(trained: Mapping[str, Trained]) -> dict[str, Tensor]:
    """Each parameter once, under a name that no wrapper changes."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, each in trained.items():
        prefix = f"{name}: " * (len(trained) > 1)
        for own, parameter in each.model.named_parameters():
            found.setdefault(id(parameter), (prefix + plain_name(each.model, own), parameter))
        for other in (p for optimizer in each.optimizers for p in held_by(optimizer)):
            found.setdefault(id(other), (f"{prefix}(parameter {len(found)})", other))
    return dict(found.values())


def processor_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(getattr(properties(device), "name", device.type))
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _model(trained: Trained) -> Facts:
    modules, parameters = list(trained.model.modules()), list(trained.model.parameters())
    dropouts = [each for each in modules if "Dropout" in type(each).__name__]
    kinds = {type(each).__name__ for each in modules}
    counts = Counter(filter(None, map(_class_of, modules)))
    return {
        "parameters": sum(each.numel() for each in parameters),
        "trainable parameters": sum(each.numel() for each in parameters if each.requires_grad),
        "modules": [f"{n} {kind}" for kind, n in sorted(counts.items())],
        "dropout": sorted({p for m in dropouts if type(p := vars(m).get("p")) is float and p}),
        "BatchNorm": any("BatchNorm" in kind for kind in kinds),
        "bias before BatchNorm": _has_idle_bias(modules),
        "routes to experts": any(re.search("(?i)moe|expert|router", kind) for kind in kinds),
    }


def _class_of(module: nn.Module) -> str | None:
    """As on any layout. None for a wrapper."""
    if isinstance(module, torch.jit.ScriptModule):
        name = str(getattr(module, "original_name", "ScriptModule"))
    else:  # FSDP puts a class of its own in front of a module's.
        name = next(k for k in type(module).__mro__ if not OF_WRAPPERS.match(k.__module__)).__name__
    return None if name == "Module" else re.sub(r"^(Sync)?BatchNorm(\dd)?$", "BatchNorm", name)


def _has_idle_bias(modules: list[nn.Module]) -> bool:
    """Whether a BatchNorm seems to take away the bias of the layer before it."""
    layers = [each for each in modules if each._parameters]
    return any(
        "BatchNorm" in type(then).__name__
        and getattr(first._parameters.get("bias"), "requires_grad", False)
        for first, then in pairwise(layers)
    )


def own_settings(optimizer: Any) -> Facts:
    """Flat, as "groups[0].lr". Schedulers leave notes in the groups, which are left out."""
    return {
        key: value
        for key, value in optimizer_settings(optimizer).items()
        if key.partition("].")[2].partition("[")[0] in optimizer.defaults
    }


def _optimizer(optimizer: Any) -> Facts:
    return {"type": type(optimizer).__name__} | by_setting(own_settings(optimizer))


def _wrappers(modules: Modules, *, is_split: bool) -> list[str]:
    found = {
        "DDP": modules.ddp,
        "FSDP2": modules.sharded,
        "tensor parallel": is_split,
        "DataParallel": modules.scatters,
        "compiled": any(map(is_compiled, modules.all)),
    }
    return [name for name, is_used in found.items() if is_used]


def _precision(modules: Modules, trained: Mapping[str, Trained]) -> Facts:
    spelled = [each.autocast for each in trained.values()]
    of_fabric: list[Any] = list(filter(is_fabric_module, modules.all))
    spelled += [each._strategy.precision.precision for each in of_fabric]
    if any("_original_forward" in vars(module) for module in modules.all):
        state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
        spelled.append(getattr(state, "_shared_state", {}).get("_mixed_precision"))
    mixed = {_PRECISIONS.get(str(each).partition("-")[0]) for each in spelled}
    for group in (group for module in modules.sharded for group in fsdp_groups(module)):
        policy = group.mp_policy
        mixed |= {_name(each) for each in (policy.param_dtype, policy.reduce_dtype) if each}
    backends: Any = torch.backends
    kernels = [backends.mkldnn.matmul, backends.mkldnn.conv]
    if modules.device.type == "cuda":
        convolves = any(re.match("Conv.*d$|LSTM|GRU|RNN", type(m).__name__) for m in modules.all)
        kernels = [backends.cuda.matmul, *[backends.cudnn.conv] * convolves]
    return {
        "autocast": sorted(filter(None, mixed - {"float32"})),
        "autocast in the code": may_autocast(set(map(type, modules.all))),
        "parameters": sorted({_name(each.dtype) for each in modules.parameters()}),
        "float32 kernels": sorted({each.fp32_precision for each in kernels} - {"ieee", "none"}),
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _libraries(device: torch.device) -> Facts:
    found = {"python": platform.python_version(), "samestep": version("samestep")}
    for name in _LIBRARIES.split():
        if own := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(own)
    if device.type == "cuda":
        found["cuda"] = str(torch.version.cuda or torch.version.hip)
        found["cudnn"] = str(torch.backends.cudnn.version())
    return found
