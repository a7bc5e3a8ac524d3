"""Packing and "auto" in Lightning, Trainer and TRL."""

import json

import lightning as L
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import samestep as ss
from samestep.lightning import SameStepStrategy
from samestep.transformers import SameStepTrainer
from tests.packing import support
from tests.packing.support import assert_same, flatten, make_model, pad, padded, samples
from tests.transformers_adapter.support import arguments, quiet
from tests.trl_adapter import support as with_trl


def held_out_loss(weights, data):
    model = make_model().eval()
    model.load_state_dict(weights, strict=False)
    losses, is_target = support.token_losses(model, pad(data))
    return float(losses.detach().sum() / is_target.sum())


class Module(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return support.by_token(self.model, batch)

    def validation_step(self, batch):
        # A cache lets the samples of a row see each other.
        losses, is_target = support.token_losses(self.model, batch | {"use_cache": True})
        self.log("valid", losses.sum() / is_target.sum().clamp(min=1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), support.RATE)


def fit(model, collate=ss.pack, epochs=2, **options):
    data = samples()
    strategy = SameStepStrategy(
        batch_size=13,
        lengths=support.lengths_of(data),
        count=lambda batch: (batch["labels"][:, 1:] != -100).sum(),
        seed=0,
        **{"packed": True} | options,
    )
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = L.Trainer(
        accelerator="cpu", strategy=strategy, max_epochs=epochs, precision="64-true", **off
    )
    loaders = [DataLoader(d, 3, d is data, collate_fn=collate) for d in (data, samples(7, 1))]
    trainer.fit(Module(model), *loaders)
    return support.weights(model), float(trainer.callback_metrics["valid"])


@pytest.mark.parametrize(
    "options", [{}, {"collate": flatten, "micro_tokens": 30}, {"micro_tokens": "auto"}]
)
def test_lightning(options):
    found, loss = fit(make_model(dropout=0.2), **options)
    assert_same(found, padded(make_model(dropout=0.2))[0])
    assert loss == pytest.approx(held_out_loss(found, samples(7, 1)))


def trainer_of(folder, model, args=None, **options):
    data = samples()
    settings = {"optim": "sgd", "learning_rate": support.RATE, "lr_scheduler_type": "constant"}
    settings |= {"include_num_input_tokens_seen": "non_padding"}
    trainer = SameStepTrainer(
        model,
        arguments(folder, **settings | (args or {})),
        train_dataset=data,
        eval_dataset=samples(7, 1),
        batch_size=13,
        lengths=support.lengths_of(data),
        seed=0,
        **{"packed": True} | options,
    )
    return quiet(trainer)


def with_trainer(folder, options):
    trainer = trainer_of(folder, make_model(dropout=0.2), **options)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    return support.weights(trainer.model), loss, trainer.state.num_input_tokens_seen


@pytest.mark.parametrize(
    ("processes", "options"), [(1, {"data_collator": flatten}), (2, {"micro_tokens": "auto"})]
)
def test_trainer(ranks, tmp_path, processes, options):
    for found, loss, tokens in ranks(processes, with_trainer, tmp_path, options):
        # transformers computes its loss in float32.
        assert_same(found, padded(make_model(dropout=0.2))[0], 1e-5)
        assert loss == pytest.approx(held_out_loss(found, samples(7, 1)), rel=1e-5)
        assert tokens == 2 * sum(support.lengths_of(samples()))


def test_trainer_keeps_the_labels_that_its_collator_makes(tmp_path):
    def weights(packed):
        # Token 5 is padding to this tokenizer, so the collator leaves it out of the labels.
        tokenizer = with_trl.tokenizer()
        tokenizer.pad_token = "w0"
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = trainer_of(tmp_path, make_model(), data_collator=collator, packed=packed)
        trainer.train_dataset = [{"input_ids": each["input_ids"]} for each in samples()]
        trainer.train()
        return support.weights(trainer.model)

    assert_same(weights(packed=True), weights(packed=False), 1e-5)


def test_trainer_refuses_a_head_that_trains_on_first_tokens(tmp_path):
    model = transformers.GPT2ForTokenClassification(make_model().config)
    with pytest.raises(ss.SamestepError, match="first label"):
        trainer_of(tmp_path, model)


def test_a_step_that_is_one_micro_batch_is_audited_too(tmp_path):
    with pytest.raises(ss.SamestepError, match="see each other"):
        fit(make_model(use_cache=True), micro_tokens=1000)
    with pytest.raises(ss.SamestepError, match="see each other"):
        trainer_of(tmp_path, make_model(), {"use_cache": True}, micro_tokens=1000).train()


def test_the_adapters_print_their_limit_and_trainer_keeps_it(tmp_path, capsys):
    options = {"packed": False, "micro_batch": "auto"}
    fit(make_model(), pad, epochs=8, **options)
    assert capsys.readouterr().err.count('micro_batch="auto" is ') == 1
    args = {"save_strategy": "steps", "save_steps": 5}
    trainer_of(tmp_path, make_model(), args, data_collator=pad, **options).train()
    saved = json.loads((tmp_path / "checkpoint-5" / "samestep_plan.json").read_text())["auto_limit"]
    assert f'micro_batch="auto" is {saved["value"]}, after' in capsys.readouterr().err
    again = trainer_of(tmp_path, make_model(), args, data_collator=pad, **options)
    again.train(str(tmp_path / "checkpoint-5"))
    assert f"is {saved['value']}, as this run chose before" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("case", "processes"),
    [
        ({"form": "completion", "gradient_checkpointing": True}, 1),
        ({"form": "messages", "assistant_only_loss": True, "pad_to_multiple_of": 8}, 2),
    ],
)
def test_trl(ranks, tmp_path, case, processes):
    [expected] = ranks(1, with_trl.train, tmp_path / "stock", "SFT", case)
    for run in ranks(processes, packed_sft, tmp_path / "ours", case):
        with_trl.assert_same(run, expected)


def packed_sft(folder, case):
    return with_trl.train(folder, "SFT", case, 4, packed=True)


@pytest.mark.parametrize(
    ("method", "case", "message"),
    [("DPO", {}, "cannot be `packed`"), ("SFT", {"packing": True}, "Keep one of the two")],
)
def test_what_trl_cannot_pack_is_refused(tmp_path, method, case, message):
    with pytest.raises(ss.SamestepError, match=message):
        with_trl.trainer_of(tmp_path, method, case, 2, packed=True)
