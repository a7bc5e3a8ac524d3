"""The private names of torch that keyed noise rests on. A test pins each."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, _dispatch_keyset_full_after
from torch._C._dynamo import eval_frame
from torch._guards import CompileContext

F = TypeVar("F", bound=Callable[..., Any])

LAST_KEY = "BackendSelect"
"""Every call passes it after autograd, modes and subclasses, on its way to the device's kernel."""

_BACKENDS = _dispatch_keyset_full_after(DispatchKey.BackendSelect)
_SKIP = eval_frame._FrameAction.SKIP

without_function_modes = torch._C.DisableTorchFunction


def on_backend(operation: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
    return operation.redispatch(keyset & _BACKENDS, *args, **kwargs)


def as_composite(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's own C++ code, where `decompose` might choose a slower one in Python."""
    return operation._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def dispatch_key(device_type: str) -> str:
    """A back end from outside torch has its own name, but not its own key."""
    key: str = torch._C._dispatch_key_for_device(device_type)
    return key


def arguments_of(operation: Any) -> dict[str, Any]:
    """Their names in order, with their defaults."""
    return {each.name: each.default_value for each in operation._schema.arguments}


def operator_named(name: str) -> Any:
    """Such as `normal_` or `bernoulli.out`; None if this torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def random_cpu_operators() -> list[Any]:
    """It reads the tags from C++, since making a Python object for each operator is slow."""
    found = []
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            *_, tags = torch._C._get_operation_overload(*name.partition(".")[::2])
            if torch.Tag.nondeterministic_seeded in tags:
                found.append(operator_named(name.removeprefix("aten::")))
    return found


def takes_a_tensor(operation: Any) -> bool:
    return any(isinstance(each.type, torch.TensorType) for each in operation._schema.arguments)


def never_compiled(function: F) -> F:
    """`torch.compiler.disable` for it and all that it calls, without the import of dynamo."""
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )
    return function


def is_compiling() -> bool:
    return CompileContext.try_get() is not None


def is_in_backward() -> bool:
    """An accelerator's backward pass has a thread of its own."""
    return torch._C._current_graph_task_id() != -1


def calls_module(code: CodeType) -> bool:
    return code is nn.Module._call_impl.__code__


def enters_compiled(code: CodeType, home: str) -> bool:
    return code.co_name == "compile_wrapper" and home == "torch._dynamo.eval_frame."


def class_name(module: nn.Module) -> str:
    """FSDP swaps a module's class for a subclass."""
    added = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return next(kind.__name__ for kind in type(module).__mro__ if not issubclass(kind, added))


def order_of_packed_rows() -> Tensor | None:
    """The running recurrent layer's `sorted_indices`, which its operator is not given."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "torch.nn.modules.rnn":
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("sorted_indices")


def require(condition: Tensor, message: str) -> None:
    """Without a wait for the device."""
    torch._assert_async(condition.all(), message)


class EagerDraws:
    """While `is_wanted`, inductor compiles draws to calls of torch's operators, not to its own."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self._is_wanted = is_wanted
        self._patch: Any = None

    def install(self) -> None:
        # `torch.compiler.reset` forgets the callbacks.
        handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
        if handler is not None and self._start not in handler.start_callbacks:
            handler.register_start_callback(self._start)
            handler.register_end_callback(self._end)

    def _start(self, *_: Any) -> None:
        if self._is_wanted():
            from torch._inductor import config

            self._patch = config.patch(fallback_random=True)
            self._patch.__enter__()

    def _end(self, *_: Any) -> None:
        patch, self._patch = self._patch, None
        if patch is not None:
            patch.__exit__(None, None, None)


def compiled_frames() -> int:
    """How often dynamo has begun to compile in this process."""
    module = sys.modules.get("torch._dynamo.convert_frame")
    return sum(getattr(module, "FRAME_COMPILE_COUNTER", {}).values())


def forget_compiled_code() -> None:
    sys.modules["torch._dynamo"].reset_code_caches()
