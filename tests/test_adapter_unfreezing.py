"""A layer that a hook unfreezes, under Lightning and Trainer."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

import samestep as ss
from samestep.transformers import SameStepTrainer
from tests.lightning_adapter.fitting import make_trainer
from tests.transformers_adapter.support import arguments, quiet

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
STOP = r"Step 3.*`backbone.0.weight` \(2 .* no optimizer holds"


class Net(L.LightningModule):
    def __init__(self, *, is_frozen=True, norm=()):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(3, 4), *norm).requires_grad_(not is_frozen)
        self.head = nn.Linear(4, 1)

    def forward(self, rows):
        return {"loss": self.head(self.backbone(rows.to(self.head.weight))).square().mean()}

    def on_train_batch_start(self, *_):
        if self.global_step >= 2 and len(self.backbone) == 1:
            self.backbone.requires_grad_()

    def training_step(self, batch):
        if self.automatic_optimization:
            return self(batch)["loss"]
        self.optimizers().zero_grad()
        batch.backward(lambda rows: self(rows)["loss"])
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1)


def fit(net, folder, callbacks=(), epochs=1, **options):
    saver = ModelCheckpoint(folder, "saved", every_n_train_steps=2, enable_version_counter=False)
    own = {"max_epochs": epochs, "logger": False, "callbacks": [saver, *callbacks]}
    trainer = make_trainer({"batch_size": 6, **options}, **own)
    trainer.fit(net, DataLoader(X, 2), ckpt_path=next(folder.glob("saved*"), None))
    return trainer.global_step


def fit_by_hand(net, folder, **options):
    net.automatic_optimization = False
    return fit(net, folder, **options)


def train(net, folder, **options):
    class Unfreeze(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step >= 2:
                net.backbone.requires_grad_()

    trainer = SameStepTrainer(
        net,
        arguments(folder, num_train_epochs=1, save_strategy="steps", save_steps=2),
        train_dataset=[{"rows": row} for row in X],
        optimizers=(net.configure_optimizers(), None),
        callbacks=[Unfreeze()],
        batch_size=6,
        count=lambda batch: len(batch["rows"]),
        **options,
    )
    return quiet(trainer).train(any(folder.glob("checkpoint*"))).global_step


@pytest.mark.parametrize("front_end", [fit, fit_by_hand, train])
def test_it_stops_if_no_optimizer_holds_it_also_after_a_resume(ranks, tmp_path, front_end):
    with pytest.raises(ss.SamestepError, match=STOP):
        front_end(Net().bfloat16(), tmp_path / "narrow")
    with pytest.raises(ss.SamestepError, match=STOP):
        front_end(Net(), tmp_path)
    errors = ranks.errors(2, lambda: front_end(Net(), tmp_path))
    assert all("no optimizer holds" in str(error) for error in errors)
    assert front_end(Net(), tmp_path, accept=["no optimizer"]) == 4
    assert front_end(Net(is_frozen=False), tmp_path / "probe") == 4


@pytest.mark.parametrize("front_end", [fit, fit_by_hand, train])
def test_it_stops_if_the_head_was_replaced_after_the_optimizer_was_made(tmp_path, front_end):
    net = Net(is_frozen=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net.configure_optimizers, net.head = lambda: optimizer, nn.Linear(4, 1)
    with pytest.raises(ss.SamestepError, match="If a layer was replaced"):
        front_end(net, tmp_path)


def test_lightnings_own_callback_goes_on(tmp_path):
    net = Net(norm=[nn.BatchNorm1d(4)])
    before = net.backbone[0].weight.clone()
    assert fit(net, tmp_path, [BackboneFinetuning(1, train_bn=False)], 2, norm_group=2) == 8
    assert net.backbone[1].weight.requires_grad
    assert not torch.equal(net.backbone[0].weight, before)
