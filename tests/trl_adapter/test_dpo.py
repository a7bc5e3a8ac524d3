"""Against TRL's own trainer on one process, with each step as one batch."""

import inspect

import pytest
import trl

from samestep.trl import compat
from tests.reference import assert_close
from tests.trl_adapter.support import assert_same, train, trainer_of
from tests.trl_adapter.test_sft import EXPERTS, LORA

SOURCE = inspect.getsource(trl.DPOTrainer)
PAIR_LOSSES = [kind for kind in sorted(compat.PAIR_LOSSES) if f'"{kind}"' in SOURCE]
WEIGHS = "per_sequence_loss *=" not in SOURCE  # Before 1.20, TRL fails on its own weighting.
EVERY_PAIR_LOSS = {"loss_type": PAIR_LOSSES, "label_smoothing": 0.1, "beta": 0.5}
TWO = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.7]}
CASES = {
    "sigmoid": ({"gradient_checkpointing": True, "max_length": 12}, 3),
    "every loss of a pair": (EVERY_PAIR_LOSS | {"use_weighting": WEIGHS, "form": "chat pairs"}, 2),
    "rows grouped by length": (TWO | {"form": "unequal pairs", "pad_to_multiple_of": 4}, 2),
    "sft": ({"loss_type": ["sft"]}, 1),
    "two denominators": (TWO | {"ld_alpha": 0.5, "f_divergence_type": "js_divergence"}, 3),
    "weighted sft": (TWO | {"use_weighting": True}, 2),
    "aot": ({"loss_type": ["aot", "sft"], "ld_alpha": 0.5, "pad_to_multiple_of": 8}, 3),
    "unpaired aot": ({"loss_type": ["aot_unpaired"], "precompute_ref_log_probs": True}, 1),
    "precomputed": (TWO | {"precompute_ref_log_probs": True}, 2),
    "LoRA": ({"peft": LORA, "gradient_checkpointing": True}, 2),
    "experts": (TWO | {"model": EXPERTS}, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_weights_logs_and_evaluation_are_those_of_whole_batches(ranks, tmp_path, name):
    if name == "weighted sft" and not WEIGHS:
        pytest.skip("this version of TRL fails on it itself")
    case, processes = CASES[name]
    [expected] = ranks(1, train, tmp_path / "stock", "DPO", case)
    assert {"rewards/margins", "logits/rejected", "entropy"} < expected[1][0].keys()
    for run in ranks(processes, train, tmp_path / "ours", "DPO", case, 2):
        assert_same(run, expected)


def test_predictions_come_pair_by_pair(ranks, tmp_path):
    def predictions(rows, case):
        found = trainer_of(tmp_path, "DPO", case, rows, compute_metrics=lambda _: {})
        return found.predict(found.eval_dataset).predictions

    [expected] = ranks(1, predictions, None, {"per_device_eval_batch_size": 1})
    for found in ranks(2, predictions, 3, {}):
        assert len(found) == 10
        assert_close(found[: len(expected)], expected, 2e-5)  # Trainer drops the later half.


def test_dropout_is_the_same_on_any_layout(ranks, tmp_path):
    case = {"disable_dropout": False, "peft": (LORA[0], LORA[1] | {"lora_dropout": 0.3})}
    [expected] = ranks(1, train, tmp_path / "whole", "DPO", case, 7)
    for run in ranks(2, train, tmp_path / "cut", "DPO", case, 2):
        assert_same(run, expected)


def test_a_resume_on_another_layout_keeps_a_reference_that_has_moved(ranks, tmp_path):
    case = TWO | {"save_strategy": "steps", "save_steps": 1, "logging_steps": 3}
    case |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
    [expected] = ranks(1, train, tmp_path / "stock", "DPO", case)
    ranks(2, train, tmp_path / "first", "DPO", case, 2)
    checkpoint = str(tmp_path / "first" / "checkpoint-2")
    for weights, logs in ranks(3, train, tmp_path / "later", "DPO", case, 1, resume=checkpoint):
        assert_same((weights, logs[:-1]), (expected[0], expected[1][:-1]))
