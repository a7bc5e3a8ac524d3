"""The most bytes that a process's tensors held at once."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch._C import _autograd, _profiler


class PeakMemory:
    """Counts from its creation: weights, optimizer state, buckets, batches and activations.

    It reads torch's allocator, so imported code and what malloc keeps back do not count. This
    process's part of the memory that samestep's ranks share is added.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            return
        # The profiler alone misses what gloo's threads free, which would then look like a leak.
        _counting_on_all_threads().value = True
        config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.KINETO,
            report_input_shapes=False,
            profile_memory=True,
            with_stack=False,
            with_flops=False,
            with_modules=False,
            experimental_config=_profiler._ExperimentalConfig(),
        )
        # The public profiler would also record every operator, and slow the steps.
        activities = {_profiler.ProfilerActivity.CPU}
        _autograd._prepare_profiler(config, activities)
        enable: Any = _autograd._enable_profiler  # Its stub lacks the scopes.
        enable(config, activities, {_profiler.RecordScope.STATIC_RUNTIME_OP})

    def stop(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        profile = _autograd._disable_profiler()
        _counting_on_all_threads().value = False
        events = list(_allocations(profile.experimental_event_tree()))
        first = min(events, key=lambda event: event.start_time_ns).extra_fields
        before = first.total_allocated - first.alloc_size
        peak = max(event.extra_fields.total_allocated for event in events)
        return int(peak - before + _shared_bytes())


def _shared_bytes() -> int:
    maps = psutil.Process().memory_maps() if psutil.LINUX else []
    return sum(each.pss for each in maps if each.path.startswith(("/memfd:samestep", "/dev/shm/#")))


def _counting_on_all_threads() -> ctypes.c_bool:
    [library] = (Path(torch.__file__).parent / "lib").glob("libc10.*")
    return ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_report_cpu_memory_usage")


def _allocations(events: list[Any]) -> Iterator[Any]:
    for event in events:
        if event.name == "[memory]":
            yield event
        yield from _allocations(event.children)
