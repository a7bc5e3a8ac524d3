"""`resume_from=` and `config=` mean the same in `Run`, Lightning and Trainer."""

import hashlib
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler as lr

import samestep as ss
from samestep.errors import CheckpointError, InputError
from samestep.transformers import SameStepTrainer
from tests.lightning_adapter.fitting import make_trainer
from tests.reference import assert_close
from tests.transformers_adapter.support import arguments, quiet

pytestmark = pytest.mark.filterwarnings(
    "ignore:Checkpoint directory", "ignore:The dirpath has", "ignore:The OneCycleLR is made"
)

DATA = torch.randn(40, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
SIZE, AT, STEPS, MIB = 5, 3, 6, 1 << 20
SGD = partial(torch.optim.SGD, momentum=0.5)


class Net(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = torch.nn.Linear(3, 3).double()

    def forward(self, rows):
        return {"loss": ((self.layer(rows) - rows) ** 2).mean()}


def made(net, rate=0.1, schedule=lambda optimizer: lr.ExponentialLR(optimizer, 0.9), kind=SGD):
    optimizer = kind(net.parameters(), rate)
    return optimizer, schedule(optimizer)


def with_run(net, folder, steps, made, **options):
    learner = ss.Learner(net, made[0], scheduler=made[1])
    plan = ss.Plan(len(DATA), batch_size=SIZE, steps=steps, shuffle=False)
    options |= {"directory": folder, "micro_batch": 3, "progress": False}
    with ss.Run(plan, DATA, state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, lambda rows: ss.Mean.from_mean(net(rows)["loss"], len(rows)))
            step.save()


def with_lightning(net, folder, steps, made, resumes=None, **options):
    class Module(L.LightningModule):
        def training_step(self, rows):
            return self.net(rows)["loss"]

        def configure_optimizers(self):
            return [made[0]], [{"scheduler": made[1], "interval": "step"}]

    module, saver = (
        Module(),
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
    )
    module.net = net
    strategy = {"batch_size": SIZE, "count": len} | options
    trainer = make_trainer(strategy, max_steps=steps, logger=False, callbacks=[saver])
    trainer.fit(module, torch.utils.data.DataLoader(DATA, 3), ckpt_path=resumes)


def with_trainer(net, folder, steps, made, resumes=None, **options):
    args = arguments(folder, max_steps=steps, save_strategy="steps", save_steps=1)
    options |= {"batch_size": SIZE, "shuffle": False, "count": lambda batch: len(batch["rows"])}
    data = [{"rows": row} for row in DATA]
    trainer = SameStepTrainer(net, args, train_dataset=data, optimizers=made, **options)
    quiet(trainer).train(resumes and str(resumes))


class FrontEnd(NamedTuple):
    fit: Callable
    name: str
    stored: Callable

    def __call__(self, folder, steps=STEPS, script=None, seed=0, **options):
        net = Net(seed)
        self.fit(net, folder, steps, made(net, **script or {}), **options)
        return net.state_dict()

    def point(self, folder, step=AT):
        return Path(folder, self.name.format(step))

    def resuming(self, folder, step):
        """`Run` resumes by itself."""
        return {} if self.fit is with_run else {"resumes": self.point(folder, step)}


def read(name, checkpoint):
    return json.loads((checkpoint / name).read_text())


FRONT_ENDS = {
    "run": FrontEnd(with_run, "checkpoints/step-{:08d}", partial(read, "manifest.json")),
    "lightning": FrontEnd(with_lightning, "step={}.ckpt", lambda p: torch.load(p)["samestep"]),
    "trainer": FrontEnd(with_trainer, "checkpoint-{}", partial(read, "samestep_plan.json")),
}


@pytest.fixture(params=FRONT_ENDS)
def train(request, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return FRONT_ENDS[request.param]


def reference(parent=None, branch=None):
    """A plain loop, with the settings that each script alone would have at each step."""
    net = Net()
    optimizer = made(net)[0]
    scripts = [made(Net(), **script or {}) for script in (parent, branch)]
    for done, rows in enumerate(DATA.split(SIZE)[:STEPS]):
        group = scripts[done >= AT][0].param_groups[0]
        optimizer.param_groups[0].update(lr=group["lr"], momentum=group["momentum"])
        optimizer.zero_grad()
        net(rows)["loss"].backward()
        optimizer.step()
        for parts in scripts:
            for part in parts:
                part.step()
    return net.state_dict()


def one_cycle(**options):
    return {"schedule": lambda o: lr.OneCycleLR(o, 0.1, total_steps=STEPS + 1, **options)}


def by_function(function):
    return {"schedule": lambda optimizer: lr.LambdaLR(optimizer, function)}


SLOWER = {"rate": 0.03}
FLOOR = {"schedule": lambda optimizer: lr.LinearLR(optimizer, 1, 0.1, AT)}
FLOOR_BY_FUNCTION = by_function(lambda n: max(0.1, 1 - 0.9 * n / AT))
SCRIPTS = {
    "unchanged": (one_cycle(), one_cycle()),
    "another rate": ({}, SLOWER),
    "another argument": ({}, {"schedule": lambda o: lr.ExponentialLR(o, 0.5)}),
    "another kind": ({}, by_function(lambda n: min(1, (STEPS - n) / 4))),
    "another function": (by_function(lambda n: 1.0), by_function(lambda n: 0.5)),
    "another last rate": (one_cycle(), one_cycle(final_div_factor=0.1)),
    "another momentum": (one_cycle(), one_cycle(base_momentum=0.2)),
    "the parent's floor at another rate": (FLOOR, FLOOR | SLOWER),
    "the parent's function at another rate": (FLOOR_BY_FUNCTION, FLOOR_BY_FUNCTION | SLOWER),
    "a drop at the branch": ({}, {"schedule": lambda o: lr.MultiStepLR(o, [AT])}),
    "a new warm-up": ({}, by_function(lambda n: abs(n - AT) / AT)),
}


@pytest.mark.parametrize("case", SCRIPTS)
def test_a_branch_follows_the_scripts_schedule(train, case):
    parent, branch = SCRIPTS[case]
    train("a", AT, parent)
    assert_close(train("b", script=branch, resume_from="a"), reference(parent, branch))


def warm_cosine(optimizer):
    parts = [lr.LinearLR(optimizer, 0.1, 1, 1), lr.CosineAnnealingLR(optimizer, 2, 0.01)]
    return lr.SequentialLR(optimizer, parts, [1])


def test_a_schedule_that_does_not_last_is_refused(train):
    train("a", AT, by_function(lambda n: 1.0))
    for message, script in [
        ("below zero, to -0.1", by_function(lambda n: 1 - (n + 1) / 3)),
        ("below zero, to -0.025", by_function(lambda n: 1 - n / 4)),
        ("at zero throughout", by_function(lambda n: float(n < 2))),
        ("ends after 2", {"schedule": lambda o: lr.LinearLR(o, 1, 0, 2)}),
        ("ends after 3", FLOOR_BY_FUNCTION),
        ("ends after 3", {"schedule": warm_cosine}),
        ("ends after 3", {"schedule": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 3)}),
    ]:
        with pytest.raises(CheckpointError, match=f"{message}.*counts from the start"):
            train("b", script=script, resume_from="a")


@pytest.mark.parametrize(
    ("kind", "setting"),
    [(torch.optim.AdamW, {"amsgrad": True}), (torch.optim.RMSprop, {"momentum": 0.9})],
)
def test_a_setting_that_needs_state_may_only_be_turned_off(train, kind, setting):
    off, on = {"kind": kind}, {"kind": partial(kind, **setting)}
    train("a", 1, off)
    with pytest.raises(CheckpointError, match=f"now has `{min(setting)}`.*Turn it off"):
        train("b", 2, on, resume_from="a")
    train("c", 1, on)
    train("d", 2, off, resume_from="c")


def copied(source, target):
    return shutil.copytree(source, target) if source.is_dir() else shutil.copy(source, target)


def checksum(checkpoint):
    """As docs/checkpoints.md defines it."""
    held = sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]
    contents = (path.read_bytes() for path in held)
    ends = (each[:MIB] + each[MIB:][-MIB:] for each in contents)
    return hashlib.sha256(b"".join(ends)).hexdigest()


def parent_goes_on(train):
    train("a", AT + 2, **train.resuming("a", AT))
    return "a"


def parent_is_gone(train):
    shutil.rmtree("a")
    return "a"


def parent_is_moved(train):
    return Path("a").rename("elsewhere")


def checkpoint_is_copied(train):
    Path("copies").mkdir()
    return copied(train.point("a"), Path("copies", "kept.ckpt"))


def project_is_moved(train):
    parent_goes_on(train)
    Path.cwd().rename(Path.cwd().with_name("moved"))
    return "a"


@pytest.mark.parametrize(
    "change",
    [parent_goes_on, parent_is_gone, parent_is_moved, checkpoint_is_copied, project_is_moved],
)
def test_the_branchs_script_resumes_the_branch(train, change):
    def branch(steps, origin):
        return train("b", steps, SLOWER, resume_from=origin, config={"resume_from": origin})

    train("a", AT)
    branch(AT + 1, "a")
    origin = train.stored(train.point("b", AT + 1))["branched_from"]
    assert origin == {
        "path": str(Path("a").resolve()), "relative_path": "a", "step": AT,
        "checksum": checksum(train.point("a")),
    }  # fmt: skip
    assert_close(branch(STEPS, change(train)), reference({}, SLOWER))
    assert train.stored(train.point("b", STEPS))["branched_from"] == origin


def test_a_large_parent_is_known_by_the_ends_of_its_files(train):
    for folder, steps, origin in (("a", 1, None), ("b", 2, "a")):
        net = Net()
        net.register_buffer("table", torch.arange(3 * MIB // 8))
        train.fit(net, folder, steps, made(net), resume_from=origin)
    origin = train.stored(train.point("b", 2))["branched_from"]
    assert origin["checksum"] == checksum(train.point("a", 1))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_two_runs_are_never_mixed(train):
    train("a", AT)
    train("twin", AT, seed=1)
    Path("link").symlink_to("a")
    train("b", AT + 1, resume_from="link")
    Path("link").unlink()
    Path("link").symlink_to("twin")
    before = files()
    for other in (train.point("a", AT - 1), "twin", "link"):
        with pytest.raises(CheckpointError, match=f"belongs to a branch from step {AT} of"):
            train("b", resume_from=other)
    with pytest.raises(CheckpointError, match="belongs to a run that began at step 1"):
        train("twin", resume_from="a")
    for folder, origin in (("a", "a"), ("a", train.point("a")), ("a/inside", "a")):
        with pytest.raises(InputError, match="Give the branch a new directory"):
            train(folder, resume_from=origin)
    assert files() == before


def test_a_branch_needs_a_checkpoint_and_steps(train):
    train("a", AT)
    with pytest.raises(CheckpointError, match="no checkpoint"):
        train("b", resume_from="typo")
    for steps in (AT - 1, AT):
        with pytest.raises(CheckpointError, match=f"after step {AT}, but the run has {steps}, so"):
            train("b", steps, resume_from="a")
    assert_close(train("b", resume_from="a"), reference())


def test_a_config_keeps_its_datas_folder_and_not_its_own(train):
    def config(folder, data, checkpoint):
        return {"directory": folder, "ckpt_path": checkpoint, "data": {"directory": data}}

    train("a", AT, config=config("a", "data/one", None))
    Path("a").rename("b")
    point, resuming = train.point("b"), train.resuming("b", AT)
    with pytest.raises(CheckpointError, match=r"`data.directory` was 'data/one', now 'data/two'"):
        train("b", config=config("b", "data/two", point), **resuming)
    assert_close(train("b", config=config("b", "data/one", point), **resuming), reference())


def test_a_process_number_is_no_setting_but_an_adapters_rank_is(train, ranks):
    def as_torchvision(folder, lora):
        rank = torch.distributed.get_rank()
        config = {"rank": rank, "gpu": rank, "dist_url": "env://", "distributed": True}
        train(folder, AT, config=config | {"lora": {"rank": lora}})

    ranks(2, as_torchvision, Path("a").absolute(), 1)
    assert train.stored(train.point("a"))["config"] == {"lora.rank": 1}
    config = {"rank": -1, "distributed": False, "grad_accum_steps": 2, "lora": {"rank": 1}}
    assert_close(train("a", config=config, **train.resuming("a", AT)), reference())


def test_other_layers_are_trained_only_in_a_branch_with_the_same_optimizer(train):
    def fit(folder, steps, frozen, holds_all=False, **options):
        net = Net()
        getattr(net.layer, frozen).requires_grad_(False)
        held = [each for each in net.parameters() if each.requires_grad or holds_all]
        optimizer = SGD(held, 0.1)
        train.fit(net, folder, steps, (optimizer, lr.ExponentialLR(optimizer, 0.9)), **options)
        return net.layer

    before = fit("a", AT, "bias", holds_all=True)
    with pytest.raises(CheckpointError, match=r"(?s)layer.bias.*resume_from"):
        fit("a", STEPS, "weight", holds_all=True, **train.resuming("a", AT))
    after = fit("b", STEPS, "weight", holds_all=True, resume_from="a")
    assert after.weight.equal(before.weight)
    assert not after.bias.equal(before.bias)
    fit("c", AT, "bias")
    with pytest.raises(CheckpointError, match=r"holds? other parameters"):
        fit("d", STEPS, "weight", resume_from="c")


def test_a_refusal_ends_every_rank(train, ranks):
    a, b, twin = (Path(name).absolute() for name in ("a", "b", "twin"))
    train(a, AT)
    train(twin, AT, seed=1)
    train(b, AT + 1, resume_from=a)
    for error in ranks.errors(2, train, b, resume_from=twin):
        assert "belongs to a branch" in str(error)
    for found in ranks(2, train, b, resume_from=a.rename("moved").absolute()):
        assert_close(found, reference())
