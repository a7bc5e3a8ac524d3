"""What a manual `training_step` does with the result of `step.backward`."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import samestep as ss
from samestep.errors import InputError
from tests.lightning_adapter.fitting import make_trainer, on
from tests.lightning_adapter.test_manual import STEP, data

pytestmark = pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual")


class Logging(L.LightningModule):
    def __init__(self, afterwards):
        super().__init__()
        self.automatic_optimization = False
        self.net, self.afterwards = torch.nn.Linear(4, 2).double(), afterwards

    def loss(self, batch):
        x, y = batch
        loss = (self.net(x) - y).square().mean()
        return {"loss": loss, "positive": ss.Mean(x, where=x > 0), "plain": x.mean()}

    def training_step(self, step, batch_idx):
        self.optimizers().zero_grad()
        self.afterwards(self, step.backward(self.loss))
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_options(module, result):
    module.log("positive", result["positive"], prog_bar=True, on_epoch=True)


def all_of_it(module, result):
    module.log_dict(result)


def curves(afterwards, folder, resume=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = make_trainer({"batch_size": STEP}, max_epochs=2, callbacks=[saver])
    trainer.fit(Logging(afterwards), data(3), ckpt_path=resume)
    return {name: [y for _, y in curve] for name, curve in trainer.logger.curves.items()}


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("processes", [1, 3])
def test_a_returned_term_may_be_logged_again(tmp_path, ranks, processes):
    x = data(3).dataset.tensors[0]
    steps = [float(part[part > 0].mean()) for part in x.split(STEP)] * 2
    epochs = [float(x[x > 0].mean())] * 2
    found = on(ranks, processes, curves, with_options, tmp_path)[0]
    assert found["positive_step"] == pytest.approx(steps)
    assert found["positive_epoch"] == pytest.approx(epochs)
    assert "positive" not in found
    resumed = curves(with_options, tmp_path, tmp_path / "step=2.ckpt")
    assert resumed["positive_epoch"] == pytest.approx(epochs)
    found = on(ranks, processes, curves, all_of_it, tmp_path / "all")[0]
    assert found["positive"] == pytest.approx(steps)
    assert len(found["loss"]) == len(found["grad_norm"]) == 8


def test_a_plain_tensor_beside_the_loss_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"no 'plain'\. A plain tensor.*`samestep.Mean`"):
        curves(lambda _, result: result["plain"], tmp_path)
