"""Stops what would defeat the promise, and points out what works differently."""

import dis
import inspect
from collections.abc import Iterable
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from samestep.errors import InputError
from samestep.integrations.plans import warn_of_long_schedule
from samestep.lightning.loaders import Notify

LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def refuse_accumulation(trainer: Any) -> None:
    if trainer.accumulate_grad_batches != 1:
        raise InputError(
            f"`accumulate_grad_batches` is {trainer.accumulate_grad_batches}, but SameStepStrategy "
            "accumulates by itself, so steps would be merged. Remove it, and set the strategy's "
            "`batch_size` to the loader's batch size x accumulation x devices."
        )


def refuse_other_optimization(trainer: Any, *, is_manual: bool) -> None:
    if trainer.lightning_module.automatic_optimization == is_manual:
        raise InputError(
            "`automatic_optimization` was changed after the fit began, and Lightning then counts "
            "its steps anew. Set it in the module's `__init__`."
        )


def check_fit(trainer: Any, notify: Notify) -> None:
    module = trainer.lightning_module
    refuse_accumulation(trainer)
    callbacks = {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__}
    if "GradientAccumulationScheduler" in callbacks:
        raise InputError(
            "GradientAccumulationScheduler would merge steps, since SameStepStrategy "
            "accumulates by itself. Remove it, and set the strategy's `batch_size`."
        )
    has_batch_norm = any(isinstance(each, _BatchNorm) for each in module.modules())
    if "StochasticWeightAveraging" in callbacks and has_batch_norm and trainer.max_epochs != -1:
        raise InputError(
            "StochasticWeightAveraging refreshes BatchNorm in a last epoch that makes no steps, "
            "which a plan cannot hold. Use the `WeightAveraging` callback."
        )
    plugin = trainer.precision_plugin
    if is_users(module.backward) or plugin.backward.__qualname__ != "Precision.backward":
        owner = type(module if is_users(module.backward) else plugin).__name__
        raise InputError(
            f"{owner} has its own `backward`, which would not be called: samestep runs the "
            "backward passes. Remove it; `on_after_backward` sees the step's gradient. DeepSpeed "
            "is not supported."
        )
    for owner in (module, *trainer.callbacks):
        for hook in (owner.on_train_batch_start, owner.on_train_batch_end):
            if is_users(hook) and reads(hook, "batch"):
                notify(
                    f"`{type(owner).__name__}.{hook.__name__}` runs once a step, on this rank's "
                    "first micro-batch. `on_after_batch_transfer` sees every one."
                )


def check_schedules(trainer: Any) -> None:
    """Every rank must call."""
    for config in trainer.lr_scheduler_configs:
        if config.interval == "step" and not trainer.fast_dev_run:
            steps = trainer.estimated_stepping_batches
            if steps > 0 and trainer.is_global_zero:
                warn_of_long_schedule(config.scheduler, steps, "trainer.estimated_stepping_batches")


def check_outputs(trainer: Any, names: Iterable[Any], notify: Notify) -> None:
    """`names` are the keys that `training_step` returned."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        hook = owner.on_train_batch_end
        for name in names if is_users(hook) else ():
            if name != "loss" and reads(hook, name):
                notify(
                    f'`{type(owner).__name__}.on_train_batch_end` gets `outputs["{name}"]` of this '
                    "rank's first micro-batch only. Log or collect it in `training_step`, which "
                    "sees every one."
                )


def check_any(trainer: Any) -> None:
    for name in ("training_step", "validation_step", "test_step"):
        if (
            "dataloader_iter"
            in inspect.getfullargspec(getattr(trainer.lightning_module, name)).args
        ):
            raise InputError(
                f"`{name}` takes `dataloader_iter`, so it would choose its own samples. "
                "Let it take `batch`."
            )


def is_users(method: Any) -> bool:
    return (
        inspect.ismethod(method) and method.__module__.partition(".")[0] not in LIGHTNING_PACKAGES
    )


def reads(method: Any, wanted: str) -> bool:
    """Whether a method's code mentions a variable or a string."""
    used = (instruction.argval for instruction in dis.get_instructions(inspect.unwrap(method)))
    return any(name == wanted or (isinstance(name, tuple) and wanted in name) for name in used)
