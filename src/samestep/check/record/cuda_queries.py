"""What the script's own code is told about GPUs while the CPU stands in for them.

Libraries get the true answers, since they would go on to use compiled CUDA code.
"""

import contextlib
import functools
import time
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch

from .journal import Journal
from .patching import Call, wrap

_NAME, _MEMORY = "CPU standing in for a GPU", 16 * 2**30
_NOTHING = (
    "synchronize empty_cache init ipc_collect set_stream set_rng_state set_rng_state_all "
    "reset_peak_memory_stats reset_max_memory_allocated reset_accumulated_memory_stats "
    "set_per_process_memory_fraction"
)
_ZERO = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved utilization"


class _Queue(contextlib.nullcontext[None]):
    """A stream or an event. On the CPU, work is finished when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.record()

    def record(self, *args: Any, **kwargs: Any) -> "_Queue":
        self.time = time.perf_counter()
        return self

    def elapsed_time(self, end: "_Queue") -> float:
        return (end.time - self.time) * 1000

    def query(self, *args: Any, **kwargs: Any) -> bool:
        return True

    record_event = record
    synchronize = wait = wait_stream = wait_event = query


def answer_queries(journal: Journal) -> None:
    settings, current = journal.settings, [0]

    def answer(make: Call, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        return (make if journal.caller() else original)(*args, **kwargs)

    def tell(owner: Any, answers: dict[str, Any]) -> None:
        for name, value in answers.items():
            make = value if callable(value) else lambda *_, value=value, **__: value
            wrap(owner, name, functools.partial(answer, make), always=True)

    def offer(question: str, value: Any) -> Call:
        def make(*args: Any, **kwargs: Any) -> Any:
            journal.fact(f"gpu-{question}")
            return value

        return make

    def set_device(device: Any) -> None:
        journal.fact("cuda-on-cpu")
        current[0] = device if isinstance(device, int) else torch.device(device).index or 0

    properties = SimpleNamespace(
        name=_NAME, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1
    )
    common: dict[str, Any] = dict.fromkeys(_NOTHING.split()) | dict.fromkeys(_ZERO.split(), 0)
    common |= {"current_stream": _Queue, "memory_stats": lambda *_, **__: defaultdict(int)}
    if settings.gpus:
        common |= {
            "is_available": offer("any", True),
            "device_count": offer("count", settings.gpus),
        }
        tell(torch.accelerator, {"current_accelerator": offer("any", torch.device("cuda"))})
    tell(torch.accelerator, common)
    tell(torch.accelerator, dict.fromkeys(("set_device_index", "set_device_idx"), set_device))
    tell(torch.accelerator, {"current_device_index": lambda: current[0]})
    tell(torch.cuda, common)
    tell(
        torch.cuda,
        {
            "set_device": set_device,
            "current_device": lambda: current[0],
            "get_device_name": _NAME,
            "get_device_capability": (8, 0),
            "get_device_properties": properties,
            "is_bf16_supported": True,
            "mem_get_info": (_MEMORY, _MEMORY),
            "memory_summary": "",
            "get_rng_state": lambda *_, **__: torch.get_rng_state(),
            "default_stream": _Queue,
            "stream": _Queue,
        },
    )
    tell(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark")) | {"range": _Queue})
    tell(torch.Tensor, {"record_stream": None})
    for kind in (torch.cuda.Stream, torch.cuda.Event, torch.cuda.device):

        def new(original: Call, cls: type, *args: Any, **kwargs: Any) -> Any:
            if journal.caller():
                return _Queue()
            return original(cls) if original is object.__new__ else original(cls, *args, **kwargs)

        wrap(kind, "__new__", new, always=True)
