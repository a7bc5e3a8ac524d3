"""The modules that a step touches, and the wrappers around them."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from samestep.distributed.tensors import is_sharded
from samestep.errors import InputError
from samestep.modules import compat
from samestep.modules.attributes import is_users
from samestep.versions import require_attributes

# Every step walks all modules, and through these the loops stay in C.
_CHILDREN, _PARAMETERS, _BUFFERS = map(attrgetter, ("_modules", "_parameters", "_buffers"))
_VALUES = methodcaller("values")

BALANCE_LOSS = "load_balancing_loss_func"
# TRL takes the function from there for every model.
_MIXTRAL = "transformers.models.mixtral.modeling_mixtral"


def distinct(items: Iterable[Any]) -> list[Any]:
    """Each once, in order, and no None."""
    found = list(items)
    by_id = dict(zip(map(id, found), found, strict=True))
    by_id.pop(id(None), None)
    return list(by_id.values())


def entry_of(store: Any, key: str) -> Any:
    """`store.get(key)`, which TorchScript's stores lack."""
    return store[key] if key in store else None  # noqa: SIM401


def _loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`, without the slow import that any instance would have needed."""
    return getattr(sys.modules.get(module), name, ())


def is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, _loaded_class("torch._dynamo.eval_frame", "OptimizedModule"))
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def fsdp_groups(module: Any) -> list[Any]:
    """The groups in which an FSDP2 module gathers and reduces its parameters."""
    require_attributes("torch", module, "_get_fsdp_state")
    state = module._get_fsdp_state()
    if not hasattr(state, "_fsdp_param_groups"):
        require_attributes("torch", state, "_fsdp_param_group")
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def plain_name(root: nn.Module, name: str) -> str:
    """A parameter's or buffer's name as it would be with no wrapper at any depth."""
    kept: list[str] = []
    module: nn.Module | None = root
    for part in name.split("."):
        if module is not None and compat.is_fabric_module(module):
            # Its parameters' names pass through one of its two children; its state dict's do not.
            if part in module._modules:
                module = module._modules[part]
                continue
            module = module._modules["_original_module"]
        wraps = isinstance(module, DistributedDataParallel | nn.DataParallel) and part == "module"
        if not wraps and part not in ("_orig_mod", "_checkpoint_wrapped_module"):
            kept.append(part)
        module = None if module is None else entry_of(module._modules, part)
    return ".".join(kept)


class Modules:
    """Every module below some roots, each once."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.roots = list(roots)
        self.all: list[nn.Module] = distinct(m for root in self.roots for m in root.modules())
        # TorchScript's stores are no dicts, and cannot gain or lose an entry.
        self.changeable = [module for module in self.all if isinstance(module._modules, dict)]
        self._children = [dict(children) for children in map(_CHILDREN, self.changeable)]
        self._by_type: dict[Any, list[Any]] = {}
        self.ddp = self.of_type(DistributedDataParallel)
        self._of_fabric = self.of_type(compat.fabric_module_classes())
        self.sharded = self.of_type(_loaded_class("torch.distributed.fsdp", "FSDPModule"))

    @cached_property
    def has_shards(self) -> bool:
        """Whether FSDP or tensor parallelism spreads a parameter over ranks."""
        return bool(self.sharded) or any(map(is_sharded, self.parameters()))

    @cached_property
    def unwrapped(self) -> list[nn.Module]:
        """All but DDP, whose attributes mirror the state of its reducer."""
        return [module for module in self.all if module not in self.ddp]

    @cached_property
    def custom(self) -> list[nn.Module]:
        """Those whose forward pass may keep state: torch's own keep none, and a metric is apart."""
        homes = ("torch.nn.", "torch._dynamo.", "torchmetrics.")
        return [
            module
            for module in self.unwrapped
            if not type(module).__module__.startswith(homes)
            or module._forward_hooks
            or module._forward_pre_hooks
        ]

    @cached_property
    def likely_stateful(self) -> list[nn.Module]:
        """Of those, the user's own, and a library's if it has buffers or hooks."""
        return [
            module
            for module in self.custom
            if is_users(type(module))
            or module._buffers
            or module._forward_hooks
            or module._forward_pre_hooks
        ]

    @cached_property
    def scaled_rotary(self) -> list[Any]:
        """transformers' rotary embeddings whose frequencies follow the longest row."""
        return [
            each
            for each in self.all
            if vars(each).get("rope_type") in ("longrope", "dynamic") and "config" in vars(each)
        ]

    @cached_property
    def balance_homes(self) -> list[Any]:
        """The Python modules whose `BALANCE_LOSS` transformers' mixtures of experts may call."""
        kinds = {base for kind in set(map(type, self.all)) for base in kind.__mro__}
        homes = [sys.modules.get(name) for name in {kind.__module__ for kind in kinds}]
        homes = [home for home in homes if BALANCE_LOSS in getattr(home, "__dict__", ())]
        configs = (vars(module).get("config") for module in self.all)
        if "trl" in sys.modules and any(hasattr(each, "output_router_logits") for each in configs):
            homes.append(import_module(_MIXTRAL))
        return list(dict.fromkeys(homes))

    def of_type(self, kind: Any) -> list[Any]:
        if kind not in self._by_type:
            self._by_type[kind] = [module for module in self.all if isinstance(module, kind)]
        return self._by_type[kind]

    def refreshed(self) -> "Modules":
        """These, unless a module has been added or replaced."""
        same = self._children == list(map(_CHILDREN, self.changeable))
        return self if same else Modules(self.roots)

    def parameters(self) -> list[nn.Parameter]:
        return distinct(chain.from_iterable(map(_VALUES, map(_PARAMETERS, self.all))))

    def trainable_besides(self, known: Iterable[Any]) -> list[Any]:
        own = {id(None), *map(id, known)}
        found = list(chain.from_iterable(map(_VALUES, map(_PARAMETERS, self.all))))
        if own.issuperset(map(id, found)):
            return []
        return distinct(p for p in found if id(p) not in own and p.requires_grad)

    def with_buffers(self) -> list[nn.Module]:
        return list(compress(self.all, map(_BUFFERS, self.all)))

    @property
    def device(self) -> torch.device:
        """Where batches go: to the first parameter, or to the first buffer of a model with none."""
        for module in self.sharded:
            for group in fsdp_groups(module):
                computes_on: torch.device = group.device  # The shards may be offloaded.
                return computes_on
        for store in ("_parameters", "_buffers"):
            for module in self.all:
                for tensor in getattr(module, store).values():
                    if tensor is not None:
                        found: torch.device = tensor.device
                        return found
        return torch.device("cpu")

    @property
    def in_lockstep(self) -> bool:
        """Whether a forward pass communicates, so that all ranks must make equally many."""
        return bool(self.sharded) or any(m.training for m in self.of_type(nn.SyncBatchNorm))

    @property
    def scatters(self) -> bool:
        """Whether DataParallel runs pieces of a batch in threads of its own."""
        return any(len(wrapper.device_ids) > 1 for wrapper in self.of_type(nn.DataParallel))

    @property
    def has_batch_norm(self) -> bool:
        return bool(self.of_type(_BatchNorm))

    def refuse_unsupported(self, processes: int) -> None:
        """Raise for a wrapper that would change the gradient behind our back."""
        if self.of_type(_loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")):
            raise InputError("FullyShardedDataParallel is not supported. Use `fully_shard`.")
        compat.refuse_own_backward(self.all)
        for ddp in self.ddp:
            compat.require_known_ddp(ddp)
            _refuse_special_ddp(ddp, processes)
        for module in self.sharded:
            compat.require_known_fsdp(fsdp_groups(module))
            if any(group.gradient_divide_factor for group in fsdp_groups(module)):
                raise InputError(
                    "An FSDP module has its own gradient divide factor, which would scale the "
                    "gradient twice. Remove `set_gradient_divide_factor`; samestep divides."
                )
        for module in self.of_type(LazyModuleMixin):
            if any(map(nn.parameter.is_lazy, module.buffers(recurse=False))):
                raise InputError(
                    f"A {type(module).__name__} has buffers with no values yet. Run one batch "
                    "through a lazy module first."
                )
        for parameter in self.parameters():
            if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
                raise InputError(
                    "The model has parameters with no values yet, so the ranks cannot start alike. "
                    "Run one batch through a lazy module first, or materialise a meta module."
                )

    def unsynced(self) -> AbstractContextManager[None]:
        """Keep DDP from communicating, and leave FSDP's parameters sharded afterwards."""
        return self._unsynced() if self.ddp or self.sharded or self._of_fabric else nullcontext()

    @contextmanager
    def _unsynced(self) -> Iterator[None]:
        previous = [ddp.require_backward_grad_sync for ddp in self.ddp]
        for ddp in self.ddp:
            # `no_sync` alone leaves two collectives in the next forward pass, which a rank with
            # no samples never reaches: a broadcast of buffers and one rebuild of the buckets.
            ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
            ddp.reducer._rebuild_buckets()
        try:
            with compat.direct_backward(self._of_fabric) if self._of_fabric else nullcontext():
                yield
        finally:
            for ddp, required in zip(self.ddp, previous, strict=True):
                ddp.require_backward_grad_sync = required
            self.reshard()

    def reshard(self) -> None:
        """FSDP keeps its root's parameters whole after a forward pass that had no backward."""
        for module in self.sharded:
            module.reshard()

    def abandon_backward(self) -> None:
        """Let FSDP stop waiting for the backward pass of a forward pass, if this torch can."""
        for module in self.sharded:
            if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
                module.reset_iter_state()

    @contextmanager
    def modes_preserved(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.all]
        try:
            yield
        finally:
            restore_modes(modes)


def restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    # train() may be overridden to do more; parents come first, so children have the say.
    for module, training in modes:
        if module.training != training:
            module.train(training)
    # A root may be a part of a later one.
    for module, training in modes:
        if module.training != training:
            module.training = training


def _refuse_special_ddp(ddp: Any, processes: int) -> None:
    if ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"):
        problem = "a communication hook"
    elif ddp.static_graph:
        problem = "`static_graph=True`"
    elif ddp._delay_all_reduce_params:
        problem = "`delay_all_reduce_named_params`"
    elif ddp.process_group.size() != processes:
        problem = "a process group that is not the whole job"
    else:
        return
    raise InputError(
        f"The DistributedDataParallel wrapper has {problem}, which cannot be honoured because "
        "samestep reduces gradients itself. Remove it, or pass the module without the wrapper."
    )
