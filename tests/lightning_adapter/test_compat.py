"""The private names in `samestep.lightning.compat`, against the installed libraries."""

import inspect
import re
from importlib import import_module
from operator import attrgetter

import pytest
import torchmetrics as tm

from samestep.lightning import compat
from samestep.lightning.ranks import Ranks

OF_THE_TRAINER = [
    "_accelerator_connector.use_distributed_sampler",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_signal_connector._sigterm_notifier_fn",
    "_signal_connector._slurm_sigusr_handler_fn",
    "_signal_connector.received_sigterm",
    "_results",
    "fit_loop._data_fetcher",
    "fit_loop._restart_stage",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._broadcast_sigterm_tensor",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._skip_next_val",
    "test_loop._logged_outputs",
    "test_loop._results",
    "test_loop._store_dataloader_outputs",
    "strategy._layer_sync",
    "strategy._start_method",
]
OF_THE_PACKAGE = [
    "LightningModule._on_before_batch_transfer",
    "callbacks.ModelCheckpoint._save_last_checkpoint",
    "trainer.call._call_callback_hooks",
    "trainer.call._call_lightning_module_hook",
    "trainer.call._interrupt",
]
OF_A_METRIC = ["_computed", "_forward_cache", "_forward_hooks", "_reductions", "_update_count"]
OTHERS = ["_device_mesh", "_defer_save_until_validation", "_num_vals_seen"]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_has_each_name(name):
    package = import_module(name)
    trainer = package.Trainer(strategy="ddp", accelerator="cpu", logger=False)
    attrgetter(*OF_THE_TRAINER)(trainer)
    attrgetter(*OF_THE_PACKAGE)(package)
    assert package.callbacks.ModelCheckpoint()._defer_save_until_validation is False
    assert package.LightningModule()._device_mesh is None
    loops = compat.module_of(trainer, "loops.fit_loop")
    assert loops.RestartStage.RESTARTED_MID_EPOCH == "restarted_mid_epoch"
    calls = package.trainer.call
    assert {"hook_name", "args", "callback"} <= set(calls._call_callback_hooks.__code__.co_varnames)
    assert "pl_module" in calls._call_lightning_module_hook.__code__.co_varnames
    for hook in ("_configure_launcher", "_setup_model"):
        assert hook in vars(Ranks).keys() & dir(trainer.strategy)


def test_torchmetrics_has_each_name():
    assert set(OF_A_METRIC) <= vars(tm.MeanMetric()).keys()
    (window := tm.RunningMean(3)).update(1.0)
    assert compat.window_updates(window) == 1


def test_no_name_is_left_out():
    used = set(re.findall(r'[."(](_[a-z]\w*)', inspect.getsource(compat))) - vars(compat).keys()
    pinned = ".".join(OF_THE_TRAINER + OF_THE_PACKAGE + OF_A_METRIC + OTHERS).split(".")
    assert used - {"_getframe"} <= set(pinned)
