"""`hyperparameter_search`: each trial is the run that a script with its values would be."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_utils import HPSearchBackend, default_hp_space_optuna

from samestep.errors import InputError, raised_on_all_ranks
from samestep.transformers import compat
from samestep.transformers.settings import joined_communicator

_SIZES = {"batch_size", "batch_tokens"}
_LENGTHS = {"epochs", "steps", "num_train_epochs", "max_steps"}
_OF_THE_PLAN = {
    *_SIZES,
    *("epochs", "steps", "tail", "shuffle", "shuffle_buffer", "sampling_weights", "epoch_size"),
    *("mix", "norm_group"),
}
_LAYOUT = {
    *("per_device_train_batch_size", "gradient_accumulation_steps", "auto_find_batch_size"),
    *("per_device_eval_batch_size", "eval_accumulation_steps"),
    *("micro_batch", "micro_tokens", "packed"),
}
_FIXED = {
    "loss",
    "count",
    "lengths",
    "noise",
    "on_nonfinite",
    "audit",
    "accept",
    "resume_from",
    "config",
}
_ABSENT = object()


class Search:
    """The plan's keywords, as trials change them.

    A trial's values are all kept in the `TrainingArguments`, since Trainer's recipe for training
    with the best ones sets them there.
    """

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self._given = self._kept = dict(keywords)
        self._searched: set[str] = set()
        self._before: dict[str, Any] = {}
        """The arguments that the latest trial has changed."""

    def keywords(self, trainer: Any) -> dict[str, Any]:
        found = {name: getattr(trainer.args, name, None) for name in self._searched}
        return self._kept | {name: value for name, value in found.items() if value is not None}

    def begin(self, trainer: Any) -> None:
        """Trials start from the settings of now."""
        self._given, self._before = self.keywords(trainer), {}

    def begin_trial(self, trainer: Any, trial: Any) -> None:
        """Call before the model is made. Trainer would seed it with the last trial's seed."""
        is_optuna = trainer.hp_search_backend == HPSearchBackend.OPTUNA
        values = dict(trainer.hp_space(trial) if is_optuna else trial)
        _refuse_idle(values)
        args = trainer.args
        for name, value in self._before.items():
            delattr(args, name) if value is _ABSENT else setattr(args, name, value)
        # A value takes the place of whatever else says the same.
        replaced = {n for group in (_SIZES, _LENGTHS) if group & values.keys() for n in group}
        self._searched |= values.keys() & _OF_THE_PLAN
        changes = {
            name: getattr(TrainingArguments, name, None)
            for name in replaced
            if name in self._searched or name not in _OF_THE_PLAN
        }
        if "data_seed" in values or ("seed" in values and args.data_seed is None):
            replaced.add("seed")
        self._kept = {name: value for name, value in self._given.items() if name not in replaced}
        for name, value in values.items():
            if name in _OF_THE_PLAN:
                changes[name] = value
            elif hasattr(args, name):
                changes[name] = _like(getattr(args, name), value)
        self._before = {name: vars(args).get(name, _ABSENT) for name in changes}
        for name, value in changes.items():
            setattr(args, name, value)


@contextmanager
def in_trial(trainer: Any, trial: Any) -> Iterator[None]:
    """Wraps `train`, once the trial's values are set."""
    with ExitStack() as undo:
        if trial is not None and trainer.hp_search_backend is not None:
            undo.enter_context(compat.setting_up_trial(trainer, partial(_unknown, trainer.args)))
        if trial is not None and trainer.hp_search_backend == HPSearchBackend.OPTUNA:
            undo.enter_context(compat.around_each_report(trainer, partial(_report, trainer)))
        yield


def _unknown(args: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """What is left for Trainer, which only warns of it: `model_init` may have read it."""
    return {name: value for name, value in values.items() if not hasattr(args, name)}


def default_space(trial: Any) -> dict[str, Any]:
    """Trainer's own for optuna, with the step's size in the place of a micro-batch's."""
    renamed = {"per_device_train_batch_size": "batch_size"}

    class Renaming:
        def __getattr__(self, method: str) -> Any:
            suggest = getattr(trial, method)
            return lambda name, *more, **named: suggest(renamed.get(name, name), *more, **named)

    values = default_hp_space_optuna(Renaming())  # type: ignore[no-untyped-call,unused-ignore]
    return {renamed.get(name, name): value for name, value in values.items()}


class PrunedElsewhereError(Exception):
    """Rank 0 has given the trial up."""


def _report(trainer: Any, stock: Callable[..., None], *arguments: Any) -> None:
    """Only rank 0 has optuna's study, so it tells the others of a pruning. Every rank must call."""
    from optuna import TrialPruned

    pruned = None
    try:
        stock(*arguments)
    except TrialPruned as error:
        pruned = error
    if any(joined_communicator(trainer.args).exchange("a trial's report", pruned is not None)):
        if pruned is None:
            trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
        raise raised_on_all_ranks(pruned or PrunedElsewhereError())


def _refuse_idle(values: Mapping[str, Any]) -> None:
    if names := sorted(values.keys() & _LAYOUT):
        problem = (
            f"The search varies `{names[0]}`, which here only says how samples are cut into "
            "micro-batches, so its values would give one result and the best would be chance. "
            'Remove it from `hp_space`. To vary the size of a step, search over "batch_size" or '
            '"batch_tokens".'
        )
    elif names := sorted(values.keys() & _FIXED):
        problem = (
            f"The search varies `{names[0]}`, but a trial cannot change that keyword of the "
            "trainer. Remove it from `hp_space`, and make one search for each value."
        )
    elif len(names := sorted(values.keys() & _LENGTHS)) > 1:
        problem = (
            f"The search varies both `{names[0]}` and `{names[1]}`, but only one of them can say "
            "how long a trial is. Remove the other from `hp_space`."
        )
    else:
        return
    raise raised_on_all_ranks(InputError(problem))


def _like(old: Any, value: Any) -> Any:
    """Trainer's cast, except where it would make 0 of a `weight_decay` of 0.1."""
    if old is None or value is None:
        return value
    cast = type(old)(value)
    return value if isinstance(value, Real) and cast != value else cast
