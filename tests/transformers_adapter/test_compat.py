"""The private names that the trainer uses or overrides, against the installed libraries."""

import inspect
import re

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from transformers import Seq2SeqTrainer, Trainer

from samestep.transformers import SameStepTrainer, compat

OVERRIDDEN = {
    "_clip_grad_norm",
    "_evaluate",
    "_get_grad_norm",
    "_get_num_items_in_batch",
    "_init_training_state",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_maybe_log_save_evaluate",
    "_run_epoch",
    "_save",
    "_save_optimizer_and_scheduler",
    "_track_num_input_tokens",
}


def test_each_name_in_compat_is_the_frameworks():
    kinds = (Trainer, Seq2SeqTrainer, Accelerator, AcceleratedOptimizer)
    source = "".join(inspect.getsource(inspect.getmodule(kind)) for kind in kinds)
    used = set(re.findall(r'[."](_[a-z]\w*)', inspect.getsource(compat)))
    assert len(used) > 5
    assert used <= set(re.findall(r"self\.(_\w+)", source))


def test_the_overridden_methods_are_those_meant():
    ours = SameStepTrainer.__mro__[: SameStepTrainer.__mro__.index(Trainer)]
    shared = {name for kind in ours for name in vars(kind)} & vars(Trainer).keys()
    assert {name for name in shared if re.match("_[a-z]", name)} == OVERRIDDEN


def test_an_epoch_is_run_and_ended_with_the_expected_arguments():
    names = ["model", "trial", "epoch", "ignore_keys_for_eval", "start_time"]
    ending = list(inspect.signature(Trainer._maybe_log_save_evaluate).parameters)
    assert ending[1:] == ["tr_loss", "grad_norm", *names, "learning_rate"]
    assert set(names) <= inspect.signature(Trainer._run_epoch).parameters.keys()
