"""The private names of torch's wrappers, and of the objects that Accelerate or Fabric prepares.

Neither of those two is imported: only looked up if loaded.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from samestep.distributed.tensors import held_by
from samestep.errors import InputError, warn
from samestep.versions import require_attributes, unsupported

_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_OWN_SHARE = "Take each rank's samples from `plan.samples(n)[rank::processes]`, or use `Run`."


def _classes(name: str, *modules: str) -> tuple[type[Any], ...]:
    loaded = [module for module in map(sys.modules.get, modules) if module is not None]
    for module in loaded:
        require_attributes(module.__name__.partition(".")[0], module, name)
    return tuple(getattr(module, name) for module in loaded)


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    # torch 2.9 keeps that in a table.
    return sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_root_mesh(mesh)


def require_known_ddp(ddp: Any) -> None:
    switches = "require_backward_grad_sync", "require_forward_param_sync"
    options = "_comm_hooks", "_delay_all_reduce_params", "_get_ddp_logging_data"
    require_attributes("torch", ddp, *switches, *options)


def require_known_fsdp(groups: Sequence[Any]) -> None:
    for group in groups:
        require_attributes("torch", group, "gradient_divide_factor", "fsdp_params", "post_backward")


def _loader_classes() -> tuple[type, ...]:
    accelerate = _classes("DataLoaderStateMixin", "accelerate.data_loader")
    return accelerate + _classes("_FabricDataLoader", *_FABRIC)


def _alive(kinds: tuple[type, ...]) -> list[Any]:
    """Every instance, for what nothing that samestep is given links to. Slow."""
    return [found for found in gc.get_objects() if issubclass(type(found), kinds)]


def fabric_module_classes() -> tuple[type[Any], ...]:
    return _classes("_FabricModule", *_FABRIC)


def is_fabric_module(module: object) -> bool:
    return isinstance(module, fabric_module_classes())


def plain_optimizer(optimizer: Any) -> Any:
    """The optimizer without a wrapper, whose `step` would unscale or skip by its own rules."""
    wrappers = _classes("AcceleratedOptimizer", "accelerate.optimizer")
    wrappers += _classes("_FabricOptimizer", *_FABRIC)
    while isinstance(optimizer, wrappers):
        optimizer = vars(optimizer).get("optimizer") or vars(optimizer)["_optimizer"]
    return optimizer


def plain_scheduler(scheduler: Any) -> Any:
    """The scheduler without Accelerate's wrapper, which ticks once for each process."""
    if isinstance(scheduler, _classes("AcceleratedScheduler", "accelerate.scheduler")):
        scheduler = vars(scheduler)["scheduler"]
    wrapper: Any = getattr(scheduler, "optimizer", None)
    if plain_optimizer(wrapper) is not wrapper:
        wrapper._opt_called = True  # Or torch would warn that this wrapper has never stepped.
    return scheduler


@contextmanager
def direct_backward(fabric_modules: Sequence[nn.Module]) -> Iterator[None]:
    """Under mixed precision Fabric insists on `fabric.backward`, which only scales the loss."""
    names = {type(module).__module__ for module in fabric_modules}
    homes: list[Any] = [sys.modules[name] for name in names]
    before = [home._in_fabric_backward for home in homes]
    for home in homes:
        home._in_fabric_backward = True
    try:
        yield
    finally:
        for home, value in zip(homes, before, strict=True):
            home._in_fabric_backward = value


def refuse_own_backward(modules: Sequence[Any]) -> None:
    """Raise for a wrapper whose backward pass does more than autograd's."""
    for module in modules:
        parts = [module._strategy, module._strategy.precision] if is_fabric_module(module) else []
        names = [
            kind.__name__
            for part in parts
            for kind in type(part).__mro__
            if kind.__name__ not in ("Strategy", "Precision", "MixedPrecision")
            and vars(kind).keys() & {"pre_backward", "backward", "post_backward"}
        ]
        if type(module).__name__ in ("DeepSpeedEngine", "PipelineEngine"):
            names.append("DeepSpeed")
        if names:
            raise InputError(
                f"{names[0]} runs the backward pass in its own way, which samestep would bypass. "
                "Use one device, DDP or FSDP2, with a built-in precision."
            )


def gradient_scaler(
    modules: Sequence[Any],
    parameters: Sequence[Tensor],
    own_schedulers: Sequence[Any] = (),
    optimizers: Sequence[Any] = (),
) -> Any:
    """The framework's fp16 scaler for these parameters, if any; refuses its accumulation.

    It can be slow, so call it once. `own_schedulers` are those that samestep steps itself, and
    `optimizers` are as the user gave them, where samestep has them.
    """
    scalers = [
        getattr(m._strategy.precision, "scaler", None) for m in modules if is_fabric_module(m)
    ]
    states = _classes("AcceleratorState", "accelerate.state")
    if states and (state := states[0]._shared_state):
        held = set(map(id, parameters))
        scalers += _accelerates_scalers(modules, held, optimizers, state["_mixed_precision"])
        if state["num_processes"] > 1:
            _refuse_hasty_schedulers(state["num_processes"], held, own_schedulers)
    return next((each for each in scalers if each is not None and each.is_enabled()), None)


def _accelerates_scalers(
    modules: Sequence[Any], parameters: set[int], optimizers: Sequence[Any], precision: str
) -> list[Any]:
    steps = _classes("GradientState", "accelerate.state")[0]._shared_state.get("plugin_kwargs", {})
    steps = steps.get("num_steps", 1)
    wrappers = _classes("AcceleratedOptimizer", "accelerate.optimizer")
    holders = [each for each in optimizers if isinstance(each, wrappers)]
    is_prepared = any("_is_accelerate_prepared" in vars(module) for module in modules)
    if not holders and (precision == "fp16" or (steps != 1 and not is_prepared)):
        # `backward` is given no optimizer, and a model may have been prepared without one.
        holders = [
            each
            for each in _alive(_classes("Accelerator", "accelerate.accelerator") + wrappers)
            if (
                _trains(each, parameters)
                if isinstance(each, wrappers)
                else set(map(id, each._models)) & set(map(id, modules))
            )
        ]
    if (holders or is_prepared) and steps != 1:
        raise InputError(
            f"The Accelerator has `gradient_accumulation_steps={steps}`, but samestep computes a "
            "whole step's gradient at once, so steps would be skipped or merged. Remove it and "
            "`accumulate()`, and put all of a step's samples in the plan's `batch_size` or in one "
            "call of `backward`."
        )
    return [each.scaler for each in holders]


def _trains(optimizer: Any, parameters: set[int]) -> bool:
    return any(id(parameter) in parameters for parameter in held_by(optimizer))


def _refuse_hasty_schedulers(processes: int, parameters: set[int], own: Sequence[Any]) -> None:
    for wrapper in _alive(_classes("AcceleratedScheduler", "accelerate.scheduler")):
        is_hasty = wrapper.step_with_optimizer and not wrapper.split_batches
        is_ours = any(_trains(optimizer, parameters) for optimizer in wrapper.optimizers)
        if is_hasty and is_ours and wrapper.scheduler not in own:
            raise InputError(
                f"The prepared {type(wrapper.scheduler).__name__} advances {processes} times in "
                "each `step()`, once for each process, so the schedule would depend on the layout. "
                "Leave it out of `prepare`, give it to the `Learner`, or make the Accelerator "
                "with `step_scheduler_with_optimizer=False`."
            )


def warn_of_bypassed_hooks(optimizers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        is_fabrics = isinstance(optimizer, _classes("_FabricOptimizer", *_FABRIC))
        callbacks = optimizer._callbacks if is_fabrics else ()
        if any(hasattr(callback, "on_after_optimizer_step") for callback in callbacks):
            warn(
                "A learner steps the optimizer inside Fabric's wrapper, so the callbacks' "
                "`on_after_optimizer_step` is not called. Do that work after `step.update`."
            )


def refuse_padded_loader(micro_batches: Any, processes: int) -> None:
    if isinstance(micro_batches, _loader_classes()) and _repeats_samples(micro_batches, processes):
        raise InputError(
            "This prepared loader repeats samples to give every rank equally many, so they would "
            f"count twice. {_OWN_SHARE}"
        )


def refuse_read_padded_loaders(modules: Sequence[nn.Module], processes: int) -> None:
    """Refuses one that was read, since batches do not say where they came from. Slow."""
    if processes == 1 or not _is_prepared(modules) or not _has_read_padded_loader(processes):
        return
    gc.collect()  # It may be garbage from an earlier experiment.
    if _has_read_padded_loader(processes):
        raise InputError(
            "The script has read a prepared loader that repeats samples to give every rank equally "
            f"many, so they would count twice. {_OWN_SHARE} If that loader is for validation, "
            "give its dataset to `evaluate`."
        )


def _is_prepared(modules: Sequence[nn.Module]) -> bool:
    if any(is_fabric_module(m) or "_is_accelerate_prepared" in vars(m) for m in modules):
        return True
    # Accelerate 1.12 does not mark a model that it has put in DDP.
    kinds, own = _classes("Accelerator", "accelerate.accelerator"), set(map(id, modules))
    return bool(kinds) and any(own & set(map(id, each._models)) for each in _alive(kinds))


def _has_read_padded_loader(processes: int) -> bool:
    loaders = _alive(_loader_classes())
    return any(_was_started(each) and _repeats_samples(each, processes) for each in loaders)


def _was_started(loader: Any) -> bool:
    if hasattr(loader, "_num_iter_calls"):
        return bool(loader._num_iter_calls)
    # Making `TrainingArguments` can empty that shared state.
    running = getattr(loader.gradient_state, "dataloader_references", ())
    return bool(loader.iteration) or loader in running


def _repeats_samples(loader: Any, processes: int) -> bool:
    sampler, batching = loader.sampler, loader.batch_sampler
    if isinstance(sampler, DistributedSampler):
        return sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]
    if processes == 1 or hasattr(loader, "_num_iter_calls") or loader._drop_last:
        return False
    if type(batching).__name__ != "BatchSamplerShard":
        # One process reads and deals out, or the dataset is a stream.
        return not hasattr(loader.dataset, "__len__") or len(loader.dataset) % processes > 0
    if not batching.even_batches or batching.drop_last:
        return False
    if batching.batch_size is None:
        return len(batching.batch_sampler) % processes > 0
    return bool(len(loader.dataset) % loader.total_batch_size)


class MetricUpdates:
    """Tells listeners of a torchmetrics object just before it changes.

    It stands in for `Metric._update_count`, which every update and reset writes to first.
    """

    listeners: ClassVar[list[Callable[[Any], None]]] = []

    def __set__(self, metric: Any, count: int) -> None:
        for listener in self.listeners if "_update_count" in vars(metric) else ():
            listener(metric)
        vars(metric)["_update_count"] = count

    @classmethod
    def install(cls) -> None:
        kind = getattr(sys.modules.get("torchmetrics.metric"), "Metric", None)
        if kind and "_update_count" not in vars(kind):
            if "_update_count" not in inspect.unwrap(kind.reset).__code__.co_names:
                raise unsupported("torchmetrics", "a `Metric` has no `_update_count`")
            kind._update_count = cls()
