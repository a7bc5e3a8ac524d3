"""The examples' quick forms: made-up data in the real format, and tiny untrained models."""

import contextlib
import io
import json
import random
import re

import pytest
import torch
import transformers
from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers

import samestep as ss
from examples import finetune_gpt2, pos_tagger, retrieval
from samestep.cli import commands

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


def test_lora_stops_early_branches_and_is_compared(tmp_path, ranks, capsys):
    from examples import lora

    rng = random.Random(0)
    for name, size in {"train": 44, "test": 16}.items():
        # A third of the labels are wrong, so that the model overfits.
        topics = [(n % TOPICS, rng.choice([n, n, rng.randrange(99)]) % TOPICS) for n in range(size)]
        lines = [f"{'very ' * rng.randrange(4)}ill{a},c{b}\n" for a, b in topics]
        (tmp_path / f"{name}.csv").write_text("text,category\n" + "".join(lines))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    write_model(tmp_path / "model", transformers.AutoModel, config)

    def options(name, *more):
        common = ["--val-size=20", "--val-every=4", "--patience=8", "--batch-size=10", "--lr=0.05"]
        places = [str(tmp_path), f"--model={tmp_path / 'model'}", f"--directory={tmp_path / name}"]
        return [*places, *common, "--cool=4", *more]

    def rows(name):
        return [*map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())]

    lora.main(options("a"))
    first, *_, last = log = rows("a")
    scores = sorted((row["val/loss"], row["step"]) for row in log[1:] if "val/loss" in row)
    best = scores[0][1]
    kept = [(each.value, each.step) for each in ss.checkpoints(tmp_path / "a") if each.name]
    assert sorted(kept) == scores[:2]
    assert (first["step"], last["step"], last["tested_step"]) == (0, best + 8, best)
    assert f"step {best}: test loss {last['test/loss']:.4f}" in capsys.readouterr().out
    lora.main(options("a"))
    assert rows("a") == log

    lora.main(options("cooled", f"--resume-from={tmp_path / 'a/checkpoints/best'}", "--warm-up=1"))
    cooled = rows("cooled")
    assert cooled[: best + 1] == log[: best + 1]
    rates = [row["train/lr"] for row in cooled[best + 1 :]]
    assert rates == pytest.approx([0.05, 0.0375, 0.025, 0.0125])

    ranks(2, lora.main, options("twin", "--micro-batch=3"))
    lora.main(options("other", "--seed=1"))
    same, other = (
        CliRunner().invoke(commands.main, ["compare", str(tmp_path / "a"), str(tmp_path / name)])
        for name in ("twin", "other")
    )
    assert (same.exit_code, other.exit_code) == (0, 1), same.output + other.output
    assert "seed" in other.output
    assert "no more than rounding" not in other.output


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
