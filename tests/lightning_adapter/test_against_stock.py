"""An ordinary program, against stock Lightning on one device with whole steps as its batches."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.lightning_adapter.fitting import make_trainer, on, stock_trainer
from tests.reference import assert_close

MONITOR = "val_loss/dataloader_idx_0"


class Data(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(100, 8, generator=generator, dtype=torch.float64)
        y = (x[:, :3] + torch.randn(100, 3, generator=generator)).argmax(1)
        self.samples, self.batch_size = TensorDataset(x, y), batch_size

    def part(self, start, stop):
        return DataLoader(Subset(self.samples, range(start, stop)), batch_size=self.batch_size)

    def train_dataloader(self):
        return self.part(0, 53)

    def val_dataloader(self):
        return [self.part(53, 76), self.part(76, 87)]

    def test_dataloader(self):
        return self.part(87, 100)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(8, 3).double()
        self.f1 = tm.F1Score("multiclass", num_classes=3, average="macro")

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("f1", self.f1(self.net(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=2, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": MONITOR}}


def run(make, folder, batch_size):
    saver = ModelCheckpoint(folder, monitor=MONITOR)
    callbacks = [EarlyStopping(MONITOR, patience=2), LearningRateMonitor(), saver]
    trainer, module = make(max_epochs=20, gradient_clip_val=0.5, callbacks=callbacks), Classifier()
    trainer.fit(module, Data(batch_size))
    trainer.test(module, Data(batch_size), ckpt_path="best", verbose=False)
    return module.state_dict(), dict(trainer.logger.curves)


@pytest.mark.filterwarnings("error::samestep.SamestepWarning")
@pytest.mark.parametrize("processes", [1, 2])
def test_early_stopping_plateau_and_the_best_checkpoint_agree(ranks, tmp_path, processes):
    def ours(**options):
        return make_trainer({"batch_size": 24}, **options)

    weights, curves = run(stock_trainer, tmp_path / "stock", 24)
    rates = [rate for _, rate in curves["lr-SGD"]]
    assert len(rates) < 20
    assert rates[-1] < rates[0]
    for own_weights, own_curves in on(ranks, processes, run, ours, tmp_path / "ours", 5):
        assert_close(own_weights, weights)
        # Lightning's own means and the F1 score are float32.
        assert_close(own_curves, curves, 1e-6)
