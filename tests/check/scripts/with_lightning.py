"""Lightning's Trainer. Correct with no variation."""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from options import ACCUMULATION, ON, ROWS, WORLD, mlp, points
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.automatic_optimization = "manual" not in ON

    def training_step(self, batch, index):
        weight = torch.tensor([1.0, 5.0, 0.3, 2.0]) if "class-weights" in ON else None
        loss = F.cross_entropy(self.net(batch[0]), batch[1], weight=weight)  # the loss
        each_step = "log-steps" in ON
        self.log("loss", loss, on_step=each_step, on_epoch=not each_step, sync_dist=True)  # the log
        if "manual" not in ON:
            return loss / ACCUMULATION if "divided-twice" in ON else loss
        self.manual_backward(loss / ACCUMULATION)
        if (index + 1) % ACCUMULATION == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def validation_step(self, batch, index):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist="no-sync" not in ON)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


lightning.seed_everything(0)
trainer = lightning.Trainer(  # step-axis: batch-interval
    accelerator="gpu" if "gpu" in ON else "cpu",
    devices=-1 if "gpu" in ON else WORLD,
    limit_val_batches=1 if "few-batches" in ON else 1.0,
    max_epochs=2,
    precision="bf16-mixed" if "bf16" in ON else "32-true",
    accumulate_grad_batches=1 if "manual" in ON else ACCUMULATION,
    gradient_clip_val=None if "manual" in ON else 0.3,
    val_check_interval=2 * (1 if "batch-interval" in ON else ACCUMULATION),
    logger=CSVLogger("logs"),
    log_every_n_steps=1,
    callbacks=[LearningRateMonitor(), ModelCheckpoint(every_n_train_steps=2, save_last=True)],
    enable_progress_bar=False,
)
train = DataLoader(TensorDataset(*points(42 if "tail" in ON else 48)), ROWS, shuffle=True)
validation = DataLoader(TensorDataset(*points(13 if "odd-validation" in ON else 14, 1)), ROWS)
trainer.fit(Classifier(), train, validation)
