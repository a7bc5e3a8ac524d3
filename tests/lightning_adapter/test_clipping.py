"""The engine clips in Lightning's place only where nobody can tell. The reference is Lightning."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from samestep.errors import InputError
from samestep.lightning import SameStepStrategy
from tests.reference import assert_close

_generator = torch.Generator().manual_seed(0)
DATA = TensorDataset(*torch.randn(2, 18, 4, generator=_generator, dtype=torch.float64))


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).double()

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def meddle(module):
    """Through `.data`, which no version counter sees."""
    module.net[0].weight.grad.data.mul_(7)


class AfterBackward(Plain):
    def on_after_backward(self):
        meddle(self)


class BeforeStep(Plain):
    def on_before_optimizer_step(self, optimizer):
        meddle(self)


class InheritsHook(BeforeStep):
    pass


class OwnClipping(Plain):
    def configure_gradient_clipping(self, optimizer, **settings):
        meddle(self)
        self.clip_gradients(optimizer, **settings)


class OwnClosure(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(lambda: (closure(), meddle(self))[0])


class PartlyOptimized(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net[0].parameters(), lr=0.5)


class ChangesTheLimit(Plain):
    def on_train_batch_end(self, *_):
        self.trainer.gradient_clip_val = [None, 0.02, 0.3][self.global_step % 3]


class SetsTheLimitInTheStep(Plain):
    def training_step(self, batch):
        self.trainer.gradient_clip_val = 0.02 * (1 + self.global_step)
        return super().training_step(batch)


class SetsTheLimitBeforeBackward(Plain):
    def on_before_backward(self, loss):
        self.trainer.gradient_clip_val = 0.02 * (1 + self.global_step)


class HoldsOneTwice(Plain):
    def configure_optimizers(self):
        with pytest.warns(UserWarning, match="duplicate"):
            return torch.optim.SGD([*self.parameters(), self.net[0].weight], lr=0.5)


class UnfreezesInTheStep(Plain):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def training_step(self, batch):
        if self.global_step == 2:
            self.net[0].requires_grad_()
        return super().training_step(batch)


class Meddler(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        meddle(module)


class MaxNorm(Precision):
    def clip_grad_by_norm(self, optimizer, clip_val):
        nn.utils.clip_grad_norm_(self.main_params(optimizer), clip_val, torch.inf)


CASES = {
    kind.__name__: (kind, dict)
    for kind in (
        Plain,
        AfterBackward,
        InheritsHook,
        OwnClipping,
        OwnClosure,
        PartlyOptimized,
        ChangesTheLimit,
        SetsTheLimitInTheStep,
        SetsTheLimitBeforeBackward,
        HoldsOneTwice,
        UnfreezesInTheStep,
    )
} | {
    "callback": (Plain, lambda: {"callbacks": [Meddler()]}),
    "lambda": (
        Plain,
        lambda: {"callbacks": [LambdaCallback(on_after_backward=lambda _, m: meddle(m))]},
    ),
    "plugin": (Plain, lambda: {"plugins": [MaxNorm()]}),
    "by value": (Plain, lambda: {"gradient_clip_algorithm": "value"}),
    "zero": (Plain, lambda: {"gradient_clip_val": 0}),
    "never reached": (Plain, lambda: {"gradient_clip_val": 100}),
}


def fit(module, rows, strategy, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    options = {"gradient_clip_val": 0.05, "max_epochs": 2} | quiet | options
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, **options)
    trainer.fit(module, DataLoader(DATA, rows))
    return trainer


@pytest.mark.parametrize("case", CASES)
def test_clipping_is_lightnings(case):
    kind, options = CASES[case]
    ours, stock = kind(), kind()
    fit(ours, 4, SameStepStrategy(batch_size=6), **options())
    fit(stock, 6, "auto", **options())
    assert_close(ours.state_dict(), stock.state_dict())


def test_a_hook_that_a_class_gains_after_a_fit_is_seen():
    class Late(Plain):
        pass

    fit(Late(), 4, SameStepStrategy(batch_size=6))
    Late.on_after_backward = meddle
    fit(ours := Late(), 4, SameStepStrategy(batch_size=6))
    fit(stock := Late(), 6, "auto")
    assert_close(ours.state_dict(), stock.state_dict())


def test_a_parameter_made_in_the_step_is_refused():
    class Grows(Plain):
        def training_step(self, batch):
            self.optimizers().add_param_group({"params": nn.Parameter(torch.randn(1))})
            return super().training_step(batch)

    with pytest.raises(InputError, match="Make them in a hook"):
        fit(Grows(), 4, SameStepStrategy(batch_size=6))


def test_the_norm_is_computed_once_a_step_and_lightning_is_left_as_it_was():
    with torch.profiler.profile() as profile:
        trainer = fit(Plain(), 4, SameStepStrategy(batch_size=6))
    assert [event.name for event in profile.events()].count("aten::_foreach_norm") == 6
    assert "clip_grad_by_norm" not in vars(trainer.precision_plugin)
    assert "run" not in vars(trainer.fit_loop)
