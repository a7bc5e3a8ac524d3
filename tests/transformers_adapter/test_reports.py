"""What `compute_metrics`, a model card and a tracker are given does not follow the cut."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback

from samestep.transformers import SameStepTrainer
from tests import reference
from tests.transformers_adapter.support import arguments, records, tagging_trainer

TEXTS = [torch.arange(3, 3 + length) for length in (2, 5, 3, 1, 4, 5, 2)]
DATA = [{"input_ids": a, "labels": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
SMALL = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 9, "initializer_range": 1.0}


class Both(SameStepTrainer, Seq2SeqTrainer):
    pass


def collator(side):
    def collate(samples):
        words = pad_sequence([each["input_ids"] for each in samples], True, 0, side)
        labels = [each["labels"] for each in samples]
        labels = pad_sequence(labels, True, -100, side) if labels[0].ndim else torch.stack(labels)
        return {"input_ids": words, "attention_mask": (words != 0).long(), "labels": labels}

    return collate


def table(rows, fill, width=0):
    padded = pad_sequence(rows, True, fill)
    return torch.nn.functional.pad(padded, (0, max(0, width - padded.shape[1])), value=fill).numpy()


def given(folder, model, data, rows, side="right", generates=False):
    seen, args = [], {"per_device_eval_batch_size": rows, "include_for_metrics": ["inputs"]}
    kind, made = SameStepTrainer, arguments(folder, **args)
    if generates:
        args |= {"predict_with_generate": True, "use_cpu": True, "report_to": []}
        kind, made = Both, Seq2SeqTrainingArguments(folder, disable_tqdm=True, **args)
    trainer = kind(model, made, collator(side), compute_metrics=lambda p: seen.append(p) or {})
    trainer.predict(data)
    return seen[0]


@pytest.mark.parametrize("rows", [1, 3, 7])
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_generated_tokens_are_each_samples_own(tmp_path, family, rows):
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes)
        model, data, side = transformers.T5ForConditionalGeneration(config), DATA, "right"
    else:
        model, side = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)), "left"
        data = [{"input_ids": words, "labels": words} for words in TEXTS]
    model.eval().generation_config.max_new_tokens = 4
    alone = [model.generate(each["input_ids"][None])[0] for each in data]
    seen = given(tmp_path, model, data, rows, side, generates=True)
    assert np.array_equal(seen.predictions, table(alone, 0, 20))
    assert np.array_equal(seen.label_ids, table([each["labels"] for each in data], -100, 20))
    assert np.array_equal(seen.inputs, table(TEXTS, -100))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("rows", [1, 3, 7])
def test_logits_are_each_samples_own(tmp_path, rows, side):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    alone = [model(words[None]).logits[0].detach() for words in TEXTS]
    seen = given(tmp_path, model, [{"input_ids": w, "labels": w} for w in TEXTS], rows, side)
    np.testing.assert_allclose(seen.predictions, pad_sequence(alone, True, -100), atol=1e-3)
    assert np.array_equal(seen.label_ids, table(TEXTS, -100))


def test_as_many_classes_as_tokens_are_not_taken_for_padding(tmp_path):
    config = transformers.LlamaConfig(**SMALL, num_labels=5)
    model = transformers.LlamaForSequenceClassification(config).eval()
    data = [{"input_ids": words, "labels": torch.tensor(1)} for words in TEXTS]
    alone = torch.cat([model(words[None]).logits for words in TEXTS]).detach()
    np.testing.assert_allclose(given(tmp_path, model, data, 7).predictions, alone, atol=1e-3)


def test_the_losses_are_each_samples_own(tmp_path):
    data, seen = reference.sentences(3, seed=1), []
    args = {"include_for_metrics": ["loss"]}
    trainer = tagging_trainer(tmp_path, data, args, compute_metrics=lambda p: seen.append(p) or {})
    trainer.predict(records(data))
    expected = [reference.whole_loss(reference.tagger(), [each]).item() for each in data]
    assert seen[0].losses.tolist() == pytest.approx(expected, nan_ok=True)


class Tracker(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.config = args.to_dict()


@pytest.mark.parametrize(
    ("keywords", "name"),
    [({}, "size"), ({"batch_size": None, "batch_tokens": 12, "lengths": [3] * 9}, "tokens")],
)
def test_the_card_and_trackers_name_the_steps_size(tmp_path, keywords, name):
    tracker, data = Tracker(), reference.sentences(9, seed=1)
    args = {"num_train_epochs": 3.0}
    trainer = tagging_trainer(tmp_path, data, args, callbacks=[tracker], epochs=1, **keywords)
    trainer.model.config = transformers.PretrainedConfig()
    trainer.train()
    trainer.create_model_card()
    lines = (tmp_path / "README.md").read_text().splitlines()
    sizes = [line for line in lines if "train_batch" in line]
    assert sizes == [f"- train_batch_{name}: 12", f"- total_train_batch_{name}: 12"]
    assert "- num_epochs: 1" in lines
    assert tracker.config[f"total_train_batch_{name}"] == 12
    assert "to_dict" not in vars(trainer.args)
