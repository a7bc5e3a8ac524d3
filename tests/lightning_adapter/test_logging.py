"""Q1 and Q3: what `self.log` records, and where the loggers plot it."""

import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch.utils.data import DataLoader, DistributedSampler

from samestep import Plan, SamestepError, SamestepWarning
from samestep.distributed.communicator import Communicator
from tests import reference
from tests.lightning_adapter.fitting import (
    Tagging,
    assert_curve,
    column,
    fit,
    loader,
    make_trainer,
    on,
)
from tests.loggers.readers import offline_wandb, tensorboard_curves, wandb_curves, wandb_files
from tests.tagging import steps_of


def test_tensorboard_wandb_and_checkpoints_mean_the_same_step(tmp_path):
    data = reference.sentences(31)
    with offline_wandb(tmp_path) as wandb:
        loggers = [TensorBoardLogger(tmp_path), WandbLogger(save_dir=tmp_path, offline=True)]
        saver = ModelCheckpoint(tmp_path, "{step}-{loss_step}", every_n_train_steps=4)
        fit(
            Tagging(),
            loader(data),
            {"batch_size": 12},
            val=loader(data, 8),
            val_check_interval=2,
            max_epochs=2,
            logger=loggers,
            callbacks=[LearningRateMonitor(), saver],
        )
        wandb.finish()
    steps = steps_of(Plan(31, batch_size=12, epochs=2, shuffle=False))
    _, rows = reference.train(data, steps, validation=data)
    expected = {
        "loss_step": column(rows, "loss"),
        "lr-SGD": column(rows, "lr"),
        "val_loss": column(rows, "validation", every=2),
    }
    [run] = wandb_files(tmp_path)
    in_wandb, in_tensorboard = wandb_curves(run), tensorboard_curves(loggers[0].log_dir)
    for name, values in expected.items():
        assert_curve(in_wandb[name], values)
        # Event files hold float32.
        assert_curve(in_tensorboard[name], {n: torch.tensor(y).item() for n, y in values.items()})
    [saved] = tmp_path.glob("*.ckpt")
    step, loss = saved.stem.split("-")
    assert step == "step=4"
    assert float(loss.removeprefix("loss_step=")) == pytest.approx(rows[3]["loss"], abs=1e-12)


class Squares(L.LightningModule):
    """Sample i has the loss i * i."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.mean = tm.MeanMetric()

    def training_step(self, x, batch_idx):
        loss = (self.scale * x * x).mean()
        self.log("loss", loss)
        self.log("total", x.sum(), reduce_fx="sum", on_epoch=True)
        self.log_dict({"most": x.max()}, reduce_fx=torch.max)
        self.log("even", x[x % 2 == 0].mean(), batch_size=int((x % 2 == 0).sum()))
        if 8 in x:
            self.log("rare", 8.0)
        return loss

    def validation_step(self, x, batch_idx, dataloader_idx=0):
        self.log("plain", (x * x).mean())
        self.log("synced", (x * x).mean(), sync_dist=True, on_step=True)
        self.mean.update(x * x)
        self.log("metric", self.mean, add_dataloader_idx=True)

    def test_step(self, x, batch_idx, dataloader_idx):
        self.log("plain", (x * x).mean())

    def on_validation_batch_end(self, outputs, x, batch_idx):
        self.log("in_a_hook", (x * x).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


NINE = torch.arange(9, dtype=torch.float64)


class Averaged(Squares):
    """Feeds each batch's mean loss to a MeanMetric, as many project templates do."""

    def __init__(self):
        super().__init__()
        self.train_loss = tm.MeanMetric()

    def training_step(self, x, batch_idx):
        loss = (self.scale * x * x).mean()
        self.train_loss(loss)
        self.log("train", self.train_loss, on_epoch=True)
        return loss

    def validation_step(self, x, batch_idx):
        self.mean.update((x * x).mean().item())
        self.log("val", self.mean)

    on_validation_batch_end = L.LightningModule.on_validation_batch_end


@pytest.mark.parametrize("processes", [1, 2])
def test_a_mean_metric_of_batch_means_counts_each_sample_once(ranks, processes):
    def run():
        trainer = make_trainer({"batch_size": 7}, max_epochs=1)
        trainer.fit(Averaged(), DataLoader(NINE, 3), DataLoader(NINE, 6))
        return trainer.logger.curves

    for curves in on(ranks, processes, run):
        assert [y for _, y in curves["train_step"]] == pytest.approx([91 / 7, 113 / 2])
        for name in ("train_epoch", "val"):
            assert curves[name] == [(1, pytest.approx(204 / 9))]


class Batches(list):
    sampler = None  # Lightning 2.5.0 itself fails on an evaluation's batch sampler without one.


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_nine_samples_count_once_in_training_validation_and_test(ranks, processes):
    def run():
        trainer, module = make_trainer({"batch_size": 9}, max_epochs=1), Squares()
        trainer.fit(module, DataLoader(NINE, 2), DataLoader(NINE, 6))
        fitted = {name: value.item() for name, value in trainer.callback_metrics.items()}
        shard = DistributedSampler(NINE, processes, trainer.global_rank)
        loaders = [
            DataLoader(NINE, 1, sampler=shard),
            DataLoader(NINE, batch_sampler=Batches([[8, 0, 1], [3], [2, 4, 5, 6, 7]])),
            DataLoader(NINE, batch_sampler=Batches([list(shard)])),
            DataLoader(NINE, 2, sampler=[1, 2, 3]),
        ]
        predicted = trainer.predict(Doubler(), DataLoader(NINE, 2))
        return fitted, trainer.test(module, loaders, verbose=False), torch.cat(predicted).tolist()

    results = on(ranks, processes, run)
    for fitted, tested, _ in results:
        for name in ("loss", "plain", "synced", "synced_epoch", "in_a_hook"):
            assert fitted[name] == pytest.approx(204 / 9, abs=1e-12), name
        assert fitted["metric"] == pytest.approx(204 / 9)
        others = [fitted[name] for name in ("total_step", "total_epoch", "most", "even", "rare")]
        assert others == [36, 36, 8, 4, 8]
        means = [row[f"plain/dataloader_idx_{nth}"] for nth, row in enumerate(tested)]
        assert means == pytest.approx([204 / 9] * 3 + [14 / 3], abs=1e-12)
    assert sorted(x for *_, own in results for x in own) == (2 * NINE).tolist()


class Doubler(L.LightningModule):
    def forward(self, x):
        return 2 * x


SCORES = torch.rand(34, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(34) % 3 % 2
LABELS[-1] = 1  # The last step has two samples, so one of three ranks has none.
SCORED = list(zip(SCORES, LABELS, strict=True))


def measures(part):
    truth, guess = LABELS[part], SCORES[part] > 0.5
    accuracy, f1 = accuracy_score(truth, guess), f1_score(truth, guess)
    return {"acc": accuracy, "f1": f1, "auroc": roc_auc_score(truth, SCORES[part])}


class Scores(L.LightningModule):
    """Its samples are scores with their labels, so every metric is known in advance."""

    def __init__(self, fails):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        kind = tm.classification
        self.several = tm.MetricCollection(
            {"acc": kind.BinaryAccuracy(), "f1": kind.BinaryF1Score()}
        )
        self.auroc, self.val_auroc = kind.BinaryAUROC(), kind.BinaryAUROC()
        self.called = kind.BinaryF1Score()
        self.errors = 1 - kind.BinaryAccuracy()
        self.own = self.several.clone(prefix="own_", postfix="_epoch")
        self.fails = fails

    def training_step(self, batch, batch_idx):
        self.several(*batch)
        self.auroc(*batch)
        self.own.update(*batch)
        self.errors(*batch)
        self.log_dict(self.several, on_step=True, on_epoch=True)
        self.log("auroc", self.auroc, on_epoch=True)
        self.log("errors", self.errors)
        self.log("called", self.called(*batch))
        if self.fails and self.global_step == 1 and len(batch[0]) > 3:
            raise torch.OutOfMemoryError
        return (self.weight * batch[0]).mean()

    def on_train_epoch_end(self):
        self.log_dict(self.own.compute(), sync_dist=True)
        self.own.reset()

    def validation_step(self, batch, batch_idx):
        self.log("val_auroc", self.val_auroc(*batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples", "ignore:.*out of memory")
@pytest.mark.parametrize(
    ("processes", "micro_batch", "fails"),
    [(1, 16, False), (1, 5, True), (3, 5, True), (3, 2, False)],
)
def test_torchmetrics_cover_the_whole_step_and_epoch(ranks, processes, micro_batch, fails):
    def run():
        trainer = make_trainer({"batch_size": 16}, max_epochs=2)
        samples = DataLoader(SCORED, micro_batch)
        trainer.fit(Scores(fails), samples, samples)
        return dict(trainer.logger.curves)

    steps = [measures(slice(start, start + 16)) for start in (0, 16, 32)] * 2
    expected = {f"{name}_step": [step[name] for step in steps] for name in steps[0]}
    expected |= {f"{name}_epoch": [value] * 2 for name, value in measures(slice(34)).items()}
    expected |= {"called": expected["f1_step"], "val_auroc": expected["auroc_epoch"]}
    expected |= {"errors": [1 - accuracy for accuracy in expected["acc_step"]]}
    for curves in on(ranks, processes, run):
        for name, values in expected.items():
            assert [y for _, y in curves[name]] == pytest.approx(values, abs=1e-6), name


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 1)])
def test_a_resumed_epochs_metrics_cover_all_of_it(ranks, tmp_path, before, after):
    def run(resume=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = make_trainer({"batch_size": 16}, max_epochs=1, callbacks=[saver])
        trainer.fit(Scores(fails=False), DataLoader(SCORED, 4), ckpt_path=resume)
        return {name: trainer.callback_metrics[f"{name}_epoch"].item() for name in expected}

    expected = measures(slice(34))
    expected |= {f"own_{name}": expected[name] for name in ("acc", "f1")}
    on(ranks, before, run)
    for values in on(ranks, after, run, tmp_path / "step=1.ckpt"):
        assert values == pytest.approx(expected, abs=1e-6)


class PerClass(Scores):
    """Logs the entries of a metric that returns a dict, and calls it twice before it does."""

    def __init__(self):
        super().__init__(fails=False)
        self.each = tm.ClasswiseWrapper(tm.F1Score("multiclass", num_classes=2, average=None))

    def validation_step(self, batch, batch_idx):
        guess, truth = (batch[0] > 0.5).long(), batch[1]
        own, opposite = self.each(guess, truth), self.each(1 - guess, truth)
        self.log_dict({f"own/{name}": value for name, value in own.items()})
        self.log_dict({f"opposite/{name}": value for name, value in opposite.items()})


@pytest.mark.parametrize("processes", [1, 2])
def test_every_value_that_a_metric_returns_covers_the_whole_loader(ranks, processes):
    def run():
        trainer = make_trainer({"batch_size": 16})
        return trainer.validate(PerClass(), DataLoader(SCORED, 5), verbose=False)[0]

    expected = {
        f"{name}/multiclassf1score_{label}": score
        for name, guess in {"own": SCORES > 0.5, "opposite": SCORES <= 0.5}.items()
        for label, score in enumerate(f1_score(LABELS, guess, average=None))
    }
    for values in on(ranks, processes, run):
        assert values == pytest.approx(expected, abs=1e-6)


class Gathering(Squares):
    """Collects an epoch's values itself, and logs from a hook that follows the step."""

    def on_train_batch_end(self, outputs, *_):
        self.log("from_a_hook", outputs["loss"], on_step=False, on_epoch=True, sync_dist=True)

    def on_validation_epoch_start(self):
        self.seen = []

    def validation_step(self, x, batch_idx):
        self.seen.append(x)

    def on_validation_epoch_end(self):
        self.gathered = self.all_gather(torch.cat(self.seen)).flatten().tolist()


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_hooks_that_gather_or_log_count_each_sample_once(ranks, processes):
    def run():
        trainer, module = make_trainer({"batch_size": 7}, max_epochs=1), Gathering()
        trainer.fit(module, DataLoader(NINE, 3), DataLoader(NINE, 2))
        return sorted(module.gathered), trainer.callback_metrics["from_a_hook"].item()

    assert on(ranks, processes, run) == [(NINE.tolist(), pytest.approx(204 / 9))] * processes


def test_a_configured_batch_size_does_not_weigh_the_loss_and_is_named_for_other_values():
    class Configured(Squares):
        def training_step(self, x, batch_idx):
            loss = (self.scale * x * x).mean()
            self.log_dict({"loss": loss, "x": x.mean()}, batch_size=5)
            return loss

    trainer = make_trainer({"batch_size": 9}, max_epochs=1)
    with pytest.warns(SamestepWarning, match="same `batch_size`") as caught:
        trainer.fit(Configured(), DataLoader(NINE, 5))
    assert [str(each.message)[:3] for each in caught if each.category is SamestepWarning] == ['"x"']
    assert trainer.callback_metrics["loss"].item() == pytest.approx(204 / 9, abs=1e-12)


class Hooked(Tagging):
    def on_fit_start(self):
        next(self.net.parameters()).register_hook(torch.clone)


class RunsOutOfMemory(Tagging):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.global_step == 1 and self.global_rank == 1 and len(batch[0]) > 3:
            raise torch.OutOfMemoryError
        return loss


def fit_and_list_messages(kind):
    with (
        mock.patch.object(
            Communicator, "exchange", autospec=True, side_effect=Communicator.exchange
        ) as exchange,
        warnings.catch_warnings(action="ignore", category=SamestepWarning),
    ):
        batches = loader(reference.sentences(36), 6)
        _, curves = fit(kind(), batches, {"batch_size": 12}, max_epochs=1)
    return curves, [call.args[1] for call in exchange.call_args_list if "step 3" in call.args[1]]


@pytest.mark.parametrize(
    ("kind", "more"),
    [(Tagging, []), (RunsOutOfMemory, []), (Hooked, ["step 3", "the logged values of step 3"])],
)
def test_logged_values_need_no_message_unless_a_hook_may_log_after_the_pass(ranks, kind, more):
    steps = steps_of(Plan(36, batch_size=12, epochs=1, shuffle=False))
    _, rows = reference.train(reference.sentences(36), steps)
    results = ranks(2, fit_and_list_messages, kind)
    assert_curve(results[0][0]["loss_step"], column(rows, "loss"))
    assert [messages for _, messages in results] == [["step 3", *more]] * 2


class FeedsAWindow(Tagging):
    def __init__(self):
        super().__init__()
        self.window = tm.RunningMean(3)

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            self.window.update(1.0)
        return super().training_step(batch, batch_idx)


class GainsAParameter(Tagging):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            self.trainer.optimizers[0].add_param_group(
                {"params": torch.nn.Parameter(torch.ones(1))}
            )
        return super().training_step(batch, batch_idx)


def fit_until_refused(kind, message):
    module = kind()
    module.on_before_optimizer_step = stepped = mock.Mock()
    strategy = {"batch_size": 12, "audit": False}
    with pytest.raises(SamestepError, match=message):
        fit(module, loader(reference.sentences(36)), strategy, max_epochs=1)
    return stepped.called


@pytest.mark.parametrize(
    ("kind", "message"), [(FeedsAWindow, "window of the metric"), (GainsAParameter, "New param")]
)
def test_one_ranks_refusal_stops_all_before_the_update(ranks, kind, message):
    assert ranks(2, fit_until_refused, kind, message) == [False, False]
