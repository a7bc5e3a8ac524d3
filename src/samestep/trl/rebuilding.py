"""`model_init` for TRL's trainers, which prepare a model and read their config only as they start.

So each call of `train` makes the trainer again, around a new model and with the config of now.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from transformers import Trainer, TrainingArguments, set_seed
from trl.trainer.callbacks import SyncRefModelCallback

from samestep.errors import InputError

_OF_THE_SEARCH = ("model_init", "hp_search_backend", "hp_name", "_search")
_REPLACEABLE = (
    *("train_dataset", "eval_dataset", "data_collator", "compute_loss_func", "compute_metrics"),
    "preprocess_logits_for_metrics",
)


def new_model(model_init: Any, args: Any, trial: Any) -> Any:
    set_seed(getattr(args, "seed", TrainingArguments.seed))
    owner: Any = SimpleNamespace(model_init=model_init)
    return Trainer.call_model_init(owner, trial)


def by_name(
    start: Callable[..., None], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The arguments of `start`. None if some have no name, as for a class's `*args`."""
    parameters = inspect.signature(start).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(positional) > len(names):
        return None
    return dict(zip(names, positional, strict=False), **keywords)


class Recipe:
    """What a trainer was made with. It does not hold on to the model."""

    def __init__(self, keywords: Mapping[str, Any] | None) -> None:
        self._keywords = keywords and {n: v for n, v in keywords.items() if n != "model"}
        self._made: dict[str, Any] = {}

    def note_made(self, trainer: Any) -> None:
        self._made = {name: getattr(trainer, name) for name in _REPLACEABLE}

    def make_again(self, trainer: Any, start: Callable[..., None], trial: Any) -> None:
        """`start` is the `__init__` to run. What the user has replaced since then stays."""
        if self._keywords is None:
            raise InputError("With `model_init`, pass the trainer's other arguments by name.")
        kept = {name: getattr(trainer, name) for name in _OF_THE_SEARCH}
        now = {name: getattr(trainer, name) for name in _REPLACEABLE}
        kept |= {name: value for name, value in now.items() if value is not self._made[name]}
        callbacks = [c for c in trainer.callback_handler.callbacks if not _is_of_reference(c)]
        trainer.model = trainer.model_wrapped = trainer.optimizer = trainer.lr_scheduler = None
        keywords = {**self._keywords, "args": trainer.args}
        if getattr(trainer.args, "sync_ref_model", False):  # The next trial needs it as it was.
            keywords["ref_model"] = copy.deepcopy(keywords.get("ref_model"))
        start(trainer, model=new_model(trainer.model_init, trainer.args, trial), **keywords)
        self.note_made(trainer)
        vars(trainer).update(kept, _recipe=self)
        handler = trainer.callback_handler
        handler.callbacks = callbacks + list(filter(_is_of_reference, handler.callbacks))


def _is_of_reference(callback: Any) -> bool:
    return isinstance(callback, SyncRefModelCallback)
