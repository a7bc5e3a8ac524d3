"""Checks that the installed Trainer still has, and still uses, the hooks of `SameStepTrainer`.

An override that Trainer no longer calls would raise nothing, and its work would be left undone.
"""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_callback import CallbackHandler

from samestep.versions import require_attributes, unsupported

# From each method, the methods that it must lead to.
HOOKS = {
    (Trainer, "train"): "set_initial_training_values _init_training_state _run_epoch "
    "_load_optimizer_and_scheduler _load_from_checkpoint _load_best_model _hp_search_setup",
    (Trainer, "_evaluate"): "_report_to_hp_search",
    (Trainer, "_load_from_checkpoint"): "_issue_warnings_after_load",
    (Trainer, "_load_best_model"): "_issue_warnings_after_load",
    (Trainer, "_run_epoch"): "get_batch_samples training_step _track_num_input_tokens "
    "_clip_grad_norm _get_grad_norm _maybe_log_save_evaluate",
    (Trainer, "_maybe_log_save_evaluate"): "log _evaluate _save_checkpoint",
    (Trainer, "_save_checkpoint"): "save_model _save _save_optimizer_and_scheduler _get_output_dir",
    (Trainer, "evaluate"): "evaluation_loop",
    (Trainer, "predict"): "evaluation_loop",
    (Trainer, "prediction_step"): "_prepare_inputs _get_num_items_in_batch compute_loss",
    (Seq2SeqTrainer, "prediction_step"): "_pad_tensors_to_max_len",
    (CallbackHandler, "on_epoch_begin"): "call_event",
}
# From each method, the attributes that it must use, since samestep sets or reads them.
ATTRIBUTES = {
    (Trainer, "_run_epoch"): "_tr_loss optimizer_step_was_skipped",
    (Trainer, "_maybe_log_save_evaluate"): "_globalstep_last_logged",
    (Accelerator, "prepare_model"): "_models",
    (AcceleratedOptimizer, "step"): "sync_gradients",
    (AcceleratedOptimizer, "step_was_skipped"): "_is_overflow",
}
# The first parameters of the hooks whose arguments samestep reads or passes by position.
_LOOP = "model trial epoch ignore_keys_for_eval start_time"
_PARAMETERS = {
    "training_step": "model inputs num_items_in_batch",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs "
    "resume_from_checkpoint trial",
    "_maybe_log_save_evaluate": f"tr_loss grad_norm {_LOOP} learning_rate",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
}


def require_known_trainer() -> None:
    for (kind, start), hooks in HOOKS.items():
        require_attributes("transformers", kind, start, *hooks.split())
    for (kind, start), names in [*HOOKS.items(), *ATTRIBUTES.items()]:
        if unused := sorted({*names.split()} - _names_reached(kind, start)):
            raise unsupported(
                kind.__module__.partition(".")[0],
                f"`{kind.__name__}.{start}` does not use `{unused[0]}`",
            )
    for hook, names in _PARAMETERS.items():
        found = _parameters_of(hook)
        if found is not None and found[: len(names.split())] != names.split():
            raise unsupported("transformers", f"`Trainer.{hook}` takes other arguments, {found}")
    found = _parameters_of("_run_epoch")
    if found is not None and not {*_LOOP.split()} <= {*found}:
        raise unsupported("transformers", f"`Trainer._run_epoch` takes other arguments, {found}")


def require_room_for_shards() -> None:
    """Without these, Trainer would put DDP around a model that the user has sharded."""
    names = {"is_distributed_loading_by_transformers", "_sync_replicated_trainable_parameters"}
    if not names <= _names_reached(Trainer, "train"):
        raise unsupported(
            "transformers",
            "its Trainer has no `is_distributed_loading_by_transformers`, which keeps it from "
            "wrapping a model that is already sharded",
        )


def _parameters_of(hook: str) -> list[str] | None:
    """None if another library's wrapper hides them."""
    parameters = list(inspect.signature(getattr(Trainer, hook)).parameters.values())
    is_hidden = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return None if is_hidden else [each.name for each in parameters[1:]]


def _names_reached(kind: type, start: str) -> set[str]:
    """Every attribute that a method uses, itself or through the class's other methods."""
    reached, waiting = {start}, [start]
    while waiting:
        method = inspect.getattr_static(kind, waiting.pop(), None)
        for function in _functions(getattr(method, "fget", method), set()):
            new = {*_names(function.__code__)} - reached
            reached |= new
            waiting += new
    return reached


def _functions(method: Any, seen: set[Any]) -> Iterator[FunctionType]:
    """A method, and what it wraps: loggers and profilers patch Trainer's."""
    if not isinstance(method, FunctionType) or method in seen:
        return
    seen.add(method)
    yield method
    enclosed = inspect.getclosurevars(method).nonlocals.values() if method.__closure__ else ()
    kept = (method.__globals__.get(name) for name in method.__code__.co_names)
    originals = (
        each for each in kept if isinstance(each, FunctionType) and "." in each.__qualname__
    )
    for inner in (vars(method).get("__wrapped__"), *enclosed, *originals):
        yield from _functions(inner, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
