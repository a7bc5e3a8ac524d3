"""`resume_from=` and `config=`, against unbroken runs whose schedule is the two joined."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
)

from samestep import SamestepWarning
from samestep.errors import CheckpointError
from samestep.transformers import SameStepTrainer
from tests.reference import assert_close, sentences
from tests.transformers_adapter.support import (
    Tagger,
    arguments,
    collate,
    logged,
    quiet,
    records,
    targets,
)

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 6}
CONSTANT = {"learning_rate": 0.1, "lr_scheduler_type": "constant"}
LINEAR = {"learning_rate": 0.05, "lr_scheduler_type": "linear", "max_steps": 8, "weight_decay": 0.1}
WORSENING = {
    "metric_for_best_model": "step",
    "greater_is_better": False,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "load_best_model_at_end": True,
}


def make(folder, args=None, kind=SameStepTrainer, **keywords):
    """Three steps an epoch."""
    torch.manual_seed(0)
    trainer = kind(
        Tagger().double(),
        arguments(folder, **SAVING | CONSTANT | (args or {})),
        collate,
        records(sentences(30)),
        records(sentences(4, seed=1)),
        compute_metrics=lambda _: {"step": trainer.state.global_step},
        **({} if kind is Trainer else {"batch_size": 12, "count": targets}) | keywords,
    )
    return quiet(trainer)


def run(folder, args=None, resume=None, **keywords):
    trainer = make(folder, args, **keywords)
    trainer.train(resume)
    weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
    return weights, logged(trainer, "loss"), logged(trainer, "learning_rate")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Joined(TrainerCallback):
    """Sets by hand what CONSTANT gives through step 4, and LINEAR afterwards."""

    def on_step_begin(self, args, state, control, optimizer, **_):
        if (done := state.global_step) >= 4:
            for group, decay in zip(optimizer.param_groups, (0.1, 0.0), strict=True):
                group.update(lr=0.05 * (8 - done) / 8, weight_decay=decay)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    run(folder, config={"width": 8})
    before = files(folder)
    yield folder
    assert files(folder) == before


@pytest.mark.parametrize(
    "args", [LINEAR | {"warmup_steps": 3}, WORSENING | {"load_best_model_at_end": False}]
)
def test_a_branch_with_an_unchanged_script_is_the_unbroken_run(tmp_path, args):
    if "eval_steps" in args:
        args = args | {"lr_scheduler_type": "reduce_lr_on_plateau"}
        args["lr_scheduler_kwargs"] = {"patience": 1}
    unbroken = run(tmp_path / "a", args)
    assert len(set(unbroken[2])) > 2
    for step in (2, 3):
        origin = tmp_path / "a" / f"checkpoint-{step}"
        assert_close(run(tmp_path / f"b{step}", args, resume_from=origin), unbroken, 0)


def cooled(folder, parent, rows=3, **options):
    args = LINEAR | {"per_device_train_batch_size": rows}
    return run(folder, args, batch_size={1: 12, 5: 7}, resume_from=parent, **options)


def test_a_cool_down_takes_the_scripts_rate_decay_and_size(tmp_path, parent, ranks):
    joined = {"batch_size": {1: 12, 5: 7}, "callbacks": [Joined()]}
    expected = run(tmp_path / "whole", {"max_steps": 8}, **joined)[:2]
    expected += ([0.1] * 4 + [0.05 * left / 8 for left in (4, 3, 2, 1)],)
    assert_close(cooled(tmp_path / "b", parent / "checkpoint-4"), expected)
    for found in ranks(2, cooled, tmp_path / "c", parent / "checkpoint-4", 2):
        assert_close(found, expected)


@pytest.mark.parametrize("resume", [None, True, "checkpoint-5"])
def test_the_branchs_script_resumes_the_branch(tmp_path, parent, resume):
    shutil.copytree(parent / "checkpoint-4", origin := tmp_path / "a" / "checkpoint-4")
    expected = cooled(tmp_path / "b", tmp_path / "a", resume=resume is True)
    shutil.rmtree(origin)
    (tmp_path / "b" / "checkpoint-8" / "trainer_state.json").unlink()
    shutil.rmtree(tmp_path / "b" / "checkpoint-8" if resume else tmp_path / "b" / "checkpoint-7")
    resume = str(tmp_path / "b" / resume) if isinstance(resume, str) else resume
    assert_close(cooled(tmp_path / "b", tmp_path / "a", resume=resume), expected, 0)
    with pytest.raises(CheckpointError, match=r"began with other settings.*`resume_from=`"):
        run(tmp_path / "b", {"max_steps": 8}, resume_from=tmp_path / "a", batch_size={1: 12, 5: 7})


def test_another_runs_checkpoint_is_not_resumed_as_the_branch(tmp_path, parent):
    with pytest.raises(CheckpointError, match="belongs to a run that began at step 1"):
        cooled(tmp_path, parent / "checkpoint-4", resume=str(parent / "checkpoint-2"))


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ({}, {"batch_size": {1: 12, 4: 7}}, "batch_size was 12.*differs at step 4"),
        ({"seed": 1}, {}, "seed was 42, now 1"),
        ({"optim": "sgd"}, {}, "the optimizer was 'AdamW', now 'SGD'"),
    ],
)
def test_what_a_branch_refuses(tmp_path, parent, args, keywords, message):
    with pytest.raises(CheckpointError, match=message):
        run(tmp_path, args, **{"resume_from": parent / "checkpoint-4"} | keywords)
    assert not files(tmp_path)


def test_a_parent_that_stopped_early_goes_on_and_keeps_its_best(tmp_path):
    args = WORSENING | {"save_total_limit": 1, "max_steps": 20}
    run(tmp_path / "a", args | {"save_total_limit": 2}, callbacks=[EarlyStoppingCallback(2)])
    before = files(tmp_path / "a")
    branch = make(
        tmp_path / "b", args, callbacks=[EarlyStoppingCallback(2)], resume_from=tmp_path / "a"
    )
    branch.train()
    assert branch.state.global_step == 6
    assert [str(each) for each in (tmp_path / "b").glob("checkpoint-*")] == [
        branch.state.best_model_checkpoint
    ]
    assert files(tmp_path / "a") == before


def test_a_stock_checkpoint_gets_the_scripts_schedule(tmp_path):
    run(tmp_path / "a", {"max_steps": 4}, kind=Trainer)
    with pytest.warns(SamestepWarning, match="not written by SameStepTrainer"):
        rates = run(tmp_path / "b", LINEAR, resume_from=tmp_path / "a")[2]
    assert rates[4:] == pytest.approx([0.05 * left / 8 for left in (4, 3, 2, 1)])


def test_a_config_is_stored_sent_and_compared(tmp_path):
    class Tracker(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            self.sent = args.to_dict()

    def config(width=8, resume=None):
        return Namespace(net={"width": width}, seed=5, resume_from_checkpoint=resume)

    run(tmp_path, {"max_steps": 2}, config=config(), callbacks=[tracker := Tracker()])
    assert [tracker.sent[key] for key in ("net.width", "config.seed", "seed")] == [8, 5, 42]
    saved = json.loads((tmp_path / "checkpoint-2" / "samestep_plan.json").read_text())
    assert saved["config"] == {"net.width": 8, "seed": 5}
    with pytest.raises(CheckpointError, match=r"`net.width` was 8, now 9.*`resume_from=`"):
        run(tmp_path, resume=True, config=config(9))
    assert len(run(tmp_path, resume=True, config=config(resume=True))[1]) == 6


def test_a_later_base_keeps_its_own_config_keyword(tmp_path):
    class Theirs(Trainer):
        def __init__(self, *args, config=None, **keywords):
            super().__init__(*args, **keywords)
            self.config = config

    kind, config = type("Both", (SameStepTrainer, Theirs), {}), object()
    assert make(tmp_path, kind=kind, config=config).config is config


def test_a_layer_that_a_callback_has_frozen_stays_so(tmp_path):
    class Freezing(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.embedding.requires_grad_(False)

    unbroken = run(tmp_path / "a", callbacks=[Freezing()])
    origin = str(tmp_path / "a" / "checkpoint-3")
    assert_close(run(tmp_path / "b", resume_from=origin, callbacks=[Freezing()]), unbroken, 0)
    resume = str(tmp_path / "b" / "checkpoint-4")
    assert_close(run(tmp_path / "c", resume=resume, callbacks=[Freezing()]), unbroken, 0)


def test_another_adapter_is_refused_with_the_cause(tmp_path):
    def fit(name, rank, **keywords):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes))
        if rank:
            model = get_peft_model(model, LoraConfig(r=rank, target_modules=["q_proj"]))
        args = arguments(tmp_path / name, **SAVING | {"max_steps": 1 + len(keywords)})
        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
        quiet(SameStepTrainer(model, args, train_dataset=data, batch_size=2, **keywords)).train()

    fit("a", 2)
    for rank, message in ((4, "another LoRA rank.*lora_A"), (None, "holds a PEFT adapter")):
        with pytest.raises(CheckpointError, match=f"{message}.*Build the model as it was saved"):
            fit("b", rank, resume_from=tmp_path / "a")
