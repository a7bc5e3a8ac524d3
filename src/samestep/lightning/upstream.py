"""Stops on a Lightning that works otherwise than the strategy assumes, and names its version.

A hook that is renamed leaves our override uncalled, and a fit would go on with wrong numbers.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor

from samestep.errors import SamestepError
from samestep.lightning import compat

OLDEST, NEWEST_TESTED = "2.5.0", "2.6.6"

OF_THE_TRAINER = (
    "_accelerator_connector.use_distributed_sampler",
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_logger_connector.log_metrics",
    "_logger_connector.on_batch_end",
    "_results",
    "_signal_connector._sigterm_notifier_fn",
    "_signal_connector._slurm_sigusr_handler_fn",
    "_signal_connector.received_sigterm",
    "fit_loop._data_fetcher",
    "fit_loop._restart_stage",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._skip_next_val",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.batch_progress.total.increment_by",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.val_loop._data_source.is_defined",
    "fit_loop.on_advance_end",
    "fit_loop.on_iteration_done",
    "fit_loop.setup_data",
    "lightning_module._device_mesh",
    "strategy._layer_sync",
    "strategy._start_method",
    "test_loop._logged_outputs",
    "test_loop._results",
    "test_loop._store_dataloader_outputs",
    "test_loop.on_run_end",
    "test_loop.on_run_start",
    "test_loop.setup_data",
)
OF_THE_PACKAGE = (
    "LightningModule._on_before_batch_transfer",
    "callbacks.EarlyStopping._evaluate_stopping_criteria",
    "callbacks.ModelCheckpoint._save_last_checkpoint",
    "trainer.call._call_callback_hooks",
    "trainer.call._call_lightning_module_hook",
    "trainer.call._interrupt",
)
# For each of Lightning's modules, the methods of a strategy that it calls and that we override.
CALLED = {
    "core.optimizer": ("optimizer_step",),
    "core.module": ("backward", "all_gather", "reduce"),
    "loops.evaluation_loop": ("batch_to_device", "validation_step", "test_step", "barrier"),
    "loops.fit_loop": ("on_train_start", "on_train_end"),
    "loops.optimization.automatic": ("training_step", "backward"),
    "loops.optimization.manual": ("training_step",),
    "loops.training_epoch_loop": ("batch_to_device",),
    "strategies.ddp": ("setup_distributed",),
    "strategies.strategy": ("_setup_model",),
    "trainer.call": ("on_exception",),
    "trainer.connectors.accelerator_connector": ("_configure_launcher",),
    "trainer.connectors.checkpoint_connector": (
        "lightning_module_state_dict",
        "load_checkpoint",
        "load_model_state_dict",
        "load_optimizer_state_dict",
        "optimizer_state",
    ),
    "trainer.connectors.data_connector": ("process_dataloader",),
    "trainer.trainer": ("connect", "setup_environment", "setup", "save_checkpoint", "teardown"),
    "callbacks.model_checkpoint": ("broadcast",),
}
# And what else it must use, since we replace, set or read that.
USED = {
    "callbacks.early_stopping": ("_evaluate_stopping_criteria",),
    "loops.evaluation_loop": ("_process_dataloader", "_store_dataloader_outputs", "on_run_end"),
    "loops.fit_loop": ("_process_dataloader", "_set_sampler_epoch", "RESTARTED_MID_EPOCH"),
    "loops.training_epoch_loop": ("_on_before_batch_transfer", "optim_step_progress", "advance"),
    "plugins.precision.precision": ("clip_grad_by_norm",),
    "trainer.call": ("_interrupt", "hook_name", "callback", "pl_module"),
    "trainer.connectors.data_connector": ("use_distributed_sampler",),
    "trainer.connectors.logger_connector.logger_connector": ("_batches_that_stepped",),
    "trainer.connectors.logger_connector.result": ("_forward_cache", "has_reset", "batch_size"),
    "trainer.connectors.signal_connector": ("_sigterm_notifier_fn", "_slurm_sigusr_handler_fn"),
    "trainer.trainer": ("_restore_modules_and_callbacks",),
}


def _unsupported(trainer: Any, change: str) -> SamestepError:
    package = compat.package_of(trainer)
    version = compat.module_of(trainer, "").__version__
    return SamestepError(
        f"SameStepStrategy cannot run on {package} {version}: {change}, so results could be wrong. "
        f"Install a version from {OLDEST} to {NEWEST_TESTED}, or a newer samestep."
    )


def require_known(trainer: Any) -> None:
    """Every name that the strategy uses is there, and what it overrides is still called."""
    stock = compat.module_of(trainer, "strategies").DDPStrategy
    owners = [(trainer, OF_THE_TRAINER), (stock, chain(*CALLED.values()))]
    owners.append((compat.module_of(trainer, ""), OF_THE_PACKAGE))
    for owner, paths in owners:
        for path in paths:
            try:
                attrgetter(path)(owner)
            except AttributeError:
                raise _unsupported(trainer, f"it has no `{path}`") from None
    for home, wanted in (*CALLED.items(), *USED.items()):
        try:
            used = _names_in(compat.module_of(trainer, home))
        except ImportError:
            raise _unsupported(trainer, f"it has no module `{home}`") from None
        for name in wanted:
            if name not in used:
                raise _unsupported(trainer, f"its `{home}` no longer uses `{name}`")


def _names_in(module: ModuleType) -> set[Any]:
    """The attributes, variables and strings that a module's functions and methods mention."""
    own = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
    own += [member for each in own if isinstance(each, type) for member in vars(each).values()]
    functions = (each.fget if isinstance(each, property) else each for each in own)
    return {
        name
        for function in functions
        for code in _codes(function)
        for name in (*code.co_names, *code.co_varnames, *code.co_consts)
        if isinstance(name, str)
    }


def _codes(function: Any) -> Iterator[CodeType]:
    """Its own, those nested in it, and those of the functions that it decorates."""
    functions, seen = [function, getattr(function, "__wrapped__", None)], set()
    while functions:
        if inspect.isfunction(each := functions.pop()) and each not in seen:
            seen.add(each)
            functions.append(inspect.unwrap(each))
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # It has no value yet.
                    functions.append(cell.cell_contents)
            codes = [each.__code__]
            while codes:
                yield (code := codes.pop())
                codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]


def require_one_step(trainer: Any, done: int) -> None:
    """Call it when the next batch is asked for. `done` was `global_step` for the last one."""
    if trainer.global_step == done:
        raise _unsupported(
            trainer,
            "a training batch was fetched before the last one's step was counted (a hook of your "
            "own that loops over `trainer.train_dataloader` does that too; give it its own loader)",
        )


class CallOrder:
    """An optimizer's closure must run `training_step`, zero the gradients, and call `backward`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_due = False
        """Whether a gradient is set aside."""
        self._witness: tuple[Tensor, Tensor] | None = None

    def note_step(self) -> None:
        self._is_due = True

    def note_backward(self, parameters: Sequence[Tensor]) -> None:
        if not self._is_due:
            raise _unsupported(self._trainer, "it passes over the strategy's `training_step`")
        self._is_due = False
        self._witness = next(((p, p.grad) for p in parameters if p.grad is not None), None)

    def checked(self, closure: Callable[[], Any]) -> Any:
        self._is_due, self._witness = False, None
        loss = closure()
        witness, self._witness = self._witness, None
        if self._is_due:
            raise _unsupported(self._trainer, "it passes over the strategy's `backward`")
        # A closure of the user's own, around Lightning's, may change the gradients.
        is_lightnings = type(closure).__module__.startswith(compat.package_of(self._trainer))
        if is_lightnings and witness and witness[0].grad is not witness[1]:
            raise _unsupported(self._trainer, "it clears the gradients after `backward`")
        return loss
