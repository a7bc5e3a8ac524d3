"""The examples' quick forms: made-up data in the real format, and tiny untrained models."""

import contextlib
import io
import json
import random
import re

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import samestep as ss
from examples import finetune_gpt2, pos_tagger, retrieval

TOPICS = 8
WORDS = ["[PAD]", "[UNK]", "[END]", "Question", "Answer", ":", "what", "is", "it", "very"]
WORDS += [f"{kind}{topic}" for kind in ("ill", "cure") for topic in range(TOPICS)]


def write_data(folder, make_row, train, test):
    rng = random.Random(0)
    for name, size in {"train": train, "test": test}.items():
        rows = [json.dumps(make_row(index, rng)) + "\n" for index in range(size)]
        (folder / f"{name}.jsonl").write_text("".join(rows))


def make_pair(index, rng):
    topic, filler = index % TOPICS, "very " * rng.randrange(4)
    return {"question": f"what is ill{topic}", "answer": f"it is {filler}cure{topic}"}


def make_sentence(index, rng):
    # Only the word before it tells whether "run" is a noun or a verb.
    phrases = [[("the", "DET"), ("run", "NOUN")], [("We", "PRON"), ("run", "VERB")]]
    tagged = [word for phrase in rng.choices(phrases, k=rng.randint(1, 6)) for word in phrase]
    return {"words": [word for word, _ in tagged], "upos": [tag for _, tag in tagged]}


def write_model(folder, kind, config):
    torch.manual_seed(0)
    kind.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", eos_token="[END]"
    )
    tokenizer.save_pretrained(folder)


def answer_loss(model, path):
    """transformers' own loss, on one unpadded pair at a time."""
    total = count = 0
    for pair in map(json.loads, path.read_text().splitlines()):
        answer = [*pair["answer"].split(), "[END]"]
        words = ["Question", ":", *pair["question"].split(), "Answer", ":", *answer]
        tokens = torch.tensor([[WORDS.index(word) for word in words]])
        labels = tokens.clone()
        labels[:, : -len(answer)] = -100
        total += model(tokens, labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


def test_finetune_gpt2_resumes_on_one_process_and_generates(tmp_path, ranks, capsys):
    write_data(tmp_path, make_pair, train=48, test=TOPICS)
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=2
    )
    write_model(tmp_path / "model", transformers.AutoModelForCausalLM, config)
    argv = [str(tmp_path), f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'run'}"]
    argv += ["--lr=0.02", "--batch-tokens=96", "--micro-tokens=32", "--test-every=1"]
    ranks(2, finetune_gpt2.main, [*argv, "--steps=4"])
    finetune_gpt2.main([*argv, "--steps=20", "--save-every=20"])

    printed, progress = capsys.readouterr()
    assert "after step 4 of 20" in progress
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", printed).groups())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert before == pytest.approx(answer_loss(model, tmp_path / "test.jsonl"), abs=1e-4)
    ss.load_weights(model, tmp_path / "run")
    assert after == pytest.approx(answer_loss(model, tmp_path / "test.jsonl"), abs=1e-4)
    assert after < before / 2
    assert "Answer : it is" in printed


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_trl_medquad_learns(tmp_path, capsys, method):
    from examples import trl_medquad

    write_data(tmp_path, make_pair, train=44, test=TOPICS)
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=2
    )
    write_model(tmp_path / "model", transformers.AutoModelForCausalLM, config)
    argv = [method, str(tmp_path), f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'run'}"]
    trl_medquad.main([*argv, "--lr=0.02", "--test-every=1"])

    found = re.search(r"eval_loss: (\S+) before, (\S+) after", capsys.readouterr().out)
    before, after = map(float, found.groups())
    assert after < 0.8 * before


def test_pos_tagger_has_the_same_bits_on_one_and_three_processes(tmp_path, ranks):
    write_data(tmp_path, make_sentence, train=60, test=11)

    main = pos_tagger.main  # Only this goes to the ranks, which then need no transformers.

    def printed(epochs):
        options = [f"--epochs={epochs}", "--batch-tokens=80", "--micro-tokens=16"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([str(tmp_path), *options])
        return output.getvalue()

    alone = printed(2)
    assert "test accuracy: 100.00%" in alone
    assert ranks(3, printed, 2) == [alone, "", ""]
    digest = re.search(r"SHA-256: (\w{64})", alone).group(1)
    assert digest not in printed(1)


def test_retrieval_improves(tmp_path, capsys):
    write_data(tmp_path, make_pair, train=48, test=TOPICS)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    write_model(tmp_path / "model", transformers.AutoModel, config)
    options = ["--lr=0.01", "--steps=20", "--batch-size=12", "--micro-batch=5"]
    retrieval.main([str(tmp_path), f"--model={tmp_path / 'model'}", *options])

    before, after = map(float, re.findall(r"MRR (\S+)", capsys.readouterr().out))
    assert before < 0.6
    assert after > 0.9
