"""Lightning and Trainer draw the noise that `Run` does, on any layout."""

import random
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import samestep as ss
from samestep.losses.terms import parts_of
from tests.noise import models
from tests.noise.models import LIBRARIES, PLAIN, gap, prepared, train, vectors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::samestep.SamestepWarning")]

MODELS = PLAIN | LIBRARIES | {"resnet": models.resnet}
COUNTS = {
    "gpt2": lambda ids: (ids[:, 1:] != 0).sum(),
    "llama": lambda ids: (ids[:, 1:] != 0).sum(),
    "bert": lambda batch: (batch["labels"] != -100).sum(),
    "t5": lambda batch: (batch["labels"] != -100).sum(),
    "transformer": lambda ids: (ids != 0).sum(),
    "lstm": lambda ids: (ids != 0).sum(),
    "diffusion": lambda batch: len(batch[0]),
    "resnet": lambda batch: len(batch[0]),
}
ROUNDING = 1e-10


def mean_of(term):
    [part] = parts_of(term)
    return part.total / part.divisor


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def lightning(make, count, micro_batch, hooks=None, **options):
    import lightning as L

    from tests.lightning_adapter.fitting import make_trainer

    model, data, collate, loss = prepared(make)

    class Module(L.LightningModule):
        def training_step(self, batch):
            return mean_of(loss(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), 0.05)

    module, before = type("Hooked", (Module,), hooks or {})(), flat(model)
    module.net = model
    strategy = {"batch_size": 6, "count": count, "seed": 0, **options}
    loader = DataLoader(data, micro_batch, shuffle=True, collate_fn=collate)
    make_trainer(strategy, max_steps=3, logger=False).fit(module, loader)
    return flat(model) - before


def trainer(make, count, micro_batch, **options):
    from samestep.transformers import SameStepTrainer
    from tests.transformers_adapter.support import arguments, quiet

    model, data, collate, loss = prepared(make)

    class Wrapped(nn.Module):
        def forward(self, batch):
            return {"loss": mean_of(loss(batch))}

    wrapped, before = Wrapped(), flat(model)
    wrapped.net = model
    settings = {"max_steps": 3, "lr_scheduler_type": "constant", "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as folder:
        own = SameStepTrainer(
            wrapped,
            arguments(folder, per_device_train_batch_size=micro_batch, **settings),
            lambda samples: {"batch": (collate or torch.utils.data.default_collate)(samples)},
            data,
            optimizers=(torch.optim.SGD(model.parameters(), 0.05), None),
            batch_size=6,
            count=lambda batch: count(batch["batch"]),
            seed=0,
            **options,
        )
        quiet(own).train()
    return flat(model) - before


@pytest.mark.parametrize("front_end", [lightning, trainer])
@pytest.mark.parametrize("name", COUNTS)
def test_any_layout_gives_the_run_of_a_whole_batch(ranks, front_end, name):
    make, options = MODELS[name], {"norm_group": 2} if name == "resnet" else {}
    whole = train(make, audit=False, **options)
    if (front_end, name) == (trainer, "diffusion"):
        whole = trainer(make, COUNTS[name], 6)  # Here the loss draws inside one more module.
    assert gap(front_end(make, COUNTS[name], 4, **options), whole) < ROUNDING
    processes = 2 + len(name) % 2
    for own in ranks(processes, front_end, make, COUNTS[name], 2, audit=False, **options):
        assert gap(own, whole) < ROUNDING


def noisy_transfer(self, batch, _):
    return [batch[0] + torch.randn_like(batch[0]), batch[1]]


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_lightnings_transfer_hooks_draw_by_sample(hook):
    make, count = vectors(F.dropout), COUNTS["resnet"]
    whole, cut = (lightning(make, count, rows, {hook: noisy_transfer}) for rows in (6, 2))
    assert gap(cut, whole) < ROUNDING
    assert gap(whole, train(make)) > 1e-3


def test_what_a_batch_start_hook_draws_changes_no_coin():
    make = vectors(lambda x: x * random.random())
    hooks = {"on_train_batch_start": lambda *_: random.random() and None}
    assert gap(lightning(make, COUNTS["resnet"], 2, hooks), train(make)) < ROUNDING


@pytest.mark.parametrize("front_end", [lightning, trainer])
def test_an_untied_draw_stops(front_end):
    make = vectors(lambda x: x + torch.randn(64, 6)[: len(x)])
    with pytest.raises(ss.SamestepError, match="cannot be tied to samples"):
        front_end(make, COUNTS["resnet"], 2)
    assert front_end(make, COUNTS["resnet"], 2, noise="micro_batch").any()
