"""Which samples an evaluation's values cover."""

import math

import lightning as L
import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader

from tests.lightning_adapter.fitting import make_trainer, on

NUMBERS = torch.arange(20.0)


class Means(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.shared, self.trained = tm.MeanMetric(), tm.MeanMetric()
        self.own = torch.nn.ModuleList([tm.MeanMetric(), tm.MeanMetric()])
        kinds = tm.classification
        self.group = tm.MetricCollection([kinds.BinaryAccuracy(), kinds.BinaryRecall()])

    def training_step(self, x, batch_idx):
        for name in ("shared", "trained"):
            getattr(self, name).update(x)
            self.log(f"train_{name}", getattr(self, name), on_step=False, on_epoch=True)
        return (self.weight * x).mean()

    def validation_step(self, x, batch_idx, dataloader_idx=0):
        self.shared.update(x)
        self.own[dataloader_idx].update(x)
        self.group.update((x > 4).long(), torch.ones_like(x).long())
        self.log_dict({"shared": self.shared, "own": self.own[dataloader_idx], **self.group})

    def on_validation_epoch_end(self):
        self.at_end = [m.compute().item() for m in (self.shared, *self.own) if m.update_called]

    def test_step(self, x, batch_idx):
        self.log_dict({"loss": x.mean() / 10, "ppl": (x.mean() / 10).exp()})
        self.log("rows", float(len(x)), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_metric_object_covers_its_own_loader(ranks, processes):
    def run():
        module, loaders = Means(), [DataLoader(NUMBERS[:6], 2), DataLoader(NUMBERS[6:], 3)]
        return make_trainer({"batch_size": 4}).validate(
            module, loaders, verbose=False
        ), module.at_end

    for rows, at_end in on(ranks, processes, run):
        assert list(rows[0].values()) == pytest.approx([2.5, 2.5, 1 / 6, 1 / 6])
        assert list(rows[1].values()) == pytest.approx([12.5, 12.5, 1, 1])
        assert at_end == pytest.approx([9.5, 2.5, 12.5])


@pytest.mark.parametrize("processes", [1, 2])
def test_training_and_validation_may_share_a_metric(ranks, processes):
    def run():
        trainer = make_trainer({"batch_size": 5}, max_epochs=1, val_check_interval=2)
        trainer.fit(Means(), DataLoader(NUMBERS, 2), DataLoader(NUMBERS[:6] + 100, 2))
        return dict(trainer.logger.curves)

    for curves in on(ranks, processes, run):
        assert curves["shared"] == [(1, 102.5), (3, 102.5)]
        assert curves["train_shared"] == curves["train_trained"] == [(3, 9.5)]


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize(
    ("strategy", "limit", "rows"),
    [
        ({"batch_size": 4}, 2, 8),
        ({"batch_size": 4}, 0.35, 7),
        ({"batch_size": 4}, 9, 20),
        ({"batch_tokens": 20, "lengths": [3, 5]}, 1, 5),
    ],
)
def test_a_limit_picks_the_same_samples_on_any_layout(ranks, processes, strategy, limit, rows):
    def run(batch_size):
        trainer = make_trainer(strategy, limit_test_batches=limit, limit_val_batches=limit)
        data = DataLoader(NUMBERS, batch_size)
        [tested], [validated] = (
            f(Means(), data, verbose=False) for f in (trainer.test, trainer.validate)
        )
        return [tested["rows"], tested["ppl"], validated["shared"]]

    mean = (rows - 1) / 2
    for batch_size in (3, 20):
        for values in on(ranks, processes, run, batch_size):
            assert values == pytest.approx([rows, math.exp(mean / 10), mean])


@pytest.mark.parametrize("processes", [1, 2])
def test_a_perplexity_is_that_of_the_returned_loss(ranks, processes):
    class Perplexed(Means):
        def training_step(self, x, batch_idx):
            loss = (x / 10 + 0 * self.weight).mean()
            self.log("ppl", loss.exp())
            return loss

    def run():
        trainer = make_trainer({"batch_size": 10}, max_epochs=1)
        trainer.fit(Perplexed(), DataLoader(NUMBERS, 3))
        return dict(trainer.logger.curves)

    for curves in on(ranks, processes, run):
        assert curves.keys() == {"ppl", "epoch"}
        assert [y for _, y in curves["ppl"]] == pytest.approx([math.exp(0.45), math.exp(1.45)])
