"""transformers' own models, tiny and randomly initialised, with no `count`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from samestep import Plan, SamestepError
from samestep.transformers import SameStepTrainer
from tests.reference import assert_close, sentences
from tests.tagging import steps_of
from tests.transformers_adapter.support import arguments, logged, quiet

TEXTS = [words.tolist() for words, _ in sentences(19)]
SIZES = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# transformers computes the loss in float32, whatever the model's type.
TOLERANCE = 2e-6
pytestmark = pytest.mark.filterwarnings("ignore:`per_device_train_batch_size")


def collate(samples):
    words = pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], True)
    labels = words.masked_fill(words == 0, -100)
    return {"input_ids": words, "attention_mask": (words != 0).long(), "labels": labels}


def make_model(name, dropout=0.0):
    torch.manual_seed(0)
    if name == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **rates))
    elif name == "bart":
        config = transformers.BartConfig(
            vocab_size=11, d_model=8, decoder_layers=1, decoder_attention_heads=2, dropout=0.0
        )
        model = transformers.BartForCausalLM(config)
    elif name == "bert":
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, **rates))
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    if name == "lora":
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model.double()


def whole_loss(model, indices, shift):
    batch = collate([{"input_ids": TEXTS[index]} for index in indices])
    labels, logits = batch.pop("labels"), model(**batch).logits
    return F.cross_entropy(logits[:, : logits.shape[1] - shift].mT, labels[:, shift:])


def whole_batch_loop(name, shift):
    model = make_model(name)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for indices in steps_of(Plan(len(TEXTS), batch_size=8, epochs=2, seed=42)):
        optimizer.zero_grad()
        loss = whole_loss(model, indices, shift)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses, whole_loss(model, range(len(TEXTS)), shift).item()


def make_trainer(folder, model, args=None, kind=list, **keywords):
    data = kind([{"input_ids": words, "unused": "text"} for words in TEXTS])
    args = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"} | (args or {})
    trainer = SameStepTrainer(
        model, arguments(folder, **args), collate, data, data, batch_size=8, **keywords
    )
    return quiet(trainer)


def train(folder, name, args=None, resume=None, **keywords):
    trainer = make_trainer(folder, make_model(name), args, **keywords)
    trainer.train(resume)
    return trainer.model.state_dict(), logged(trainer, "loss"), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("name", "shift", "processes"),
    [("llama", 1, 3), ("gpt2", 1, 2), ("bart", 0, 1), ("bert", 0, 2)],
)
def test_a_language_model_needs_no_count(ranks, tmp_path, name, shift, processes):
    expected = whole_batch_loop(name, shift)
    for run in ranks(processes, train, tmp_path, name):
        assert_close(run, expected, TOLERANCE)


def test_lora_on_a_datasets_dataset_resumes_on_another_layout(ranks, tmp_path):
    from datasets import Dataset

    expected = whole_batch_loop("lora", 1)
    args = {"save_strategy": "steps", "save_steps": 2}
    options = {"kind": Dataset.from_list, "lengths": list(map(len, TEXTS)), "micro_tokens": 24}
    for run in ranks(2, train, tmp_path, "lora", args, **options):
        assert_close(run, expected, TOLERANCE)
    resumed = train(tmp_path, "lora", None, str(tmp_path / "checkpoint-2"), **options)
    assert_close(resumed, expected, TOLERANCE)


def test_a_resume_repeats_dropout(tmp_path):
    first = make_trainer(tmp_path, make_model("gpt2", 0.3), {"save_strategy": "epoch"})
    first.train()
    second = make_trainer(tmp_path, make_model("gpt2", 0.3))
    second.train(str(tmp_path / "checkpoint-3"))
    assert_close(second.model.state_dict(), first.model.state_dict(), 0)


def test_label_smoothing_and_checkpointing_ignore_the_cut(tmp_path):
    args = {"label_smoothing_factor": 0.1, "activation_checkpointing": True}
    whole = train(tmp_path, "llama", args, micro_batch=8)
    assert_close(train(tmp_path, "llama", args, micro_batch=1), whole, TOLERANCE)


def test_bf16_trains_under_autocast(tmp_path):
    trainer = make_trainer(tmp_path, make_model("llama").float(), {"bf16": True})
    trainer.train()
    _, losses, _ = whole_batch_loop("llama", 1)
    assert logged(trainer, "loss") == pytest.approx(losses, abs=1e-2)
    assert logged(trainer, "loss") != pytest.approx(losses, abs=TOLERANCE)


def test_a_custom_loss_of_a_language_model_needs_its_count(tmp_path):
    class Custom(SameStepTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).logits[:, 0].square().mean()

    data = [{"input_ids": words} for words in TEXTS]
    trainer = Custom(
        make_model("llama"), arguments(tmp_path, max_steps=1), collate, data, batch_size=8
    )
    with pytest.raises(SamestepError, match=r"wrong count .`compute_loss`"):
        trainer.train()


def tokens_seen(folder, mode, **keywords):
    args = {"include_num_input_tokens_seen": mode}
    trainer = make_trainer(folder, make_model("llama"), args, **keywords)
    trainer.train()
    per_token = 6 * trainer.model.num_parameters(exclude_embeddings=True)
    return trainer.state.num_input_tokens_seen, trainer.state.total_flos / per_token


def test_tokens_and_operations_are_counted_and_lengths_save_padding(ranks, tmp_path):
    real = 2 * sum(map(len, TEXTS))
    assert ranks(2, tokens_seen, tmp_path, "non_padding", micro_batch=1) == [(real, real)] * 2
    padded, operations = tokens_seen(tmp_path, "all")
    assert padded == operations
    assert real <= tokens_seen(tmp_path, "all", lengths=list(map(len, TEXTS)))[0] < padded


def test_a_seq2seq_trainer_can_be_mixed_in(tmp_path):
    class Both(SameStepTrainer, transformers.Seq2SeqTrainer):
        pass

    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=11, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    data = [{"input_ids": words} for words in TEXTS]
    expected = copy.deepcopy(model)(**collate(data)).loss.item()
    args = transformers.Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, predict_with_generate=True, generation_max_length=3, report_to=[]
    )
    output = Both(model, args, collate, batch_size=8).predict(data)
    assert output.predictions.shape[0] == len(TEXTS)
    assert output.predictions.dtype.kind == "i"
    assert output.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)
