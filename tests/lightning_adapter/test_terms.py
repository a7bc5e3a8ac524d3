"""Steps that return terms, and `loss=`, against stock Lightning with whole steps as its batches."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss
from samestep.errors import InputError
from tests import reference
from tests.lightning_adapter.fitting import Tagging, loader, make_trainer, on, stock_trainer
from tests.reference import assert_close

pytestmark = pytest.mark.filterwarnings("error::samestep.SamestepWarning")

# An epoch's last step has two samples, so one of three ranks has none.
DATA, HELD_OUT, STEP = reference.sentences(23), reference.sentences(11, seed=1), 7


class Plain(Tagging):
    """Three denominators: the tagged words, the odd words and the samples. And a sum."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        """In place, so a second pass must get the batch as it was."""
        batch[1].copy_(torch.where(batch[1] < 0, batch[1], (batch[1] + 1) % reference.TAGS))
        return batch

    def parts(self, batch):
        words, tags = batch
        scores = self.net(words)
        nll = F.cross_entropy(scores.transpose(1, 2), tags, reduction="none")
        right = (scores.argmax(2) == tags).double()
        return nll, right, tags != -100, scores.square().sum(2), words % 2 == 1, scores[:, 0, 0]

    def values(self, batch):
        nll, right, tagged, size, odd, first = self.parts(batch)
        ce, aux = nll[tagged].mean(), size[odd].mean()
        loss = ce + 0.1 * aux + first.square().mean() + 0.01 * first.sum()
        return {"loss": loss, "ce": ce, "aux": aux, "accuracy": right[tagged].mean()}

    def training_step(self, batch, batch_idx):
        values, rows = self.values(batch), len(batch[0])
        self.log("loss", values["loss"], on_epoch=True, batch_size=rows)
        self.log("ce", values["ce"], on_epoch=True, batch_size=rows)
        self.log_dict({"aux": values["aux"], "ppl": values["ce"].exp()})
        self.log("accuracy", values["accuracy"])
        self.log("rows", float(rows), on_epoch=True, reduce_fx="sum")
        return values["loss"]

    def validation_step(self, batch, batch_idx):
        values = self.values(batch)
        self.log_dict({f"val_{name}": values[name] for name in ("loss", "accuracy", "ce")})


class WithTerms(Plain):
    def terms(self, batch):
        nll, right, tagged, size, odd, first = self.parts(batch)
        loss = ss.Mean(nll, where=tagged) + 0.1 * ss.Mean(size, where=odd)
        loss = loss + ss.Mean(first.square()) + 0.01 * ss.Sum(first)
        return {"loss": loss, "accuracy": ss.Mean(right, where=tagged)}

    def training_step(self, batch, batch_idx):
        terms, values = self.terms(batch), self.values(batch)
        self.log("loss", terms["loss"], on_epoch=True)
        self.log("ce", values["ce"], on_epoch=True)  # Plain numbers, which are parts of the loss.
        self.log_dict({"aux": values["aux"], "ppl": values["ce"].exp()})
        self.log("rows", float(len(batch[0])), on_epoch=True, reduce_fx="sum")
        return terms

    def validation_step(self, batch, batch_idx):
        self.log("val_ce", self.values(batch)["ce"])
        return self.terms(batch)


def finished(trainer, module, *loaders, resume=None):
    trainer.fit(module, *loaders, ckpt_path=resume)
    return module.state_dict(), dict(trainer.logger.curves)


def stock_tagging():
    return finished(stock_trainer(max_epochs=2), Plain(), loader(DATA, STEP), loader(HELD_OUT, 11))


def tagging(rows, kind=WithTerms, resume=None, **options):
    trainer = make_trainer({"batch_size": STEP}, max_epochs=2, **options)
    return finished(trainer, kind(), loader(DATA, rows), loader(HELD_OUT, rows), resume=resume)


def assert_same(found, expected, after=0):
    """Stock Lightning keeps its logged values in float32."""
    assert_close(found[0], expected[0])
    curves = {name: [(x, y) for x, y in curve if x >= after] for name, curve in expected[1].items()}
    assert_close(found[1], curves, 1e-6)


@pytest.mark.parametrize(("processes", "rows"), [(1, 1), (1, 3), (1, 7), (2, 2), (3, 2)])
def test_several_denominators_in_training_and_validation(ranks, processes, rows):
    expected = stock_tagging()
    for found in on(ranks, processes, tagging, rows):
        assert_same(found, expected)


def test_terms_resume_within_an_epoch_on_another_layout(ranks, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    ranks(2, tagging, 2, callbacks=[saver])
    assert_same(tagging(3, resume=tmp_path / "step=2.ckpt"), stock_tagging(), after=2)


def test_hooks_get_the_steps_values_and_rows(ranks):
    class Collecting(WithTerms):
        def training_step(self, batch, batch_idx):
            return self.terms(batch) | {"words": ss.Collect(batch[0][:, 0])}

        def on_train_batch_end(self, outputs, *_):
            if self.global_step == 1:
                expected = Plain().values(
                    self.on_after_batch_transfer(reference.pad(DATA[:STEP]), 0)
                )
                expected = {name: expected[name] for name in ("loss", "accuracy")}
                words = torch.stack([words[0] for words, _ in DATA[:STEP]])
                self.seen = outputs, expected | {"words": words}

    def run():
        trainer, module = make_trainer({"batch_size": STEP}, max_steps=1), Collecting()
        trainer.fit(module, loader(DATA, 2))
        return module.seen

    (first, expected), (second, _) = ranks(2, run)
    assert_close([first, second], [expected] * 2)


def test_a_counting_pass_loads_no_sample_again():
    class Counted(list):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return super().__getitem__(index)

    def loads(epochs):
        data = Counted(DATA)
        make_trainer({"batch_size": STEP}, max_epochs=epochs).fit(WithTerms(), loader(data, 3))
        return data.loads

    assert loads(3) - loads(2) == len(DATA)


def changed(training_step, **members):
    return type("Changed", (WithTerms,), {"training_step": training_step} | members)


def logs_accuracy(self, batch, sized=False):
    size = (batch[1] != -100).sum() if sized else None
    self.log("accuracy", self.values(batch)["accuracy"], batch_size=size)
    return self.terms(batch)["loss"]


def feeds_a_mean_metric(self, batch):
    self.mean(self.values(batch)["aux"].detach())
    return self.terms(batch)


def couples(self, batch):
    first = self.parts(batch)[-1]
    return self.terms(batch)["loss"] + ss.Mean((first - first.mean()).square())


REFUSED = {
    '"accuracy" is a plain number beside': changed(lambda self, batch: logs_accuracy(self, batch)),
    'MeanMetric "mean" is given one number': changed(
        feeds_a_mean_metric, setup=lambda self, stage: self.add_module("mean", tm.MeanMetric())
    ),
    "samples are coupled": changed(couples),
    "A `Joint` goes to the strategy": changed(lambda self, batch: ss.Joint(len, len)),
    "returned a `Collect`": changed(
        WithTerms.training_step, validation_step=lambda self, batch: {"y": ss.Collect(batch[0])}
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(InputError, match=message):
        tagging(3, REFUSED[message])


def test_a_plain_validation_loss_stops_once_training_has_counted_tokens():
    kind = changed(WithTerms.training_step, validation_step=Tagging.validation_step)
    with (
        pytest.warns(ss.SamestepWarning, match="labels of -100"),
        pytest.raises(InputError, match='"val_loss" is a plain number'),
    ):
        tagging(3, kind)


def test_a_plain_number_may_say_what_it_is_a_mean_over():
    _, curves = tagging(3, changed(lambda self, batch: logs_accuracy(self, batch, sized=True)))
    assert_close(curves["accuracy"], stock_tagging()[1]["accuracy"], 1e-6)


def test_a_product_of_two_means():
    def training_step(self, batch, is_term):
        shares = self.net(batch[0])[:, 0].softmax(1)
        balance = shares.mean(0) @ shares.square().mean(0)
        self.log("balance", balance)
        return 3 * (ss.Product(shares, shares.square()) if is_term else balance)

    def kind(is_term):
        return changed(lambda self, batch: training_step(self, batch, is_term))

    class Stock(kind(False)):
        validation_step = Plain.validation_step

    loaders = loader(DATA, STEP), loader(HELD_OUT, 11)
    assert_same(tagging(3, kind(True)), finished(stock_trainer(max_epochs=2), Stock(), *loaders))


def test_a_mixture_of_experts_logs_the_whole_balance_loss():
    from transformers import MixtralConfig, MixtralForCausalLM

    class Experts(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8}
            sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
            routing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
            config = MixtralConfig(**sizes, **routing, num_local_experts=4, initializer_range=0.5)
            self.net = MixtralForCausalLM(config)

        def training_step(self, words):
            out, stage = self.net(words, labels=words), "" if self.training else "val_"
            values = {"loss": out.loss, "balance": out.aux_loss, "number": out.loss.item()}
            self.log_dict({stage + name: v for name, v in values.items()}, batch_size=len(words))
            return out.loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(trainer, rows):
        words = torch.randint(11, (STEP, 5), generator=torch.Generator().manual_seed(0))
        return finished(trainer, Experts(), DataLoader(words, rows), DataLoader(words, rows))

    found = run(make_trainer({"batch_size": STEP}, max_epochs=2), 3)
    assert_close(found, run(stock_trainer(max_epochs=2), STEP), 1e-5)  # The model is float32.


# `loss=`.


def test_a_loss_function_takes_the_place_of_the_steps():
    class Bare(WithTerms):
        training_step = L.LightningModule.training_step
        validation_step = L.LightningModule.validation_step

    module = Bare()
    trainer = make_trainer({"batch_size": STEP, "loss": module.terms}, max_epochs=2)
    weights, curves = finished(trainer, module, loader(DATA), loader(HELD_OUT))
    expected, stock = stock_tagging()
    names = ("accuracy", "val_loss", "val_accuracy", "epoch")
    wanted = {"loss": stock["loss_step"]} | {name: stock[name] for name in names}
    del curves["epoch"], wanted["epoch"]
    assert_same((weights, curves), (expected, wanted))
    [tested] = trainer.test(module, loader(HELD_OUT, 4), verbose=False)
    assert tested["test_loss"] == pytest.approx(stock["val_loss"][-1][1])
    assert "training_step" not in vars(module)


def pairs(size, rows):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    return DataLoader(TensorDataset(x, x.flip(1).sin()), rows)


class Towers(L.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.left = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(4, 3)).double()
        self.right = torch.nn.Linear(4, 3).double()
        self.scale = torch.nn.Parameter(torch.ones(()).double())
        self.hits, self.val_hits = tm.SumMetric(), tm.SumMetric()

    def encode(self, batch):
        left = self.left(batch[0])
        self.log("norm", left.norm(dim=1).mean(), batch_size=len(left))
        return left, self.right(batch[1])

    def combine(self, left, right):
        scores, own = self.scale * left @ right.T, torch.arange(len(left))
        self.log("top", (scores.argmax(1) == own).double().mean(), batch_size=len(left))
        name = "hits" if self.training else "val_hits"
        getattr(self, name)((scores.argmax(1) == own).sum())
        self.log(name, getattr(self, name), on_epoch=True)
        return F.cross_entropy(scores, own)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)


class StockTowers(Towers):
    def training_step(self, batch):
        self.log("loss", loss := self.combine(*self.encode(batch)))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.combine(*self.encode(batch)))


def stock_towers():
    trainer = stock_trainer(max_epochs=2, gradient_clip_val=0.5)
    return finished(trainer, StockTowers(), pairs(23, STEP), pairs(17, STEP))


def towers(rows, make=Towers, resume=None, **options):
    module = make()
    strategy = {"batch_size": STEP, "loss": ss.Joint(module.encode, module.combine)}
    trainer = make_trainer(strategy, max_epochs=2, gradient_clip_val=0.5, **options)
    return finished(trainer, module, pairs(23, rows), pairs(17, rows), resume=resume)


@pytest.mark.parametrize(("processes", "rows"), [(1, 3), (1, 7), (3, 2)])
def test_a_joint_spans_the_step_in_training_and_validation(ranks, processes, rows):
    expected = stock_towers()
    for found in on(ranks, processes, towers, rows):
        assert_same(found, expected)


class OwnValidation(Towers):
    def __init__(self):
        super().__init__()
        self.rows = tm.SumMetric()

    def validation_step(self, batch):
        self.rows.update(len(batch[0]))
        self.log("rows", self.rows)
        StockTowers.validation_step(self, batch)


@pytest.mark.parametrize(("processes", "size"), [(2, 17), (3, 9)])
def test_a_validation_step_beside_a_joint_gets_whole_groups(ranks, processes, size):
    def run():
        module = OwnValidation()
        strategy = {"batch_size": STEP, "loss": ss.Joint(module.encode, module.combine)}
        return make_trainer(strategy).validate(module, pairs(size, 2), verbose=False)

    expected = stock_trainer().validate(OwnValidation(), pairs(size, STEP), verbose=False)
    assert_close(ranks(processes, run), [expected] * processes, 1e-6)


def test_a_joint_with_dropout_resumes_on_another_layout(ranks, tmp_path):
    noisy = partial(Towers, 0.3)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = towers(STEP, noisy, callbacks=[saver])
    assert not torch.equal(whole[0]["scale"], stock_towers()[0]["scale"])
    for found in ranks(2, towers, 2, noisy, resume=tmp_path / "step=2.ckpt"):
        assert_same(found, whole, after=2)


def test_an_encode_that_couples_samples_stops():
    class Centered(Towers):
        def encode(self, batch):
            return super().encode([(x - x.mean(0)).exp() for x in batch])

    with pytest.raises(InputError, match="coupled"):
        towers(3, Centered)
