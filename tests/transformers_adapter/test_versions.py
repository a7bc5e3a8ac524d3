"""Changes the real Trainer as a later release might, and expects an error with its version."""

import re
from types import CodeType, FunctionType

import accelerate
import pytest
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers import Trainer, TrainingArguments

import samestep as ss
from samestep.transformers import SameStepTrainer, versions

NAMED = re.escape(f"cannot work with transformers {transformers.__version__}: ")
PRIVATE = sorted(
    name for name in vars(SameStepTrainer).keys() & dir(Trainer) if re.match("_[a-z]", name)
)


@pytest.fixture
def make(tmp_path):
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    return lambda: SameStepTrainer(nn.Linear(1, 1), arguments, batch_size=2)


def renamed(code, old, new):
    return code.replace(
        co_names=tuple(new if name == old else name for name in code.co_names),
        co_varnames=tuple(new if name == old else name for name in code.co_varnames),
        co_consts=tuple(
            renamed(each, old, new) if isinstance(each, CodeType) else each
            for each in code.co_consts
        ),
    )


def rename_uses(patch, kind, old, new):
    for method in list(vars(kind).values()):
        method = getattr(method, "fget", method)
        if isinstance(method, FunctionType):
            patch.setattr(method, "__code__", renamed(method.__code__, old, new))


@pytest.mark.parametrize("hook", [*PRIVATE, "_prepare_inputs", "_save_checkpoint"])
def test_a_hook_that_is_gone(make, monkeypatch, hook):
    monkeypatch.delattr(Trainer, hook)
    with pytest.raises(ss.SamestepError, match=f"{NAMED}`Trainer` has no `{hook}`"):
        make()


@pytest.mark.parametrize("hook", [*PRIVATE, "training_step", "get_batch_samples"])
def test_a_hook_that_is_renamed_with_the_old_name_kept_as_an_alias(make, monkeypatch, hook):
    monkeypatch.setattr(Trainer, f"{hook}_2", vars(Trainer)[hook], raising=False)
    rename_uses(monkeypatch, Trainer, hook, f"{hook}_2")
    with pytest.raises(ss.SamestepError, match=f"{NAMED}.* does not use `{hook}`"):
        make()


@pytest.mark.parametrize(
    ("name", "fact"),
    [
        ("_globalstep_last_logged", "does not use `_globalstep_last_logged`"),
        ("skip_scheduler", "`Trainer._evaluate` takes other arguments"),
    ],
)
def test_a_renamed_attribute_or_parameter(make, monkeypatch, name, fact):
    rename_uses(monkeypatch, Trainer, name, "other")
    with pytest.raises(ss.SamestepError, match=f"{NAMED}.*{fact}"):
        make()


def test_a_change_in_accelerate_names_its_version(make, monkeypatch):
    rename_uses(monkeypatch, AcceleratedOptimizer, "_is_overflow", "other")
    with pytest.raises(ss.SamestepError, match=f"accelerate {accelerate.__version__}: .*_is_over"):
        make()


def test_a_trainer_that_would_wrap_a_sharded_model_is_refused_for_one(monkeypatch):
    rename_uses(monkeypatch, Trainer, "is_distributed_loading_by_transformers", "other")
    versions.require_known_trainer()
    with pytest.raises(ss.SamestepError, match=f"{NAMED}.*already sharded"):
        versions.require_room_for_shards()


def test_another_librarys_wrappers_raise_no_alarm(make, monkeypatch):
    def wrapped(method):
        return lambda *args, **kwargs: method(*args, **kwargs)

    for name in ("train", "_run_epoch", "_evaluate", "training_step"):
        monkeypatch.setattr(Trainer, name, wrapped(vars(Trainer)[name]))
    assert make().model is not None
