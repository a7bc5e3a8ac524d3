"""The private names of transformers and Accelerate that the trainer uses but does not override.

tests/transformers_adapter/test_compat.py pins them, and the overridden ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import Trainer

COUNT_METHOD = "_get_num_items_in_batch"


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on one object for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def prepared_inputs(trainer: Any, batch: Any) -> Any:
    return trainer._prepare_inputs(batch)


def after_each_load(trainer: Any, then: Callable[[Any, Any], None]) -> Any:
    """`then` gets Trainer's own report, and what `load_state_dict` returned."""
    own = partial(then, trainer._issue_warnings_after_load)
    return replaced(trainer, "_issue_warnings_after_load", own)


def setting_up_trial(trainer: Any, kept: Callable[[Any], dict[str, Any]]) -> Any:
    """Trainer sets only those of a trial's values that `kept` returns."""
    stock = trainer._hp_search_setup

    def set_up(trial: Any) -> None:
        is_dict = isinstance(trial, dict)
        values = kept(trial if is_dict else trainer.hp_space(trial))
        with replaced(trainer, "hp_space", lambda _: values):
            stock(values if is_dict else trial)
        trainer._trial = trial

    return replaced(trainer, "_hp_search_setup", set_up)


def around_each_report(trainer: Any, wrapper: Callable[..., None]) -> Any:
    """`wrapper` gets Trainer's report of an evaluation to a search, and its arguments."""
    return replaced(trainer, "_report_to_hp_search", partial(wrapper, trainer._report_to_hp_search))


def has_prepared_a_model(accelerator: Any) -> bool:
    return bool(accelerator._models)


def mark_skipped(optimizer: Any, is_skipped: bool) -> None:
    """Trainer does not step the scheduler after what it takes for an overflow."""
    optimizer._is_overflow = is_skipped


def overrides_clipping(trainer: Any, ours: type) -> bool:
    others = (each for each in type(trainer).__mro__ if each not in (ours, Trainer))
    return any("_clip_grad_norm" in vars(each) for each in (trainer, *others))


def last_logged_step(trainer: Any) -> int:
    step: int = trainer._globalstep_last_logged
    return step


def set_last_logged_step(trainer: Any, step: int) -> None:
    trainer._globalstep_last_logged = step


def output_dir(trainer: Any, trial: Any) -> str:
    return str(trainer._get_output_dir(trial))


def save_checkpoint(trainer: Any, trial: Any) -> None:
    trainer._save_checkpoint(trainer.model_wrapped, trial)


def log_evaluate_save(trainer: Any, loop: dict[str, Any], grad_norm: Any, rate: Any) -> None:
    """What `trainer.control` asks for. `loop`: `_run_epoch`'s keywords."""
    names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
    trainer._maybe_log_save_evaluate(
        trainer._tr_loss, grad_norm, *(loop[name] for name in names), learning_rate=rate
    )


def without_seq2seq_padding(trainer: Any) -> Any:
    """Seq2SeqTrainer pads each batch's labels with the pad token, which then pass for targets."""
    return replaced(trainer, "_pad_tensors_to_max_len", lambda tensor, length: tensor)


def is_sharded_at_load(model: Any) -> bool:
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


@contextmanager
def as_sharded_at_load(trainer: Any) -> Iterator[None]:
    with (
        replaced(trainer, "is_distributed_loading_by_transformers", True),
        replaced(trainer, "_sync_replicated_trainable_parameters", lambda model: None),
    ):
        yield
