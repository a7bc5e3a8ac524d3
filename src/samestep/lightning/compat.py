"""Every private name of Lightning and torchmetrics that the strategy relies on.

It serves both of Lightning's packages, so it imports neither. `upstream` checks the names.
"""

import os
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torchmetrics import Metric


def package_of(trainer: Any) -> str:
    return type(trainer.fit_loop).__module__.partition(".loops.")[0]


def module_of(trainer: Any, name: str) -> Any:
    """A module of the package that the Trainer comes from; with no name, the package."""
    return import_module(f"{package_of(trainer)}.{name}".rstrip("."))


def replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute on one object until `undo` closes."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Until `undo` closes, a call of the method is `wrapper(method, ...)`."""
    replace(owner, name, partial(wrapper, getattr(owner, name)), undo)


# Setting up.


def keep_samplers(trainer: Any, undo: ExitStack) -> None:
    replace(trainer._accelerator_connector, "use_distributed_sampler", False, undo)


def process_loaders(loop: Any, process: Callable[[Any], Any], undo: ExitStack) -> None:
    """A strategy is not told whose loader it gets, and any hook may set up the training one."""

    def set_up(stock: Callable[[], None]) -> None:
        with ExitStack() as inner:
            replace(loop.trainer.strategy, "process_dataloader", process, inner)
            stock()

    wrap(loop, "setup_data", set_up, undo)


def has_validation_data(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined())


def layer_sync(strategy: Any) -> Any:
    return strategy._layer_sync


def correct_step_estimate(trainer: Any, correct: Callable[[Any, Any], Any]) -> None:
    """Pass `estimated_stepping_batches` through `correct`. A property has no hook but its class."""
    if not hasattr(trainer, "corrects_step_estimate"):
        trainer.__class__ = _correcting(trainer.__class__, correct)


@cache
def _correcting(base: Any, correct: Callable[[Any, Any], Any]) -> type:
    own = property(lambda trainer: correct(trainer, base.estimated_stepping_batches.fget(trainer)))
    members = {"estimated_stepping_batches": own, "corrects_step_estimate": True}
    return type(base.__name__, (base,), members)


def wrap_before_transfer(module: Any, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    wrap(module, "_on_before_batch_transfer", wrapper, undo)


def wrap_restore(trainer: Any, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Its first argument is the path of the checkpoint, or None."""
    wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", wrapper, undo)


def transferred(trainer: Any, batch: Any) -> Any:
    """A training batch after Lightning's transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


# Signals.


def requeue_handler(trainer: Any) -> Any:
    return trainer._signal_connector._slurm_sigusr_handler_fn


def replace_requeue_handler(trainer: Any, handler: Any, undo: ExitStack) -> None:
    replace(trainer._signal_connector, "_slurm_sigusr_handler_fn", handler, undo)


def replace_sigterm_handler(trainer: Any, handler: Any, undo: ExitStack) -> None:
    replace(trainer._signal_connector, "_sigterm_notifier_fn", handler, undo)
    # Lightning's own way to agree costs a collective on every step.
    replace(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None, undo)


def note_sigterm(trainer: Any) -> None:
    trainer._signal_connector.received_sigterm = True


def is_child_of_rank_zero(trainer: Any) -> bool:
    strategy, own = (
        trainer.strategy,
        module_of(trainer, "plugins.environments").LightningEnvironment,
    )
    is_launched = (
        isinstance(strategy.cluster_environment, own) and strategy._start_method == "popen"
    )
    return is_launched and trainer.local_rank > 0


def save_last(trainer: Any) -> None:
    """Save what `ckpt_path="last"` finds, if there is a ModelCheckpoint. Every rank must call."""
    kind = module_of(trainer, "callbacks").ModelCheckpoint
    for callback in [each for each in trainer.callbacks if isinstance(each, kind)][:1]:
        if trainer.is_global_zero and os.path.islink(callback.last_model_path):
            os.remove(callback.last_model_path)  # Or the save might follow it.
        with ExitStack() as undo:
            replace(callback, "save_last", True, undo)
            replace(callback, "save_weights_only", False, undo)
            callback._save_last_checkpoint(trainer, {})
        module_of(trainer, "utilities").rank_zero_info(f"Saved {callback.last_model_path}")


# The loops' counters.


def set_epoch_progress(trainer: Any, epoch: int, *, has_started: bool) -> None:
    loop = trainer.fit_loop
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
        tracker.ready = tracker.started = epoch + has_started
        tracker.processed = tracker.completed = epoch
    loop.epoch_loop.batch_progress.is_last_batch = False
    set_closed_steps(trainer, trainer.global_step)


def set_batch_progress(trainer: Any, place: int) -> None:
    loop = trainer.fit_loop
    progress = loop.epoch_loop.batch_progress
    progress.reset()
    progress.current.increment_by(place)
    progress.total.increment_by(trainer.global_step)
    progress.is_last_batch = place == loop.max_batches
    loop._data_fetcher.fetched, loop._data_fetcher.length = place, loop.max_batches


def closed_steps(trainer: Any) -> int:
    """The steps whose hooks and validation are over too. Loggers use it as x."""
    steps: int = trainer.fit_loop.epoch_loop._batches_that_stepped
    return steps


def set_closed_steps(trainer: Any, steps: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = steps


def trained_batches(trainer: Any) -> int:
    batches: int = trainer.fit_loop.epoch_loop.batch_progress.total.processed
    return batches


def count_no_optimizer_steps(trainer: Any, undo: ExitStack) -> None:
    """Under manual optimization, Lightning's `global_step` counts those of all optimizers."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    for name in ("increment_ready", "increment_completed"):
        replace(progress, name, lambda: None, undo)


def set_manual_steps(trainer: Any, steps: int) -> None:
    """Set `global_step` under manual optimization."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    for tracker in (progress.total, progress.current):
        tracker.ready = tracker.completed = steps


def forget_restart(trainer: Any, *, skips_epoch_start: bool) -> None:
    loop = trainer.fit_loop
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()
    if skips_epoch_start:
        loop._restart_stage = "restarted_mid_epoch"


def close_step(trainer: Any, *, validates: bool) -> None:
    """What follows a step's hooks: a validation if one is due, and per-step plateau schedulers."""
    loop = trainer.fit_loop
    loop.epoch_loop._skip_next_val = not validates
    loop.epoch_loop.on_advance_end(loop._data_fetcher)


def after_each_loader(loop: Any, function: Callable[[bool], None], undo: ExitStack) -> None:
    """Call `function(is_last)` once an evaluation loop has computed a loader's values."""

    def store(stock: Callable[[], None]) -> None:
        stock()
        function(len(loop._logged_outputs) == loop.num_dataloaders)

    wrap(loop, "_store_dataloader_outputs", store, undo)


# Hooks.


class Hook(NamedTuple):
    name: str
    owner: Any
    arguments: tuple[Any, ...]
    has_failed: bool


def is_failing(trainer: Any) -> bool:
    """Whether Lightning is dealing with an exception."""
    handler = module_of(trainer, "trainer.call")._interrupt.__code__
    return any(frame.f_code is handler for frame, _ in traceback.walk_stack(sys._getframe()))


def running_hook(trainer: Any) -> Hook | None:
    """The hook that the loops are in, or were in when the exception at hand was raised."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    calls = module_of(trainer, "trainer.call")
    if has_failed := is_failing(trainer):
        frames = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
    for frame in frames:
        for function, owner in (
            (calls._call_callback_hooks, "callback"),
            (calls._call_lightning_module_hook, "pl_module"),
        ):
            if frame.f_code is function.__code__:
                names = frame.f_locals
                return Hook(names["hook_name"], names.get(owner), names["args"], has_failed)
    return None


def call_hooks(trainer: Any, name: str, *arguments: Any) -> None:
    """Those of the callbacks, then the module's. One that is set to None is passed over."""
    calls = module_of(trainer, "trainer.call")
    calls._call_callback_hooks(trainer, name, *arguments)
    calls._call_lightning_module_hook(trainer, name, *arguments)


def is_waiting_to_save(callback: Any) -> bool:
    """Whether a ModelCheckpoint has put a save off until the next validation."""
    return getattr(callback, "_defer_save_until_validation", False)


def wait_to_save(callback: Any) -> None:
    callback._defer_save_until_validation = True


OUT_OF_PATIENCE = 3
"""One of EarlyStopping's reasons."""


def on_early_stop(callback: Any, function: Callable[[], None], undo: ExitStack) -> None:
    """Call `function` when an EarlyStopping that keeps no reason, as before 2.6, ends the run."""

    def evaluate(stock: Callable[[Any], Any], value: Any) -> Any:
        verdict = stock(value)
        if verdict[0]:
            function()
        return verdict

    if not hasattr(callback, "stopping_reason"):
        wrap(callback, "_evaluate_stopping_criteria", evaluate, undo)


# Logged values.


def weigh_later_logs(trainer: Any, rows: int) -> None:
    trainer._results.batch_size = rows


def training_record(trainer: Any, name: str) -> Any:
    """What adds up a value of `training_step`; it has `update(value, batch_size)`."""
    return trainer._results.get(f"training_step.{name}")


def drop_training_record(trainer: Any, name: str) -> None:
    del trainer._results[f"training_step.{name}"]


def is_plain_and_reduced(record: Any) -> bool:
    """Whether it was logged with no options, as a value that is equal on all ranks already."""
    meta = record.meta
    return meta.sync.should and meta.sync.rank_zero_only and not (meta.on_epoch or meta.prog_bar)


def logged_metrics(loop: Any) -> list[Metric]:
    """The metric objects that a loop has logged since it last reset them."""
    records = (each for each in loop._results.values() if not each.is_tensor)
    return list({id(each.value): each.value for each in records if not each.has_reset}.values())


def monitored(trainer: Any) -> dict[str, Any]:
    """`trainer.callback_metrics`, without the computing and syncing that reading it may start."""
    values: dict[str, Any] = trainer._logger_connector._callback_metrics
    return values


def end_batch_logs(trainer: Any) -> None:
    trainer._logger_connector.on_batch_end()


def mute_loggers(trainer: Any, undo: ExitStack) -> None:
    replace(trainer._logger_connector, "log_metrics", lambda *_, **__: None, undo)


_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")


def dump_epoch_logs(trainer: Any) -> list[dict[str, Any]]:
    """What the training hooks have logged in this epoch, as plain data. Every rank must call."""
    dumped = []
    for record in trainer.fit_loop.epoch_loop._results.values():
        meta, sync = record.meta, record.meta.sync
        if record.has_reset or sync.group is not None:
            continue
        options = {name: getattr(meta, name) for name in (*_OPTIONS, "metric_attribute")}
        options |= {"reduce_fx": meta.reduce_fx.__name__, "enable_graph": meta.enable_graph}
        options |= {"sync_dist": sync.should, "rank_zero_only": sync.rank_zero_only}
        state = record.metric_state if record.is_tensor else {}
        totals = {name: sync(value.detach().clone()).cpu() for name, value in state.items()}
        latest = step_value(record)
        latest = latest.detach().cpu() if isinstance(latest, Tensor) else None
        dumped.append({"options": options, "totals": totals, "latest": latest})
    return dumped


def load_epoch_logs(trainer: Any, dumped: list[dict[str, Any]]) -> None:
    """Every rank must call."""
    results, module = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    for each in dumped:
        options, totals = each["options"], each["totals"]
        value = totals.get("value")
        if (
            not totals
            and (value := dict(module.named_modules()).get(options["metric_attribute"])) is None
        ):
            continue
        value = value.to(module.device)
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **options)
        record = results[f"{options['fx']}.{options['name']}"]
        is_summed = options["reduce_fx"] == "sum" and options["sync_dist"]
        share = trainer.is_global_zero or options["rank_zero_only"] or not is_summed
        for name, total in totals.items():
            setattr(record, name, total.to(module.device) * share)
        set_step_value(record, each["latest"])
    # At an epoch's first batch Lightning would reset them.
    trainer._logger_connector._first_loop_iter = False


# torchmetrics.


def step_value(metric: Any) -> Any:
    """Where Lightning reads an `on_step` value."""
    return metric._forward_cache


def set_step_value(metric: Any, value: Any) -> None:
    metric._forward_cache = value


def computed(metric: Metric) -> Any:
    """What `compute` gave since the last update, or None."""
    return metric._computed


def set_update_count(metric: Metric, count: int) -> None:
    vars(metric).update(_update_count=count, _computed=None)


def reductions(metric: Metric) -> Mapping[str, Any]:
    return metric._reductions


def window_updates(metric: Metric) -> int:
    """Those of a `Running` wrapper, which `update_count` misses."""
    return getattr(metric, "_num_vals_seen", 0)


def not_to_copy(metric: Metric) -> dict[int, Any]:
    """A `deepcopy` memo that leaves out hooks, and the last value, which may hold a graph."""
    return {id(metric._forward_hooks): OrderedDict(), id(metric._forward_cache): None}


def offer_mesh(module: Any, device_type: str, processes: int) -> None:
    """`self.device_mesh`, with the dimensions that ModelParallelStrategy gives it."""
    names = ("data_parallel", "tensor_parallel")
    module._device_mesh = init_device_mesh(device_type, (processes, 1), mesh_dim_names=names)
