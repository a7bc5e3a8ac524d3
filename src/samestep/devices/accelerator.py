"""What differs between accelerators, asked of the device's own module."""

from typing import Any

import torch


def module_of(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def available() -> torch.device | None:
    """The kind of accelerator that this process could use."""
    return torch.accelerator.current_accelerator(check_available=True)


def in_use() -> Any:
    """The module of the accelerator that this process has started, or None. It starts none."""
    if (kind := torch.accelerator.current_accelerator()) is None:
        return None
    module = module_of(kind)
    if getattr(module, "_is_in_bad_fork", bool)():
        return None
    return module if getattr(module, "is_initialized", module.is_available)() else None


def current(kind: torch.device) -> torch.device:
    return torch.device(kind.type, torch.accelerator.current_device_index())


def exists(name: str) -> bool:
    """Whether this machine has a device such as `cuda:1`."""
    kind, _, index = name.partition(":")
    found = available()
    return (
        found is not None
        and found.type == kind
        and int(index or 0) < module_of(found).device_count()
    )


def has_streams(device: torch.device) -> bool:
    """Such a device copies from pinned memory while it computes."""
    return device.type not in ("cpu", "meta") and hasattr(module_of(device), "Stream")


def is_capturing(device: torch.device) -> bool:
    """Whether kernels are being recorded, as for a CUDA graph, and not run."""
    return bool(getattr(module_of(device), "is_current_stream_capturing", bool)())


def empty_cache() -> None:
    """After a failed allocation, the cached blocks have the sizes of the cut that failed."""
    getattr(in_use(), "empty_cache", bool)()


def properties(device: torch.device) -> Any:
    """What the module tells of one device, such as its `name` and `uuid`, or None."""
    describe = getattr(module_of(device), "get_device_properties", None)
    return describe and describe(device)
