"""Do on the CPU and gloo what a script asks of CUDA and NCCL."""

import dis
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _device

from .cuda_frameworks import move_frameworks
from .cuda_queries import answer_queries
from .journal import Journal
from .patching import Call, argument, when_imported, with_argument, wrap
from .sync_batch_norm import pool_on_cpu

_FUNCTIONS = (
    "zeros_like ones_like full_like empty_like rand_like randn_like randint_like normal "
    "from_file range"
)
_METHODS = "new_tensor new_full new_empty new_ones new_zeros new_empty_strided"
_TYPES = "Float Double Half BFloat16 Byte Char Short Int Long Bool"
_CPU = torch.device("cpu")


def is_cuda(device: Any) -> bool:
    """A bare number names a GPU, 0 included."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def run_cuda_on_cpu(journal: Journal) -> None:
    def moved(device: Any) -> Any:
        if not is_cuda(device):
            return device
        journal.fact("cuda-on-cpu")
        return "cpu" if isinstance(device, str) else _CPU

    def at(position: int, name: str) -> Call:
        def around(original: Call, /, *args: Any, **kwargs: Any) -> Any:
            if is_cuda(device := argument(args, kwargs, position, name)):
                args, kwargs = with_argument(args, kwargs, position, name, moved(device))  # type: ignore[assignment]
            if "pin_memory" in kwargs:
                kwargs["pin_memory"] = False
            return original(*args, **kwargs)

        return around

    by_keyword = at(sys.maxsize, "device")
    names = {function.__name__ for function in _device._device_constructors()}
    for name in names | set(_FUNCTIONS.split()):
        wrap(torch, name, by_keyword, always=True)
    for name in _METHODS.split():
        wrap(torch.Tensor, name, by_keyword, always=True)
    for owner, name, position, keyword in (
        (torch.Tensor, "to", 1, "device"),
        (torch.nn.Module, "to", 1, "device"),
        (_device.DeviceContext, "__init__", 1, "device"),
        (torch, "set_default_device", 0, "device"),
        (torch, "is_autocast_enabled", 0, "device_type"),
        (torch, "get_autocast_dtype", 0, "device_type"),
        (torch.amp.GradScaler, "__init__", 1, "device"),
    ):
        wrap(owner, name, at(position, keyword), always=True)
    _move_classes(journal, moved)
    _move_tensors(moved)
    _move_arithmetic(moved)
    if dist.is_available():
        _move_ranks(moved, at(1, "device_type"))
        pool_on_cpu()
    answer_queries(journal)
    move_frameworks(journal)


def _move_classes(journal: Journal, moved: Call) -> None:
    """Compiled classes cannot be wrapped, so the script's own code is handed others."""

    def device(*args: Any, **kwargs: Any) -> torch.device:
        numbered = len(args) == 1 and type(args[0]) is int
        return torch._C.device("cuda", *args) if numbered else torch._C.device(*args, **kwargs)

    def offered(real: type, make: Call) -> property:
        class StandsIn(type):
            __call__ = staticmethod(make)

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, real)

        stand_in = StandsIn(real.__name__, (), {})

        def get(_: object) -> Any:
            # Compiled code looks the class up too, while the user's frame is in a call.
            frame = sys._getframe(1)
            named = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("LOAD_")
            return stand_in if named and journal.is_users(frame) else vars(torch)[real.__name__]

        return property(get, lambda _, value: vars(torch).update({real.__name__: value}))

    members = {
        "device": offered(torch.device, device),
        "Generator": offered(
            torch.Generator, lambda device="cpu": torch._C.Generator(moved(device))
        ),
    }
    torch.__class__ = type("module", (type(torch),), members)


def _move_tensors(moved: Call) -> None:
    def cuda(_: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor.to(moved("cuda"))

    def restore(original: Call, storage: Any, location: str) -> Any:
        return original(storage, moved(location))

    def load(original: Call, *args: Any, **kwargs: Any) -> Any:
        place = moved(argument(args, kwargs, 1, "map_location"))
        arguments, keywords = with_argument(args, kwargs, 1, "map_location", place)
        return original(*arguments, **keywords)

    def loader(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.pin_memory = False

    wrap(torch.Tensor, "cuda", cuda, always=True)
    wrap(torch.Tensor, "pin_memory", lambda _, tensor, *args, **kwargs: tensor, always=True)
    wrap(torch.utils.data.DataLoader, "__init__", loader, always=True)
    wrap(torch.serialization, "default_restore_location", restore, always=True)
    wrap(torch, "load", load, always=True)
    for name in _TYPES.split():
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))


def _move_arithmetic(moved: Call) -> None:
    def autocast(original: Call, self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if is_cuda(device_type) and argument(args, kwargs, 0, "dtype") is None:
            # CUDA's default, where the CPU's is bfloat16.
            args, kwargs = with_argument(args, kwargs, 0, "dtype", torch.float16)  # type: ignore[assignment]
        if is_cuda(device_type) and argument(args, kwargs, 0, "dtype") == torch.float32:
            args, kwargs = with_argument(args, kwargs, 1, "enabled", False)  # type: ignore[assignment]
        original(self, moved(device_type), *args, **kwargs)

    def scaler(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
        device = argument(args, kwargs, 0, "device", "cuda")
        arguments, keywords = with_argument(args, kwargs, 0, "device", moved(device))
        original(self, *arguments, **keywords)

    def optimizer(original: Call, self: Any, parameters: Any, defaults: dict[str, Any]) -> None:
        if defaults.get("capturable"):
            defaults["capturable"] = False
        original(self, parameters, defaults)

    wrap(torch.autocast, "__init__", autocast, always=True)
    wrap(torch.amp.GradScaler, "__init__", scaler, always=True)
    wrap(torch.optim.Optimizer, "__init__", optimizer, always=True)


def _move_ranks(moved: Call, mesh: Call) -> None:
    def on_gloo(original: Call, /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        if "nccl" in str(call.arguments.get("backend")).lower():
            moved("cuda")
            call.arguments["backend"] = "gloo"
            call.arguments.pop("pg_options", None)
        for name in ("device_id", "device_ids", "output_device"):
            call.arguments.pop(name, None)
        return original(*call.args, **call.kwargs)

    def mesh_of(original: Call, device_type: str, *args: Any, **kwargs: Any) -> Any:
        return original(moved(device_type), *args, **kwargs)

    def watch_meshes(module: Any) -> None:
        wrap(module.DeviceMesh, "__init__", mesh, always=True)
        wrap(module, "init_device_mesh", mesh_of, always=True)
        vars(dist)["init_device_mesh"] = module.init_device_mesh

    for name in ("init_process_group", "new_group", "barrier"):
        wrap(dist, name, on_gloo, always=True)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", on_gloo, always=True)
    when_imported("torch.distributed.device_mesh", watch_meshes)
