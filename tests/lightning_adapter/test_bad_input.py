"""What would defeat the promise stops with its cause; what works differently is announced."""

import subprocess
import sys

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import ChainDataset, DataLoader, SubsetRandomSampler

from samestep import SamestepWarning
from samestep.errors import InputError, NonFiniteError, PeerError
from samestep.lightning import SameStepStrategy
from tests import reference
from tests.lightning_adapter.fitting import Tagging, fit, loader

DATA = reference.sentences(20)


def attempt(members=None, train=None, strategy=None, **options):
    module = type("Changed", (Tagging,), members or {})()
    train = loader(DATA) if train is None else train
    strategy = {"batch_size": 10} | (strategy or {})
    return fit(module, train, strategy, **{"max_epochs": 2} | options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 4, "count": 3}, "function of a batch"),
        ({"batch_size": 4, "tail": "pad"}, "'carry'"),
        ({"batch_size": 4, "epochs": 2}, "max_epochs"),
        ({"batch_size": 4, "find_unused_parameters": True}, "handles unused parameters"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        SameStepStrategy(**arguments)


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def summed(self, batch):
    return F.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum")


def add_batch_norm(self, stage):
    self.norm = torch.nn.BatchNorm1d(2)


def logs_running_value(self, batch):
    self.total.update(batch[0].sum())
    self.log("total", self.total.compute(), batch_size=len(batch[0]))
    return self.loss(batch)


REFUSED = {
    '"total" counts its updates': {
        "members": {
            "setup": lambda self, stage: self.add_module("total", tm.RunningMean(3)),
            "training_step": logs_running_value,
        }
    },
    '"total" is a metric.s `compute': {
        "members": {
            "setup": lambda self, stage: self.add_module("total", tm.SumMetric()),
            "training_step": logs_running_value,
        }
    },
    "Use the `WeightAveraging`": {
        "members": {"setup": add_batch_norm},
        "callbacks": [StochasticWeightAveraging(0.1)],
    },
    "accumulate_grad_batches": {"accumulate_grad_batches": 2},
    "GradientAccumulationScheduler": {"callbacks": [GradientAccumulationScheduler({1: 2})]},
    "Manual optimization": {"members": {"automatic_optimization": False}},
    "Changed has its own `backward`": {"members": {"backward": lambda self, loss: None}},
    "DeepSpeed is not": {"plugins": [DeepSpeedPrecision("32-true")]},
    "dataloader_iter": {"members": {"training_step": lambda self, dataloader_iter: None}},
    "SubsetRandomSampler, would be": {"train": loader(DATA, sampler=SubsetRandomSampler([1, 2]))},
    "batch sampler, a list": {"train": DataLoader(DATA, batch_sampler=[[0, 1]])},
    "Set `max_steps`": {"train": DataLoader(ChainDataset([]))},
    "OwnLoader that forms": {"train": OwnLoader(DATA)},
    "batch_size=None": {"train": DataLoader(DATA, None)},
    "returned None": {"train": DataLoader(DATA, 2, collate_fn=lambda samples: None)},
    "in a list, dict": {"train": {"a": loader(DATA), "b": loader(DATA)}},
    "several training loaders": {"train": [loader(DATA), loader(DATA[:5])]},
    "Several evaluation loaders": {"val": CombinedLoader([loader(DATA)] * 2, "max_size_cycle")},
    "check_val_every_n_epoch=2": {"val_check_interval": 1, "check_val_every_n_epoch": 2},
    "less than one step": {"strategy": {"batch_size": 21, "tail": "carry"}},
    "19 entries": {"strategy": {"lengths": [1] * 19}},
    "`count` returned tensor": {"strategy": {"count": lambda batch: batch[1] != -100}},
    "wrong count .`training_step`, fitting.py": {
        "strategy": {"count": lambda batch: len(batch[1])}
    },
    "but its `count` is": {"strategy": {"count": lambda batch: len(batch[1]), "audit": False}},
    'reduction="sum"': {"members": {"loss": summed}, "strategy": {"audit": False}},
    "returned 1.0": {"members": {"training_step": lambda self, batch: 1.0}},
    "Do not return -1": {"members": {"on_train_batch_start": lambda self, _, index: -index}},
    "changed the batch": {
        "members": {"on_train_batch_start": lambda self, b, _: b[0].fill_(1)[0, 0]}
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(InputError, match=message):
        attempt(**REFUSED[message])


def test_a_score_that_is_no_mean_is_not_averaged():
    with pytest.raises(InputError, match=r'"train/f1" is averaged over .* torchmetrics object'):
        attempt(logging("train/f1"))
    _, curves = attempt(logging("train/f1"), train=loader(DATA, 10))  # No step is cut.
    assert len(curves["train/f1"]) == 4


def logging(name, by_samples=False):
    def training_step(self, batch):
        self.log(name, batch[0].double().mean(), batch_size=len(batch[0]) if by_samples else None)
        return self.loss(batch)

    return {"training_step": training_step}


def sized_by_the_loader(self):
    optimizer = reference.sgd(self.net)
    scheduler = reference.schedule(optimizer, len(loader(DATA)))
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


ANNOUNCED = {
    "made for 7 steps, but the run has 2": {
        "members": {"configure_optimizers": sized_by_the_loader}
    },
    '"val/ppl" is averaged over micro-batches': {"members": logging("val/ppl", by_samples=True)},
    '"words"]` of this rank.s first': {
        "members": {
            "training_step": lambda self, batch: {"loss": self.loss(batch), "words": batch[0]},
            "on_train_batch_end": lambda self, outputs, *_: outputs["words"],
        }
    },
    "own seed or generator": {"train": loader(DATA, shuffle=True, generator=torch.Generator())},
    "drop_last=True": {"val": loader(DATA, drop_last=True)},
    '"words" is averaged as a mean over `count`': {"members": logging("words")},
    '"aux_loss" is logged with `batch_size`': {"members": logging("aux_loss", by_samples=True)},
    "labels of -100": {
        "members": {"loss": lambda self, batch: self.net(batch[0])[:, 0].mean()},
        "strategy": {"count": None},
    },
}


@pytest.mark.parametrize("message", ANNOUNCED)
def test_announced(message):
    with pytest.warns(SamestepWarning, match=message):
        attempt(**ANNOUNCED[message], max_epochs=1)


@pytest.mark.filterwarnings("error::samestep.SamestepWarning")
def test_an_ordinary_program_gets_no_notice():
    _, curves = attempt(logging("words", by_samples=True), val=loader(DATA))
    assert len(curves["words"]) == 4


def test_a_checkpoint_of_stock_lightning_is_announced(tmp_path):
    saver = ModelCheckpoint(tmp_path, "stock")
    stock = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[saver])
    plain = {"configure_optimizers": lambda self: reference.sgd(self.net)}
    stock.fit(type("Plain", (Tagging,), plain)(), loader(DATA, 10))
    with pytest.warns(SamestepWarning, match="goes on at step 3"):
        _, curves = attempt(plain, resume=tmp_path / "stock.ckpt")
    assert [x for x, _ in curves["loss_step"]] == [2, 3]


def test_a_nan_step_raises_or_is_skipped():
    def loss(self, batch):
        return Tagging.loss(self, batch) * (torch.nan if self.global_step == 1 else 1)

    with pytest.raises(NonFiniteError, match=r"Step 2: the loss is nan.*\[10, 11,"):
        attempt({"loss": loss})
    with pytest.warns(SamestepWarning, match="No weight was changed"):
        state, _ = attempt({"loss": loss}, strategy={"on_nonfinite": "skip"})
    assert all(weight.isfinite().all() for weight in state.values())


def test_talking_to_other_ranks_inside_a_step_is_refused(ranks):
    def gathers():
        attempt({"loss": lambda self, batch: self.all_gather(batch[0])})

    def computes():
        def setup(self, stage):
            self.metric = tm.SumMetric(dist_sync_on_step=True)

        attempt({"setup": setup, "loss": lambda self, batch: self.metric(1.0)})

    assert all("`Joint`" in str(error) for error in ranks.errors(2, gathers))
    assert all("dist_sync_on_step" in str(error) for error in ranks.errors(2, computes))


@pytest.mark.parametrize(
    "talk",
    [lambda self: self.metric.compute(), lambda self: self.trainer.strategy.reduce(torch.ones(1))],
)
def test_talking_in_a_validation_batch_that_other_ranks_lack_is_refused(ranks, talk):
    def validation_step(self, batch, batch_idx):
        self.metric.update(1.0)
        talk(self)

    def run(samples):
        members = {"setup": lambda self, stage: self.add_module("metric", tm.SumMetric())}
        attempt(members | {"validation_step": validation_step}, val=loader(DATA[:samples], 1))

    ranks(2, run, 4)
    assert all("different numbers of micro-batches" in str(e) for e in ranks.errors(2, run, 3))


def test_ranks_that_disagree_stop_together(ranks):
    def sharded():
        attempt(train=loader(DATA[: 20 - torch.distributed.get_rank()]))

    assert all("different training datasets" in str(e) for e in ranks.errors(2, sharded))
    too_few = ranks.errors(2, lambda: attempt(val=loader(DATA[:1])))
    assert all("1 sample(s) for 2 ranks" in str(error) for error in too_few)


@pytest.mark.parametrize("hook", ["training_step", "validation_step", "on_before_batch_transfer"])
def test_one_ranks_error_reaches_the_others(ranks, hook):
    def run():
        def failing(self, batch, index):
            if self.global_rank == 1 and self.global_step >= 1:
                raise KeyError("only here")
            return getattr(Tagging, hook)(self, batch, index)

        attempt({hook: failing}, val=loader(DATA))

    first, second = ranks.errors(2, run)
    assert isinstance(first, PeerError)
    assert "only here" in str(first)
    assert isinstance(second, KeyError)


def test_a_missing_extra_names_the_install_command():
    hide = "import sys; sys.modules['lightning'] = sys.modules['pytorch_lightning'] = None"
    command = [sys.executable, "-c", f"{hide}; import samestep.lightning"]
    assert (
        'pip install ".[lightning]"'
        in subprocess.run(command, capture_output=True, text=True).stderr
    )
