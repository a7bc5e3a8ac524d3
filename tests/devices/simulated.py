"""An accelerator named "fake", on torch's PrivateUse1 back end, for a machine that has none.

Its tensors lie in host memory and CPU kernels compute them, but it is as strict as a real one. It
refuses operands on two devices, has a generator of its own, pins only what CUDA can pin, and notes
each call that would make the host wait. What a side stream has copied may not be used before the
main stream has waited for it. Importing it changes torch for good, so only `ranks` do.
"""

import contextlib
import traceback
import warnings
from weakref import WeakSet

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "fake"
waits = []
"""The lines that have read from the device, or copied to it with a wait."""
collectives = []
"""The name and bytes of each one on the device."""
copies_ahead = []
"""The bytes of each copy on a side stream."""
missing_dtypes = set()

_aten = torch.ops.aten
_pinned, _in_flight = WeakSet(), WeakSet()


class Stream:
    def __init__(self, device=None):
        self.copied = []

    def wait_stream(self, other):
        while other.copied:
            _in_flight.discard(other.copied.pop())


class Module:
    """`torch.fake`."""

    Stream = Stream

    def __init__(self):
        self.default_generators = [torch.Generator()]
        self.main = self.current = Stream()
        self.emptied = 0

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device=None):
        """There is one."""

    synchronize = set_device

    def empty_cache(self):
        self.emptied += 1

    def manual_seed(self, seed):
        self.default_generators[0].manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.default_generators[0].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[0].set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous


module = Module()
_setup_privateuseone_for_python_backend(NAME, module)
DEVICE = torch.device(NAME, 0)
_METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.memory = memory
    return storage


def _point(tensor, at):
    storage = _device_storage(at.untyped_storage())
    _aten.set_.source_Storage_storage_offset.redispatch(
        _METADATA_ONLY, tensor, storage, *_geometry(at)
    )
    return tensor


def _lift(host):
    if host.dtype in missing_dtypes:
        raise TypeError(f"The {NAME} device has no {host.dtype}.")
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _lower(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    memory = value.untyped_storage().memory
    if memory in _in_flight and module.current is module.main:
        raise RuntimeError("A tensor was used before the stream that copies it was waited for.")
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(memory, *_geometry(value))


def _note_wait():
    frames = traceback.extract_stack()
    line = next(
        f for f in reversed(frames) if f.filename != __file__ and "/torch/" not in f.filename
    )
    waits.append(f"{line.filename}:{line.lineno}")


_SHAPE_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "set_"}
_SHAPE_ONLY |= {"view_as_real", "view_as_complex"}
_NEED_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}


def _compute(operation, *args, **kwargs):
    name = operation.overloadpacket.__name__
    if name in _SHAPE_ONLY:
        return operation.redispatch(_METADATA_ONLY, *args, **kwargs)
    indices = [i for i in args[1] if i is not None] if name.strip("_") in _INDEXING else []
    if name in _NEED_VALUES or any(i.is_cpu or i.dtype == torch.bool for i in indices):
        _note_wait()
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    excused = set(map(id, indices)) if indices and _is_ours(args[0]) else set()
    if any(each.is_cpu and each.ndim and id(each) not in excused for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device ({operation}).")
    hosts = {id(each): _lower(each) for each in tensors}
    args, kwargs = tree_map(lambda v: hosts[id(v)] if id(v) in hosts else _lower(v), (args, kwargs))
    draws = torch.Tag.nondeterministic_seeded in operation.tags
    with torch.no_grad(), _own_generator() if draws else contextlib.nullcontext():
        result = operation(*args, **kwargs)
    originals = {id(hosts[id(each)]): each for each in filter(_is_ours, tensors)}
    for each in originals.values():
        if _geometry(host := hosts[id(each)]) != _geometry(each) or (
            host.data_ptr() != each.data_ptr()
        ):
            _point(each, host)  # An `out` was resized.

    def on_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else _lift(value)

    return tree_map(on_device, result)


_INDEXING = {"index", "index_put", "index_put_impl"}


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(module.get_rng_state())
    try:
        yield
    finally:
        module.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _copy(target, source, non_blocking=False):
    if _is_ours(target) != _is_ours(source) and (_is_ours(source) or not non_blocking):
        _note_wait()
    _lower(target).copy_(_lower(source))
    if module.current is not module.main:
        copies_ahead.append(target.nbytes)
        module.current.copied.append(memory := target.untyped_storage().memory)
        _in_flight.add(memory)
    return target


def _convert(source, *, non_blocking=False, pin_memory=None, **options):
    return _copy(torch.empty_like(source, **options), source, non_blocking)


def _pin(tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    _pinned.add(copy.untyped_storage())
    return copy


def _over_gloo(operation):
    def run(*args):
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if not all(_is_ours(each) and each.is_contiguous() for each in tensors):
            raise ValueError(f"{operation} needs contiguous tensors on the device.")
        collectives.append((operation.overloadpacket.__name__, max(t.nbytes for t in tensors)))
        result = operation(*tree_map(_lower, args))
        return (args[0], result[1]) if isinstance(result, tuple) else result

    return run


_everything, _operators, _collectives = (
    torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")
)
_everything.fallback(_compute, "PrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_operators.impl("copy_", _copy, "PrivateUse1")
_operators.impl("_to_copy", _convert, "PrivateUse1")
# Their stock kernels would choose a back end of their own.
for _name in ("convolution", "convolution_backward", "native_layer_norm"):
    _operation = getattr(_aten, _name).default
    _operators.impl(_name, lambda *a, _op=_operation: _compute(_op, *a), "PrivateUse1")
with warnings.catch_warnings(action="ignore"):
    for _name in ("allreduce_", "broadcast_", "allgather_", "alltoall_base_"):
        _operation = getattr(torch.ops.c10d, _name).default
        _collectives.impl(_name, _over_gloo(_operation), "PrivateUse1")

torch.Tensor.pin_memory = _pin
torch.Tensor.is_pinned = lambda tensor: tensor.is_cpu and tensor.untyped_storage() in _pinned
torch.Tensor.record_stream = lambda tensor, stream: None
torch.accelerator.empty_cache = module.empty_cache
# The device has no allocator, which `deepcopy` would ask for.
_clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda storage: (
    _device_storage(_clone(storage.memory)) if hasattr(storage, "memory") else _clone(storage)
)
