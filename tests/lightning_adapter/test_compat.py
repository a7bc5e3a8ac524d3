"""The private names in `samestep.lightning.compat`, and Lightnings that work otherwise."""

import inspect
import re
import sys
import textwrap
from importlib import import_module
from itertools import chain

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader

import samestep as ss
from samestep.lightning import compat, upstream
from samestep.lightning.ranks import Ranks
from samestep.lightning.strategy import SameStep

OF_A_METRIC = ["_computed", "_forward_cache", "_forward_hooks", "_reductions", "_update_count"]
# Lightning 2.5.0 has neither, and needs nothing in their place.
OF_LATER_VERSIONS = ["_broadcast_sigterm_tensor", "_defer_save_until_validation"]
STRATEGIES = {
    "lightning.pytorch": "samestep.lightning",
    "pytorch_lightning": "samestep.lightning.pytorch_lightning",
}


@pytest.fixture(params=STRATEGIES)
def package(request):
    return import_module(request.param)


def program(package):
    """A module, and a function that fits it."""

    class Line(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, x):
            return (self.weight * x).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit():
        strategy = import_module(STRATEGIES[package.__name__]).SameStepStrategy(batch_size=4)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = package.Trainer(strategy=strategy, accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(module, DataLoader(torch.arange(8.0), 3))

    return (module := Line()), fit


def test_the_installed_lightning_is_accepted(package):
    module, fit = program(package)
    fit()
    assert module.weight.item() == pytest.approx(1 - 0.15 - 0.55)
    stages = compat.module_of(module.trainer, "loops.fit_loop").RestartStage
    assert stages.RESTARTED_MID_EPOCH == "restarted_mid_epoch"
    if not package.__version__.startswith("2.5"):
        assert module.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor
        assert package.callbacks.ModelCheckpoint()._defer_save_until_validation is False
        reasons = package.callbacks.early_stopping.EarlyStoppingReason
        assert reasons.PATIENCE_EXHAUSTED.value == compat.OUT_OF_PATIENCE


def test_a_closure_of_ones_own_may_replace_the_gradient(package):
    module, fit = program(package)

    def optimizer_step(epoch, batch_idx, optimizer, closure):
        def doubled():
            closure()
            module.weight.grad = 2 * module.weight.grad

        optimizer.step(doubled)

    module.optimizer_step = optimizer_step
    fit()
    assert module.weight.item() == pytest.approx(1 - 0.3 - 1.1)


def find(package, path):
    home, _, name = path.partition(":")
    return getattr(import_module(f"{package.__name__}.{home}"), name)


def rewrite(monkeypatch, owner, name, old, new):
    """Change the source of one of Lightning's methods, as a release might."""
    method = inspect.unwrap(getattr(owner, name))
    source = textwrap.dedent(inspect.getsource(method))
    assert old in source
    made = {}
    exec(source.replace(old, new), vars(sys.modules[method.__module__]), made)
    monkeypatch.setattr(owner, name, made[name])


def assert_stops(package, change):
    module, fit = program(package)
    version = re.escape(f"{package.__name__} {package.__version__}")
    with pytest.raises(ss.SamestepError, match=f"cannot run on {version}: .*{change}"):
        fit()
    return module.weight.item()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("strategies:Strategy", "_setup_model"),
        ("strategies:Strategy", "load_optimizer_state_dict"),
        ("loops:_EvaluationLoop", "_store_dataloader_outputs"),
        ("core:LightningModule", "_on_before_batch_transfer"),
        ("callbacks:ModelCheckpoint", "_save_last_checkpoint"),
    ],
)
def test_a_name_that_is_gone_stops_at_the_start(package, monkeypatch, owner, name):
    for kind in (find(package, owner), package.strategies.DDPStrategy):
        if name in vars(kind):
            monkeypatch.delattr(kind, name)
    assert assert_stops(package, name) == 1


@pytest.mark.parametrize(
    ("owner", "method", "hook"),
    [
        ("loops:_EvaluationLoop", "_evaluation_step", "batch_to_device"),
        ("loops:_TrainingEpochLoop", "advance", "_on_before_batch_transfer"),
        ("loops:_FitLoop", "on_run_start", "on_train_start"),
        (
            "trainer.connectors.checkpoint_connector:_CheckpointConnector",
            "restore_optimizers",
            "load_optimizer_state_dict",
        ),
    ],
)
def test_so_does_a_hook_that_is_no_longer_called(package, monkeypatch, owner, method, hook):
    rewrite(monkeypatch, find(package, owner), method, hook, f"{hook}_v2")
    assert assert_stops(package, f"no longer uses `{hook}`") == 1


def test_so_does_another_order_of_calls(package, monkeypatch):
    closure = find(package, "loops.optimization.automatic:Closure")
    last = "    return step_output"
    rewrite(monkeypatch, closure, "closure", last, f"    self._zero_grad_fn()\n{last}")
    assert assert_stops(package, "clears the gradients after `backward`") == 1


@pytest.mark.parametrize(
    ("method", "old", "new", "hook"),
    [
        (
            "_make_backward_fn",
            'call._call_strategy_hook(self.trainer, "backward", loss, optimizer)',
            "loss.requires_grad_().backward()",
            "backward",
        ),
        ("_training_step", "_call_strategy_hook", "_call_lightning_module_hook", "training_step"),
    ],
)
def test_so_does_a_call_that_passes_the_strategy(package, monkeypatch, method, old, new, hook):
    loop = find(package, "loops.optimization.automatic:_AutomaticOptimization")
    rewrite(monkeypatch, loop, method, old, new)
    assert assert_stops(package, f"passes over the strategy's `{hook}`") == 1


def test_so_does_fetching_ahead(package, monkeypatch):
    fetcher = find(package, "loops.fetchers:_DataFetcher")
    rewrite(monkeypatch, fetcher, "reset", "sized_len(self.combined_loader)", "None")
    assert assert_stops(package, "fetched before") == 1


def test_torchmetrics_has_each_name():
    assert set(OF_A_METRIC) <= vars(tm.MeanMetric()).keys()
    (window := tm.RunningMean(3)).update(1.0)
    assert compat.window_updates(window) == 1


def test_no_name_is_left_out(package):
    used = set(re.findall(r'[."(](_[a-z]\w*)', inspect.getsource(compat))) - vars(compat).keys()
    checked = ".".join([*upstream.OF_THE_TRAINER, *upstream.OF_THE_PACKAGE]).split(".")
    assert used - {"_getframe", "_num_vals_seen"} <= {*checked, *OF_A_METRIC, *OF_LATER_VERSIONS}
    own = {name for name in (*vars(SameStep), *vars(Ranks)) if not name.startswith("__")}
    overridden = own & set(dir(package.strategies.DDPStrategy))
    assert overridden == set(chain(*upstream.CALLED.values()))
