"""The rest of an unchanged Lightning program: loaders, hooks, precision and launchers."""

import os
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler, get_worker_info

from samestep import Plan, SamestepWarning
from tests import reference
from tests.lightning_adapter.fitting import Tagging, fit, loader, make_trainer, on
from tests.reference import assert_close, lengths_of, sentences
from tests.tagging import steps_of

EXAMPLE = Path(__file__).parents[2] / "examples/q1_q2_lightning.py"
DATA = sentences(31)
NUMBERS = torch.arange(23.0)


class Recording(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = {}

    def training_step(self, x, batch_idx):
        self.steps.setdefault(self.global_step, []).extend(x.tolist())
        return (self.weight * x).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def samples_seen(train, strategy=None, **options):
    module = Recording()
    make_trainer({"batch_size": 5} | (strategy or {}), max_epochs=2, **options).fit(module, train)
    return list(module.steps.values())


def test_the_loader_and_seed_everything_give_the_plans_defaults(monkeypatch):
    def plan(**options):
        return steps_of(Plan(23, batch_size=5, epochs=2, **options))

    dropping = DataLoader(NUMBERS, 2, shuffle=True, drop_last=True)
    assert samples_seen(dropping) == plan(tail="drop")
    assert samples_seen(dropping, {"tail": "flush", "shuffle": False}) == plan(shuffle=False)
    weighted = DataLoader(NUMBERS, 2, sampler=WeightedRandomSampler(NUMBERS, 23))
    assert samples_seen(weighted) == plan(sampling_weights=NUMBERS)
    limited = samples_seen(DataLoader(NUMBERS, 2, shuffle=True), limit_train_batches=2)
    assert limited == plan()[0:2] + plan()[5:7]
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert samples_seen(dropping) == plan(tail="drop", seed=7)


class Shifted(Dataset):
    by_worker = by_epoch = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return float(index + self.by_worker + self.by_epoch)


def start_worker(_):
    get_worker_info().dataset.by_worker = 100


class Shifter(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.by_epoch = 10 * trainer.current_epoch


def test_workers_are_started_as_the_loader_asks():
    train = DataLoader(Shifted(), 2, num_workers=1, worker_init_fn=start_worker)
    assert samples_seen(train, callbacks=[Shifter()]) == torch.arange(100, 120).view(4, 5).tolist()


class MaxTokens:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __iter__(self):
        return ([index, index + 1] for index in range(0, 30, 2))


@pytest.mark.parametrize(("sampler", "limit"), [(MaxTokens(max_tokens=30), 30), (MaxTokens(), 24)])
def test_a_max_tokens_sampler_is_replaced_and_gives_the_padded_limit(sampler, limit):
    class Watching(Tagging):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            sizes.append(batch[0].numel())
            return batch

    sizes, options = [], {"batch_tokens": 70, "lengths": lengths_of(DATA)}
    train = DataLoader(DATA, batch_sampler=sampler, collate_fn=reference.pad)
    with pytest.warns(SamestepWarning, match=f"MaxTokens is replaced.*micro_tokens={limit}"):
        state, _ = fit(Watching(), train, options, max_epochs=2)
    assert_close(state, reference.train(DATA, steps_of(Plan(31, **options, epochs=2)))[0])
    assert limit / 2 < max(sizes) <= limit


def test_lengths_cut_the_padding():
    def padded(**options):
        class Watching(Tagging):
            def on_after_batch_transfer(self, batch, dataloader_idx):
                sizes.append(batch[0].numel())
                return batch

        sizes = []
        fit(Watching(), loader(DATA, 4), {"batch_size": 31, **options}, max_epochs=1)
        return sum(sizes)

    assert padded(lengths=lengths_of(DATA)) < 1.2 * sum(lengths_of(DATA)) < padded()


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(NUMBERS, 2)

    def on_before_batch_transfer(self, x, dataloader_idx):
        return x.add_(100)

    def on_after_batch_transfer(self, x, dataloader_idx):
        return x * 2


class Hooks(L.Callback):
    def __init__(self):
        self.calls = Counter()
        self.batches, self.losses, self.gradients = [], [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append((batch_idx, batch.tolist()))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def on_before_zero_grad(self, *_):
        self.calls["zero"] += 1

    def on_before_backward(self, *_):
        self.calls["backward"] += 1

    def on_after_backward(self, trainer, module):
        self.gradients.append(module.weight.grad.item())


def test_hooks_get_real_batches_and_the_steps_gradient():
    module, hooks = Recording(), Hooks()
    trainer = make_trainer({"batch_size": 6}, max_steps=2, callbacks=[hooks], precision="64-true")
    with pytest.warns(SamestepWarning, match="runs once a step") as caught:
        trainer.fit(module, Data())
    [notice] = [str(each.message) for each in caught if each.category is SamestepWarning]
    assert "Hooks.on_train_batch_start" in notice
    assert list(module.steps.values()) == [list(range(200, 212, 2)), list(range(212, 224, 2))]
    assert hooks.batches == [(0, [200, 202]), (1, [212, 214])]
    assert hooks.gradients == pytest.approx([205, 217])
    assert hooks.losses == pytest.approx([205, 217 * (1 - 0.205)])
    assert hooks.calls == {"zero": 2, "backward": 2}


@pytest.mark.filterwarnings("ignore:.*has no targets at all")
@pytest.mark.parametrize("processes", [1, 2])
def test_no_step_is_lost_to_fp16(ranks, processes):
    data = sentences(9)

    def run():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        options = {"max_epochs": 2, "gradient_clip_val": 0.5, "plugins": plugins}
        state, _ = fit(Tagging().float(), loader(data), {"batch_size": 4}, **options)
        return {name: value.double() for name, value in state.items()}, scaler.get_scale()

    steps = steps_of(Plan(9, batch_size=4, epochs=2, shuffle=False))
    for state, scale in on(ranks, processes, run):
        assert scale < 2**24
        assert_close(state, reference.train(data, steps, clip_norm=0.5)[0], 2e-3)


def test_lbfgs_sees_the_whole_step_each_time():
    class Fitting(Tagging):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.net.parameters(), lr=0.1, max_iter=3)

    model = reference.tagger()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := reference.whole_loss(model, DATA)).backward()
        return loss

    optimizer.step(closure)
    state, _ = fit(Fitting(), loader(DATA, 8), {"batch_size": 31}, max_steps=1)
    assert_close(state, model.state_dict())


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({"val_check_interval": 0.5}, [2, 4, 6, 8]),
        ({"check_val_every_n_epoch": 2}, [8]),
        pytest.param(
            {"val_check_interval": "01:00:00:00"},
            [],
            marks=pytest.mark.skipif(L.__version__.startswith("2.5"), reason="new in 2.6"),
        ),
        ({"reload_dataloaders_every_n_epochs": 1}, [4, 8]),
    ],
)
def test_lightnings_other_intervals(options, validated):
    train, val = loader(DATA), loader(DATA, 31)
    state, curves = fit(Tagging(), train, {"batch_size": 8}, val=val, max_epochs=2, **options)
    steps = steps_of(Plan(31, batch_size=8, epochs=2, shuffle=False))
    assert_close(state, reference.train(DATA, steps)[0])
    assert [x + 1 for x, _ in curves.get("val_loss", [])] == validated


def test_the_lr_finder_and_the_progress_bar_leave_the_plan_as_it_is(tmp_path):
    module, train = Recording(), DataLoader(NUMBERS, 2, shuffle=True)
    options = {"max_epochs": 2, "default_root_dir": tmp_path, "enable_progress_bar": True}
    trainer = make_trainer({"batch_size": 5, "tail": "carry"}, **options)
    Tuner(trainer).lr_find(module, train, num_training=7, max_lr=1e-4, update_attr=False)
    module.steps.clear()
    random_state = torch.get_rng_state()
    trainer.fit(module, train)
    assert list(module.steps.values()) == steps_of(Plan(23, batch_size=5, epochs=2, tail="carry"))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_pytorch_lightning_has_a_class_of_its_own():
    import pytorch_lightning as pl

    from samestep import lightning as unified
    from samestep.lightning.pytorch_lightning import SameStepStrategy

    class Standalone(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.weights = reference.tagger(), None

        loss, count = Tagging.loss, Tagging.count
        training_step, configure_optimizers = Tagging.training_step, Tagging.configure_optimizers

    module = Standalone()
    strategy = SameStepStrategy(batch_size=12, tail="carry", count=module.count)
    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    pl.Trainer(strategy=strategy, max_epochs=2, **options).fit(module, loader(DATA, shuffle=True))
    steps = steps_of(Plan(31, batch_size=12, tail="carry", epochs=2))
    assert_close(module.net.state_dict(), reference.train(DATA, steps)[0])
    with pytest.raises(ValueError, match=r"import samestep\.lightning\.pytorch_lightning"):
        pl.Trainer(strategy=unified.SameStepStrategy(batch_size=12))


def reported_steps(output, folder):
    saved = sorted(file.name for file in folder.glob("**/*.ckpt"))
    assert saved == ["step=10.ckpt", "step=20.ckpt", "step=30.ckpt"]
    rows = [line.split() for line in output.splitlines() if line.startswith("step ")]
    assert [row[1] for row in rows] == ["10", "20", "30"]
    return [float(row[row.index("val_loss") + 1]) for row in rows]


def test_the_example_validates_and_saves_on_multiples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it.
    monkeypatch.setattr(sys, "argv", ["example", "--quick"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = reported_steps(capsys.readouterr().out, tmp_path)
    assert losses[-1] < losses[0]


@pytest.mark.soak
def test_the_example_agrees_under_lightnings_own_launcher(tmp_path):
    def losses(devices):
        (folder := tmp_path / devices).mkdir()
        command = [sys.executable, EXAMPLE, "--quick", "--devices", devices]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return reported_steps(done.stdout, folder)

    assert losses("2") == pytest.approx(losses("1"), abs=2e-4)  # They are printed to 4 places.
