"""What shows a change however far two runs have drifted: samples, the loss's values, arguments."""

import json
import re
import shutil
import sys
from argparse import Namespace
from functools import partial
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import samestep as ss
from samestep.compare.stored import read_run
from samestep.compare.verdict import OTHER, SAME, UNKNOWN, compare
from samestep.errors import InputError
from samestep.record import files
from samestep.record.arguments import argument_digests
from samestep.record.reads import values_read
from tests.compare import experiments
from tests.compare.test_small_changes import told
from tests.compare.test_verdicts import CHAOTIC


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """They drift."""
    paths = [tmp_path_factory.mktemp("twin") for _ in range(2)]
    for path, rows in zip(paths, (12, None), strict=True):
        experiments.train(path, **CHAOTIC, micro_batch=rows)
    assert told(compare(*map(read_run, paths)), SAME).drifted_at < 30
    return paths


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("late loss", "loss.smoothing at step 32"),
        ("late class weights", "loss.weights at step 32"),
        ("late collate", "Collate.merges at step 32"),
        ("late data", "the contents of step"),
        ("validation set", "From step 9 on the runs evaluate other samples"),
    ],
)
def test_a_change_outside_the_config_shows_through_drift(twins, tmp_path, change, why):
    experiments.train(tmp_path, **CHAOTIC, change=change)
    result = compare(read_run(twins[0]), read_run(tmp_path))
    assert result.status == UNKNOWN
    assert why in " ".join([*(each.text for each in result.findings), *result.notes])


def test_after_drift_what_is_not_known_is_not_taken_for_the_same(twins):
    a, b = map(read_run, twins)
    b.updates["contents"] = 0
    told(compare(a, b), UNKNOWN, "what their samples hold is not known")
    b = read_run(twins[1])
    del b.attempts[0]["notes"]
    told(compare(a, b), UNKNOWN, "what their losses read is not known")


@pytest.mark.parametrize(("change", "status"), [(None, SAME), ("decay by hand", UNKNOWN)])
def test_logs_alone_must_stay_as_close_as_one_steps_rounding(tmp_path, change, status):
    experiments.train(tmp_path / "a", "LoRA", steps=45, micro_batch=12)
    experiments.train(tmp_path / "b", "LoRA", change, steps=45)
    for name in "ab":
        shutil.rmtree(tmp_path / name / files.FOLDER)
    why = "there is no record to tell" if change else ""
    told(compare(read_run(tmp_path / "a"), read_run(tmp_path / "b")), status, why)


X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))


def augmented(index, other=None, folder="/data"):
    x = X[index] + 0.1 * torch.randn(4) + (index == other)
    return {"x": x, "file": f"{folder}/{index}.png"}


class Augmented:
    def __init__(self, size, **options):
        self.size, self.make = size, partial(augmented, **options)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def streamed(size, other=None, folder=None):
    """A resume would refuse records with another folder."""
    return lambda: ({"x": X[n] + (n == other), "file": f"/data/{n}"} for n in range(size))


def train(directory, kind=Augmented, *, folder="/data", val=None, test=None, stop=None, **options):
    """It evaluates before the run, in it and after it."""
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.05))
    plan = ss.Plan(100 if kind is Augmented else None, batch_size=20, steps=17)

    def loss(batch):
        return ss.Mean((model(batch["x"]) - 1) ** 2)

    options = {"directory": directory, "progress": False, "audit": False} | options
    run = ss.Run(plan, kind(100, folder=folder), state={"net": learner}, **options)
    run.log(first=run.evaluate(kind(2), loss))
    with run:
        for step in run:
            step.log(train=step.update(learner, loss))
            if step.every(10):
                step.log(val=run.evaluate(kind(70, other=val, folder=folder), loss))
            if step.number == stop:
                step.save()
                return
    run.log(test=run.evaluate(kind(5, other=test), loss))


def evaluated(run):
    return {sample for _, samples in run.noted("evaluated") for sample in samples}


@pytest.mark.parametrize("kind", [Augmented, streamed])
def test_what_is_read_has_one_record_on_any_layout(ranks, tmp_path, kind):
    train(tmp_path / "a", kind)
    ranks(3, train, tmp_path / "b", kind, micro_batch=2, folder="/elsewhere", stop=11)
    train(tmp_path / "b", kind, micro_batch=7, workers=2)
    a, b = read_run(tmp_path / "a"), read_run(tmp_path / "b")
    assert a.updates["contents"].nonzero()[0].tolist() == [*range(8), 15]
    assert a.updates["contents"].tolist() == b.updates["contents"].tolist()
    # Of 70 samples: the first 32, every second up to 64, and then every fourth.
    assert [(step, len(own)) for step, own in a.noted("evaluated")] == [(0, 2), (10, 50), (17, 5)]
    assert evaluated(a) == evaluated(b)
    told(compare(a, b), SAME)
    for name, index, step in (("val", 68, 10), ("test", 4, 17)):
        train(tmp_path / name, kind, **{name: index})
        other = read_run(tmp_path / name)
        assert len(evaluated(a) - evaluated(other)) == 1
        assert f"other samples, from step {step}." in " ".join(compare(a, other).notes)


def self_taught(directory, **options):
    """From step 24 on, its samples follow the model's weights."""
    torch.manual_seed(0)
    model, data = experiments.mlp(nn.ReLU, 3), experiments.Data("rows", 200, 0)
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters(), 6e-2), precision="bf16")

    def loss(batch):
        return ss.Mean(F.cross_entropy(model(batch[0]).float(), batch[1], reduction="none"))

    plan = ss.Plan(len(data), batch_size=24, steps=33)
    options = {"directory": directory, "progress": False, "audit": False} | options
    with ss.Run(plan, data, state={"net": learner}, **options) as run:
        for step in run:
            if step.number == 24:
                data.x = [x + 1e-3 * model[0].weight[0].detach() for x in data.x]
            step.update(learner, loss)
    return read_run(directory)


def test_samples_that_follow_the_rounding_prove_nothing(tmp_path):
    result = compare(self_taught(tmp_path / "a"), self_taught(tmp_path / "b", micro_batch=12))
    assert result.status != OTHER, result.findings
    assert "the contents of step 24's samples" in [each.name for each in result.differences]


TEMPERATURE = 2.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.gain, self.best, self.last = nn.Dropout(0.1), 3, 0.25, 0.0

    def forward(self, x):
        self.last = float(x.sum()) + self.last
        return self.drop(x) * self.gain / TEMPERATURE


def test_the_values_that_a_loss_reads_are_its_settings_and_no_secret():
    args = Namespace(kind="focal", gamma=2, user="hunter2", pin=1234, micro_batch=8, unused=7)
    model, seen, calls = Net(), [0.5], 3
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 4.0]), label_smoothing=0.1)

    def loss(batch, weight, margin=0.2):
        nonlocal calls
        calls += 1
        seen.append(args.user, args.pin, args.micro_batch)
        return criterion(model(batch)) ** args.gamma if args.kind == "focal" else margin * weight

    found = values_read([partial(loss, weight=0.3)], [torch.compile(model, backend="eager")])
    expected = {
        "args.kind": "focal",
        "args.gamma": 2,
        "args.user": "something else",
        "loss.margin": 0.2,
        "loss.criterion": "CrossEntropyLoss",
        "partial.weight": 0.3,
        "CrossEntropyLoss.label_smoothing": 0.1,
        "CrossEntropyLoss.weight": 3.0,
        "Dropout.p": 0.1,
        "Dropout.training": True,
        "Net.gain": 3,
        "forward.TEMPERATURE": 2.0,
    }
    assert {name: found.get(name) for name in expected} == expected
    for word in ("hunter2", "1234", "micro_batch", "unused", "best", "last", "calls", "seen"):
        assert word not in json.dumps(found)


def test_a_key_is_kept_only_if_the_code_spells_it_out():
    def found(**weights):
        def loss(batch):
            weights["last"] = float(batch)
            return weights["kl"] * batch + sum(weights.values())

        return values_read([loss], [])

    def named(**weights):
        return values_read([lambda batch: weights["kl"] * batch + sum(weights.values())], [])

    ours = named(kl=0.5, hunter2=1.0, acme=2.0)
    own = {name: value for name, value in ours.items() if name.startswith("weights.")}
    assert own == {"weights.kl": 0.5, "weights.item 1": 2.0, "weights.item 2": 1.0}
    assert named(kl=0.5, hunter2=2.0, acme=1.0) != ours
    assert found(kl=0.5, last=1.0) == found(kl=0.5, last=2.0)


@pytest.fixture
def digests(tmp_path, monkeypatch):
    script = ModuleType("__main__")
    script.__file__ = str(tmp_path / "train.py")
    monkeypatch.chdir(tmp_path)
    for folder in ("x/a", "y/a", "x/b"):
        (tmp_path / folder).mkdir(parents=True)

    def digests(line, *, is_resumed=False):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", script)
            patch.setattr(sys, "argv", ["train.py", *line.split()])
            return argument_digests(tmp_path / "run", is_resumed=is_resumed)

    return digests


def test_the_arguments_digest_has_no_layout_place_or_secret(digests, tmp_path):
    usual = "big --data x/a --loss focal --smoothing 0.1 --mixup"
    for same in (
        "--bf16 big --mixup --smoothing=1e-1 --loss=focal --data y/a",
        "--out 7 big data=y/a loss=focal smoothing=0.1 trainer.devices=2 --mixup",
        f"{usual} --micro-batch 4 --num_workers=2 --grad-accum 3 --run-name plain --to ./run",
        f"{usual} --eval-batch-size 7 --log-every 10 --save_steps 5 --no-progress --gpus 0 1",
        f"{usual} --password -hunter2 --api-key 1234 --precision bf16-mixed --resume",
        f"--gradient-checkpointing {usual}",
    ):
        assert digests(same) == digests(usual), same
    assert digests(f"{usual} --ckpt_path x/b", is_resumed=True) == digests(usual)
    assert digests("--db pg://me:a@host") == digests("--db pg://me:b@host")
    for line in (usual, "aHVudGVyMg==", "--db a;Password=hunter2", "--password -hunter2"):
        assert not re.search("(?i)focal|big|unter|hvud", json.dumps(digests(line)))
    assert argument_digests(tmp_path, is_resumed=False) == {}  # Those of pytest.


def test_every_other_value_enters_the_arguments_digest(digests):
    pairs = [
        ("--act {}", "silu", "gelu"), ("--aux 0:0,{}:0.001", 30, 50), ("-k{}", 3, 4),
        ("--seed {}", 12345678, 12345679), ("--bf16 {}", "big", "small"), ("--amp {}", 0.5, 0.6),
        ("--out o {}", "wide", "deep"), ("model.name={}", "big", "small"), ("--rank {}", 4, 8),
        ("--teacher-dir {}/a", "x", "y"), ("--data x/{}", "a", "b"), ("--ckpt_path x/{}", "a", "b"),
        ("--eos_token {}", "a", "b"), ("--label-key {}", "a", "b"), ("--eval-batches {}", 1, 2),
        ("--model name={}", "a", "b"), ("--kind {}", "run", "./x"), ("--pat {}", 5, 6),
        ("--train-config {}/a", "x", "y"), ("--opts pass={}", 1, 2),
        ("--widths 1 {}", 2, 3), ("--auth --lr {}", 1, 2), ("--precision {}", 0.1, 0.2),
    ]  # fmt: skip
    lines = ["", "--mixup", *(line.format(each) for line, *values in pairs for each in values)]
    assert len({digests(line)["arguments"] for line in lines}) == len(lines)


def test_other_arguments_cast_doubt_unless_there_is_a_config(twins, digests):
    a, b = map(read_run, twins)
    for run, line in ((a, "--lr 1 --act silu"), (b, "--lr 1 --act gelu --mixup")):
        run.attempts[0]["options"] = digests(line)
    told(compare(a, b), UNKNOWN, "(options: argument act, options: argument mixup). If it cannot")
    a.attempts[0]["options"], b.attempts[0]["options"] = digests("big"), digests("small")
    told(compare(a, b), UNKNOWN, "(options: arguments)")
    for run, size in ((a, 7), (b, 32)):
        run.attempts[0]["config"] = {"eval_batch_size": size, "log_every": size, "name": str(size)}
    told(compare(a, b), SAME)
    for run, name in ((a, "big"), (b, "small")):
        run.attempts[0]["config"]["model.name"] = name
    told(compare(a, b), UNKNOWN, "(config: model.name)")


def with_activation(directory, act, *, is_wrapped=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), act(), nn.Linear(16, 4))
    if is_wrapped:
        model[0] = checkpoint_wrapper(model[0])
        model = nn.DataParallel(model)
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters(), 1e-2), precision="bf16")
    options = {"directory": directory, "progress": False, "audit": False} | options
    with ss.Run(ss.Plan(100, batch_size=20, steps=20), X, state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, lambda x: ss.Mean((model(x / 8).float() - x) ** 2))
    return read_run(directory)


def test_another_activation_is_another_model_and_a_wrapper_is_not(tmp_path):
    a = with_activation(tmp_path / "a", nn.SiLU)
    result = compare(a, with_activation(tmp_path / "b", nn.GELU, micro_batch=7))
    assert result.status != SAME
    assert ("model", "modules", ["1 SiLU"], ["1 GELU"]) in result.differences
    told(compare(a, with_activation(tmp_path / "c", nn.SiLU, is_wrapped=True, micro_batch=7)), SAME)


def test_lightnings_folders_are_named(tmp_path):
    first, last = (tmp_path / "root/lightning_logs" / f"version_{n}" for n in (9, 10))
    train(first, stop=11)
    record = first / files.ATTEMPTS  # As a kill leaves it.
    record.write_text(re.sub(r'{"end".*\n', "", record.read_text()))
    train(tmp_path / "whole")
    whole = read_run(tmp_path / "whole")
    train(first.with_name("version_11"), micro_batch=7)
    told(compare(whole, read_run(first)), UNKNOWN, "Compare again once it has ended")
    shutil.rmtree(first.with_name("version_11"))
    train(shutil.copytree(first, last))
    told(compare(whole, read_run(first)), UNKNOWN, f"Pass that one: {last}")
    with pytest.raises(InputError, match="lightning_logs/version_10"):
        read_run(tmp_path / "root")
