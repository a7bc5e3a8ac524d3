"""`resume_from=` and `config=`, against unbroken runs whose schedule is the two joined."""

import shutil
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim import lr_scheduler as schedules

from samestep.errors import CheckpointError, InputError
from tests.lightning_adapter.fitting import Tagging, loader, make_trainer
from tests.reference import assert_close, sentences

pytestmark = pytest.mark.filterwarnings(
    "ignore:Checkpoint directory",
    "ignore:The CosineAnnealingLR is made",
    "ignore:The dirpath has",
    "ignore:Using ModelCheckpoint with manual",
)

STEP = partial(schedules.StepLR, step_size=3, gamma=0.5)
COSINE = partial(schedules.CosineAnnealingLR, T_max=10)
STAGED = {1: 12, 5: 7}


class Scheduled(Tagging):
    def __init__(self, rate, schedule, interval, by_hand):
        super().__init__()
        self.rate, self.schedule, self.interval, self.by_hand = rate, schedule, interval, by_hand
        self.rates = []

    def on_train_batch_start(self, *_):
        group = self.trainer.optimizers[0].param_groups[0]
        if self.by_hand:
            group["lr"] = self.by_hand[self.global_step]
        self.rates.append(group["lr"])

    def validation_step(self, batch, batch_idx):
        self.log("worsening", float(self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.rate)
        if not self.schedule:
            return optimizer
        config = {"scheduler": self.schedule(optimizer), "interval": self.interval}
        return [optimizer], [config | {"monitor": "worsening"}]


def saver(folder, **options):
    every = {"every_n_train_steps": 1, "save_top_k": -1, "save_last": True}
    return ModelCheckpoint(folder, "{step}", **options or every)


def run(folder, rate=0.1, schedule=None, interval="step", *, by_hand=None, resume=None, **keywords):
    """Three steps an epoch. Returns the weights, and the rates of the steps that it made."""
    module = Scheduled(rate, schedule, interval, by_hand)
    options = {"max_steps": 8, "callbacks": [saver(folder)]} | keywords.pop("options", {})
    trainer = make_trainer({"batch_size": 12, "count": module.count} | keywords, **options)
    data = sentences(30)
    trainer.fit(module, loader(data, shuffle=True), loader(data[:4]), ckpt_path=resume)
    return torch.cat([each.detach().flatten() for each in module.parameters()]), module.rates


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    rates = run(folder, schedule=STEP, config={"width": 8}, options={"max_steps": 6})[1]
    before = files(folder)
    yield folder, rates
    assert files(folder) == before


@pytest.mark.parametrize(
    ("schedule", "interval"),
    [(COSINE, "step"), (partial(schedules.ReduceLROnPlateau, patience=0), "epoch")],
)
def test_a_branch_with_an_unchanged_script_is_the_unbroken_run(tmp_path, schedule, interval):
    weights, rates = run(tmp_path / "a", 0.1, schedule, interval)
    assert len(set(rates)) > 1
    for step in (3, 4):
        origin = tmp_path / "a" / f"step={step}.ckpt"
        found = run(tmp_path / f"b{step}", 0.1, schedule, interval, resume_from=origin)
        assert_close(found, (weights, rates[step:]), 0)


@pytest.mark.parametrize(
    ("rate", "schedule", "interval", "step"),
    [
        (0.05, COSINE, "step", 4),
        (0.05, STEP, "step", 3),
        (0.1, None, "step", 4),
        (0.1, partial(schedules.ExponentialLR, gamma=0.3), "epoch", 3),
        (0.1, partial(schedules.ExponentialLR, gamma=0.3), "epoch", 5),
    ],
)
def test_the_scripts_schedule_counts_from_step_1(tmp_path, parent, rate, schedule, interval, step):
    own = run(tmp_path / "own", rate, schedule, interval)[1]
    expected = run(tmp_path / "whole", by_hand=parent[1][:step] + own[step:])[0]
    origin = parent[0] / f"step={step}.ckpt"
    found = run(tmp_path / "b", rate, schedule, interval, resume_from=origin)
    assert_close(found, (expected, own[step:]))


def cooled(folder, origin, **keywords):
    return run(folder, 0.05, COSINE, batch_size=STAGED, resume_from=origin, **keywords)


def test_a_branch_changes_its_size_on_two_ranks(tmp_path, parent, ranks):
    own = run(tmp_path / "own", 0.05, COSINE)[1]
    expected = run(tmp_path / "whole", by_hand=parent[1][:4] + own[4:], batch_size=STAGED)[0]
    for found in ranks(2, cooled, tmp_path / "b", parent[0] / "step=4.ckpt"):
        assert_close(found, (expected, own[4:]))


@pytest.mark.parametrize("resume", [None, "last"])
def test_the_branchs_script_resumes_the_branch(tmp_path, parent, resume):
    (origin := tmp_path / "a").mkdir()
    for name in ("step=4.ckpt", "step=2.ckpt"):  # The latest is not the last written.
        shutil.copy(parent[0] / name, origin)
    weights, rates = cooled(tmp_path / "whole", origin)
    cooled(tmp_path / "b", origin, resume=resume, options={"max_steps": 6})
    shutil.rmtree(origin)
    assert_close(cooled(tmp_path / "b", origin, resume=resume), (weights, rates[2:]), 0)
    with pytest.raises(CheckpointError, match=r"began with other settings.*`resume_from=`"):
        run(tmp_path / "b", batch_size=STAGED, resume_from=origin, resume=resume)


def test_another_runs_checkpoint_is_not_resumed_as_the_branch(tmp_path, parent):
    with pytest.raises(CheckpointError, match="belongs to a run that began at step 1"):
        cooled(tmp_path, parent[0] / "step=4.ckpt", resume=parent[0] / "last.ckpt")


def test_a_link_may_follow_the_parent(tmp_path, parent):
    (link := tmp_path / "a" / "last.ckpt").parent.mkdir()
    link.symlink_to(parent[0] / "step=4.ckpt")
    cooled(tmp_path / "b", link, options={"max_steps": 6})
    link.unlink()
    link.symlink_to(parent[0] / "step=5.ckpt")
    assert len(cooled(tmp_path / "b", link)[1]) == 2


def test_lightnings_own_folders(tmp_path):
    def fit(version, steps, **keywords):
        options = {"logger": CSVLogger(tmp_path, version=version), "max_steps": steps}
        return run(None, options=options, **keywords)[1]

    logs = tmp_path / "lightning_logs"
    fit(None, 2)
    before = files(logs / "version_0")
    with pytest.raises(InputError, match="Give the branch a new directory"):
        fit(0, 4, resume_from=logs / "version_0" / "checkpoints" / "last.ckpt")
    assert len(fit(None, 5, resume_from=logs / "version_0", config={"cool": True})) == 3
    assert files(logs / "version_0") == before
    assert "cool: true" in (logs / "version_1" / "hparams.yaml").read_text()
    with pytest.raises(InputError, match="several fits: version_0, version_1"):
        run(tmp_path / "b", resume_from=logs)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_size": {1: 12, 4: 7}}, "batch_size was 12.*differs at step 4"),
        ({"seed": 1}, "seed was .*, now 1"),
        ({"schedule": partial(schedules.CosineAnnealingLR, T_max=4)}, "counts from the start"),
    ],
)
def test_what_a_branch_refuses(tmp_path, parent, keywords, message):
    with pytest.raises(CheckpointError, match=message):
        run(tmp_path, **{"resume_from": parent[0] / "step=4.ckpt"} | keywords)
    assert not files(tmp_path)


def test_a_parent_that_stopped_early_goes_on_and_keeps_its_best(tmp_path):
    def fit(folder, **keywords):
        best = saver(folder, monitor="worsening", mode="max", save_last=True)
        options = {"max_steps": 30, "callbacks": [EarlyStopping("worsening", patience=1), best]}
        return len(run(folder, options=options, **keywords)[1]), best.best_model_path

    assert fit(tmp_path / "a")[0] == 6
    before = files(tmp_path / "a")
    steps, best = fit(tmp_path / "a" / ".." / "b", resume_from=tmp_path / "a")
    assert (steps, best) == (6, str(tmp_path / "b" / "step=12.ckpt"))
    assert files(tmp_path / "a") == before


def test_a_config_is_compared_on_a_resume(tmp_path, parent):
    resume = partial(run, tmp_path, schedule=STEP, resume=parent[0] / "step=4.ckpt")
    with pytest.raises(CheckpointError, match=r"`width` was 8, now 9.*`resume_from=`"):
        resume(config={"width": 9})
    assert len(resume(config={"width": 8, "devices": 2, "ckpt_path": "last"})[1]) == 4


class ByHand(Scheduled):
    def __init__(self, *arguments):
        super().__init__(*arguments, "step", None)
        self.automatic_optimization = False

    def training_step(self, step, batch_idx):
        self.optimizers().zero_grad()
        step.backward(self.loss)
        self.optimizers().step()
        if self.schedule and batch_idx == 0:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.rate)
        return [optimizer], [self.schedule(optimizer)] if self.schedule else []


def test_a_scheduler_that_is_stepped_by_hand_keeps_its_parents_count(tmp_path):
    def fit(name, *arguments, **keywords):
        module = ByHand(*arguments)
        strategy = {"batch_size": 12, "count": module.count} | keywords
        trainer = make_trainer(strategy, max_steps=8, callbacks=[saver(tmp_path / name)])
        trainer.fit(module, loader(sentences(30)))
        return module.rates

    fit("a", 0.1, STEP)
    assert (
        fit("b", 0.2, COSINE, resume_from=tmp_path / "a/step=5.ckpt") == fit("c", 0.2, COSINE)[5:]
    )
    fit("d", 0.1, None)
    with pytest.raises(CheckpointError, match="your own code steps the CosineAnnealingLR"):
        fit("e", 0.2, COSINE, resume_from=tmp_path / "d/step=5.ckpt")


def test_a_layer_that_a_callback_has_unfrozen_goes_on_as_it_was(tmp_path):
    class Unfreezing(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(next(module.net.children()))

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 0:
                self.unfreeze_and_add_param_group(next(module.net.children()), optimizer)

    class Rest(Scheduled):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(
                [p for p in self.parameters() if p.requires_grad], self.rate
            )
            return [optimizer], [{"scheduler": STEP(optimizer), "interval": "step"}]

    last_rates = {}

    def fit(name, resume=None, rate=0.1, unfreezes=True, **keywords):
        module = Rest(rate, None, None, None)
        callbacks = [Unfreezing()] * unfreezes + [saver(tmp_path / name)]
        strategy = {"batch_size": 12, "count": module.count} | keywords
        trainer = make_trainer(strategy, max_steps=8, callbacks=callbacks)
        trainer.fit(module, loader(sentences(30)), ckpt_path=resume)
        last_rates[name] = [group["lr"] for group in trainer.optimizers[0].param_groups]
        return module.net.state_dict()

    unbroken = fit("a")
    assert_close(fit("b", resume_from=tmp_path / "a" / "step=5.ckpt"), unbroken, 0)
    assert_close(fit("c", tmp_path / "b" / "step=7.ckpt"), unbroken, 0)
    fit("d", rate=0.05, resume_from=tmp_path / "a" / "step=5.ckpt")
    assert last_rates["d"] == pytest.approx([rate / 2 for rate in last_rates["a"]])
    with pytest.raises(CheckpointError, match="keep the callbacks that add any"):
        fit("e", unfreezes=False, resume_from=tmp_path / "a" / "step=5.ckpt")
