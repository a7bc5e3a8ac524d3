"""The tagging problem as an ordinary LightningModule, and a way to fit it on any layout."""

import logging
import os
import warnings
from collections import defaultdict

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from samestep.lightning import SameStepStrategy
from tests import reference


class Tagging(L.LightningModule):
    def __init__(self, weights=None):
        super().__init__()
        # Rank 0's weights must win.
        self.net = reference.tagger(dist.get_rank() if dist.is_initialized() else 0)
        self.weights = weights

    def loss(self, batch):
        words, tags = batch
        return F.cross_entropy(self.net(words).flatten(0, 1), tags.flatten(), weight=self.weights)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = reference.sgd(self.net)
        scheduler = reference.schedule(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def count(self, batch):
        tags = batch[1][batch[1] != -100]
        return len(tags) if self.weights is None else self.weights[tags].sum()


class Curves(Logger):
    """{name: [(x, value), ...]}, on every rank."""

    name = version = "curves"

    def __init__(self):
        self.curves = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.curves[name].append((step, value))

    def log_hyperparams(self, params):
        pass


def loader(data, batch_size=3, **options):
    return DataLoader(data, batch_size, collate_fn=reference.pad, **options)


def make_trainer(strategy, cluster=None, **options):
    """A quiet Trainer over the ranks that the `ranks` fixture has started, if any."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": Curves(),
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(
            isinstance(callback, L.pytorch.callbacks.Checkpoint)
            for callback in options.get("callbacks", [])
        ),
    }
    if dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        defaults |= {"devices": dist.get_world_size()}
        cluster = cluster or LightningEnvironment()
    if cluster:
        options["plugins"] = [cluster, *options.get("plugins", [])]
    return L.Trainer(strategy=SameStepStrategy(**strategy), **defaults | options)


def stock_trainer(**options):
    """Lightning itself on one device. Give it whole steps as its batches."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = "callbacks" in options
    return L.Trainer(accelerator="cpu", logger=Curves(), log_every_n_steps=1, **quiet | options)


def fit(module, train, strategy, *, val=None, resume=None, **options):
    """The final weights and the logged curves."""
    trainer = make_trainer({"count": module.count} | strategy, **options)
    trainer.fit(module, train, val, ckpt_path=resume)
    return module.net.state_dict(), dict(getattr(trainer.logger, "curves", {}))


def on(ranks, processes, function, *args, **kwargs):
    """Each rank's result; one process needs no group."""
    if processes == 1:
        return [function(*args, **kwargs)]
    return ranks(processes, function, *args, **kwargs)


def assert_curve(curve, expected):
    """`expected` is {step number: value}. Lightning plots step N at N - 1."""
    assert [x + 1 for x, _ in curve] == list(expected)
    values = torch.tensor([[y for _, y in curve], list(expected.values())], dtype=torch.float64)
    reference.assert_close(*values)


def column(rows, name, every=1, after=0):
    numbered = enumerate(rows, 1)
    return {n: row[name] for n, row in numbered if n % every == 0 and n > after}
