"""`config=` is stored and compared, without the layout and without secrets."""

import dataclasses
import enum
import json
import math
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.errors import CheckpointError, InputError


class Size(enum.Enum):
    SMALL = "small"


@dataclasses.dataclass
class Adapter:
    rank: int = 4
    targets: frozenset = frozenset({"q", "v", "k"})


def scaling(factor):
    def scale(x):
        return factor * x

    return scale


def set_later(value):
    (adapter := Adapter()).name = value
    return adapter


def train(directory, config, steps=2, **options):
    plan = ss.Plan(4, batch_size=2, steps=steps)
    options |= {"directory": directory, "config": config, "progress": False}
    with ss.Run(plan, [0] * 4, **options) as run:
        return [step.number for step in run]


def stored(directory):
    manifest = directory / "checkpoints" / "step-00000002" / "manifest.json"
    return json.loads(manifest.read_text())["config"]


def test_options_as_scripts_hold_them_are_stored_as_json_and_resume(tmp_path):
    def options(micro_batch):
        return Namespace(
            lora=Adapter(), size=Size.SMALL, data=Path("data/a"), betas=(0.9, np.float64(0.95)),
            limit=math.nan, dtype=torch.bfloat16, act=torch.nn.GELU, weights=torch.tensor([1, 2]),
            eos_token="</s>", hf_token=f"secret{micro_batch}", wandb={"api_key": "secret"},
            loader={"num_workers": micro_batch}, micro_batch=micro_batch, out=str(tmp_path),
        )  # fmt: skip

    train(tmp_path, options(1))
    assert stored(tmp_path) == {
        "lora.rank": 4, "lora.targets": ["k", "q", "v"], "size": "small", "data": "data/a",
        "betas": [0.9, 0.95], "limit": "nan", "dtype": "torch.bfloat16", "act": "GELU",
        "weights": [1, 2], "eos_token": "</s>",
    }  # fmt: skip
    assert not any(b"secret" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    assert train(tmp_path, options(2), steps=3) == [3]


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lora": Adapter(8)}, "`lora.rank` was 4, now 8"),
        ({"lora": Adapter(), "noise": 0.1}, "`noise` was absent, now 0.1"),
        ({"lora": {"rank": 4}}, "`lora.targets` was .*, now absent"),
        (None, "had a `config`, and now has none"),
    ],
)
def test_a_difference_stops_the_resume_and_names_the_key(tmp_path, config, message, steps):
    train(tmp_path, {"lora": Adapter()})
    with pytest.raises(CheckpointError, match=message):
        train(tmp_path, config, steps)


def test_a_run_that_had_no_config_takes_one(tmp_path):
    train(tmp_path, None, steps=1)
    assert train(tmp_path, Adapter()) == [2]
    assert stored(tmp_path)["rank"] == 4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("a.yaml", "`config` is a str"),
        ({"a": {"tokenizer": object()}}, "`a.tokenizer` in `config` is a object"),
        ({"act": lambda x: x}, "`act` in `config` is <lambda>, whose name"),
        ({"act": scaling(2)}, "`act` in `config` is scaling.<locals>.scale, whose name"),
        ({"act": torch.nn.Dropout(0.1).forward}, "is Dropout.forward, whose name"),
        ({"net": torch.nn.Linear(1, 1)}, "`net` in `config` is a Linear"),
        ({"a.b": 1, "a": {"b": 2}}, "two values for `a.b`"),
    ],
)
def test_what_cannot_be_compared_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        train(None, config)


def test_ranks_must_agree(ranks):
    for error in ranks.errors(2, lambda: train(None, {"seed": torch.distributed.get_rank()})):
        assert "the config's `seed`" in str(error)


def test_a_key_is_left_out_by_a_branch(tmp_path):
    train(tmp_path / "a", {"rate": 1, "host": "one"})
    with pytest.raises(CheckpointError, match=r"`resume_from=`.*leave it out of `config`"):
        train(tmp_path / "a", {"rate": 1, "host": "two"}, steps=3)
    for steps in (3, 4):
        assert train(tmp_path / "b", {"rate": 1}, steps, resume_from=tmp_path / "a") == [steps]


EXPERIMENTS = {
    "a dataset's folder": lambda name: {"data": {"directory": f"data/{name}"}},
    "a source's folder": lambda name: {"sources": [{"directory": f"data/{name}"}]},
    "what an earlier stage wrote": lambda name: {"output_dir": f"tokenized/{name}"},
    "pretrained weights": lambda name: {"ckpt_path": name},
    "a teacher's": lambda name: {"teacher": {"resume": f"{name}.pt"}},
    "what a dataset is about": lambda name: {"device": f"phone-{name}"},
    "stages of cleaning": lambda name: {"processes": ["lower", name]},
    "a group under a layout's name": lambda name: {"accelerator": {"precision": name}},
    "a token by number": lambda name: {"token": ord(name)},
    "an attribute that is set later": set_later,
    "an attribute with no annotation": lambda name: type("Named", (Adapter,), {"name": name})(),
    "a loss's option": lambda name: {"loss": torch.nn.CrossEntropyLoss(ignore_index=ord(name))},
    "a loss's weights": lambda name: {"loss": torch.nn.NLLLoss(torch.tensor([ord(name)]))},
    "a partial's keyword": lambda name: {"act": partial(scaling, factor=name)},
}


@pytest.mark.parametrize("directory", ["run", "."])
@pytest.mark.parametrize("case", EXPERIMENTS)
def test_a_name_alone_hides_no_change(tmp_path, monkeypatch, case, directory):
    monkeypatch.chdir(tmp_path)
    train(directory, EXPERIMENTS[case]("a"), steps=1)
    assert train(directory, EXPERIMENTS[case]("a")) == [2]
    with pytest.raises(CheckpointError, match="another experiment: the config's"):
        train(directory, EXPERIMENTS[case]("b"), steps=3)


def test_a_moved_run_resumes_on_another_machine(tmp_path):
    old, new = tmp_path / "old" / "run", tmp_path / "new" / "run"
    first = {
        "directory": old, "output_dir": old.parent, "ckpt_path": None, "resume": False,
        "resume_from": "", "device": torch.device("cpu"), "devices": 1, "hf_token": None,
        "accelerator": {"num_processes": 1}, "logging_dir": "logs/monday", "micro_batch": None,
    }  # fmt: skip
    train(old, first)
    old.parent.rename(new.parent)
    second = {
        "directory": new, "output_dir": new.parent, "ckpt_path": new / "checkpoints" / "last",
        "resume": "must", "resume_from": new, "device": "cuda:1", "devices": "0, 1",
        "hf_token": "x", "accelerator": {"num_processes": 2}, "logging_dir": "logs/friday",
        "micro_batch": "auto",
    }  # fmt: skip
    assert train(new, second, steps=3) == [3]


def test_no_secret_is_stored_however_it_is_spelled(tmp_path):
    def options(secret):
        return {
            "wandb.api_key": secret, "openaiApiKey": secret, "api_keys": [secret], "token": secret,
            "db": {"password": int(secret)}, "secrets": {"store": secret}, "wandb_key": secret,
            "ckpt_path": f"https://me:{secret}@host/a.pt?v=2&X-Amz-Signature={secret}",
        }  # fmt: skip

    train(tmp_path, options("31415926535"))
    assert stored(tmp_path) == {"ckpt_path": "https://host/a.pt?v=2&"}
    assert not any(b"31415926535" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    assert train(tmp_path, options("27182818284"), steps=3) == [3]


def test_a_secret_is_known_by_its_name_or_its_shape(tmp_path):
    def options(secret):
        names = "openai_key github_pat auth credentials sas_token pwd slack_webhook DB_PASS"
        long = secret * 4
        shapes = [f"sk-{long}", f"ghp_{long}", f"hf_{long}", f"eyJ{long}.{long}.{long}"]
        shapes += [f"AKIA{long.upper()}", f"https://hooks.invalid/services/{secret}"]
        return dict.fromkeys(names.split(), secret) | {
            "pin": sum(secret.encode()), "wandb": {"key": secret}, "acme_key": long,
            "db": f"Server=x;Password={secret};Database=y", "weights": {f"hf_{long}": 1.0},
            "json": json.dumps({"api_key": secret, "n": 2}), "acme_token": long, "extra": shapes,
        }  # fmt: skip

    train(tmp_path, options("fake1x2"))
    assert stored(tmp_path) == {
        "acme_key": None, "acme_token": None, "extra": [None] * 6, "weights.item 1": 1.0,
        "db": "Server=x;;Database=y", "json": '{", "n": 2}',
    }  # fmt: skip
    assert not any(b"fake1x2" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    assert train(tmp_path, options("fake3y4") | {"acme_key": None}, steps=3) == [3]


def test_a_setting_that_is_named_a_little_like_a_secret_is_kept(tmp_path):
    options = {
        "eos_token": "<|reserved_special_token_0|>", "pad_token": "[PAD]", "text_key": "text",
        "label_key": "observation/image2caption", "session_key": "SessionId", "pin_memory": True,
        "d_key": 64, "token": 3, "max_tokens": 9, "two_pass": True, "split_pat": "a+", "pat": 5,
        "data": "sk-wikipedia-cleaned-2023/token=bpe", "model": "hf_bert", "author": "me",
        "revision": "0a1b2c3d4e5f60718293a4b5c6d7e8f9", "extra": "eos_token=x,lr=3", "prefix": "",
    }  # fmt: skip
    train(tmp_path, options)
    assert stored(tmp_path) == options
