"""Against TRL's own trainer on one process, with each step as one batch."""

import pytest

from tests.trl_adapter.support import assert_same, train, trainer_of

LORA = ("LoraConfig", {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False})
EXPERTS = {"family": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}
PACKING = {"packing": True, "max_length": 20}
FLAT = {"padding_free": True, "max_length": None}
CASES = {
    "text": ({"gradient_checkpointing": True}, 3),
    "prompt and completion": ({"form": "completion", "max_length": 8}, 2),
    "conversations": ({"form": "messages", "loss_type": "dft"}, 1),
    "assistant only": ({"form": "messages", "assistant_only_loss": True}, 3),
    "LoRA": ({"form": "completion", "peft": LORA, "gradient_checkpointing": True}, 2),
    "prompt tuning": ({"peft": ("PromptTuningConfig", {"num_virtual_tokens": 3})}, 1),
    "packing": (PACKING, 2),
    "wrapped packing": (PACKING | {"packing_strategy": "wrapped"}, 1),
    "padding-free": (FLAT | {"pad_to_multiple_of": 8}, 2),
    "padding-free packing": (PACKING | {"padding_free": True, "form": "completion"}, 3),
    "label smoothing": ({"label_smoothing_factor": 0.1}, 1),
    "experts": ({"model": EXPERTS, "form": "completion"}, 3),
    "padding-free experts": (FLAT | {"model": EXPERTS}, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_weights_logs_and_evaluation_are_those_of_whole_batches(ranks, tmp_path, name):
    case, processes = CASES[name]
    [expected] = ranks(1, train, tmp_path / "stock", "SFT", case)
    assert {"entropy", "mean_token_accuracy", "num_tokens"} < expected[1][0].keys()
    for run in ranks(processes, train, tmp_path / "ours", "SFT", case, 2):
        assert_same(run, expected)


@pytest.mark.parametrize("case", [{}, FLAT, PACKING])
def test_dropout_is_the_same_on_any_layout(ranks, tmp_path, case):
    case = case | {"peft": (LORA[0], LORA[1] | {"lora_dropout": 0.3})}
    [expected] = ranks(1, train, tmp_path / "whole", "SFT", case, 7)
    for run in ranks(2, train, tmp_path / "cut", "SFT", case, 2):
        assert_same(run, expected)


def test_a_resume_on_another_layout_keeps_the_metrics_that_were_not_yet_logged(ranks, tmp_path):
    case = {"save_strategy": "steps", "save_steps": 1, "logging_steps": 3}
    [expected] = ranks(1, train, tmp_path / "stock", "SFT", case)
    ranks(2, train, tmp_path / "first", "SFT", case | {"gradient_accumulation_steps": 4}, 2)
    checkpoint = str(tmp_path / "first" / "checkpoint-2")
    for weights, logs in ranks(3, train, tmp_path / "later", "SFT", case, 1, resume=checkpoint):
        assert_same((weights, logs[:-1]), (expected[0], expected[1][:-1]))


class Measuring:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        mode = "train" if self.model.training else "eval"
        lengths = self.accelerator.gather_for_metrics(inputs["attention_mask"].sum(1))
        self._metrics[mode]["median length"].append(lengths.float().median().item())
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs["input_ids"][:, 0] = 2
        return super().training_step(model, inputs, num_items_in_batch)


def test_a_subclass_adds_a_metric_and_changes_its_inputs(ranks, tmp_path):
    [expected] = ranks(1, train, tmp_path / "stock", "SFT", {}, mixin=Measuring)
    for run in ranks(2, train, tmp_path / "ours", "SFT", {}, 2, mixin=Measuring):
        assert_same(run, expected)


def widest_call(folder):
    trainer = trainer_of(folder, "SFT", {"eval_strategy": "no"}, 8, micro_tokens=45, audit=False)
    sizes = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: sizes.append(inputs[0].numel())
    )
    trainer.train()
    return max(sizes)


def test_finding_how_metrics_combine_keeps_to_the_limit(ranks, tmp_path):
    assert ranks(1, widest_call, tmp_path)[0] <= 1.1 * 45
