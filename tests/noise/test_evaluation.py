"""An evaluation's noise is keyed by dataset index."""

import pytest
import torch
from torch.utils.data import DataLoader

import samestep as ss
from tests.noise.models import LIBRARIES, PLAIN, prepared


def evaluated(make, micro_batch):
    model, data, collate, loss = prepared(make)
    return ss.evaluate(model, data, loss, micro_batch=micro_batch, collate=collate)["loss"]


@pytest.mark.filterwarnings("error::samestep.SamestepWarning")
@pytest.mark.parametrize("make", [PLAIN["diffusion"], LIBRARIES["bert"]])
def test_any_layout_gives_one_value(ranks, make):
    values = [evaluated(make, 1), *ranks(2, evaluated, make, 5)]
    assert values == pytest.approx([evaluated(make, 12)] * 3, abs=1e-12)


def test_noise_with_another_first_axis_is_named():
    with pytest.warns(ss.SamestepWarning, match=r"first axis is not the samples \(models.py:"):
        evaluated(PLAIN["samples last"], 4)


@pytest.mark.slow
def test_lightning_validates_with_the_same_noise():
    import lightning as L

    from tests.lightning_adapter.fitting import make_trainer
    from tests.noise.test_adapters import mean_of

    model, data, _, loss = prepared(PLAIN["diffusion"])

    class Module(L.LightningModule):
        def validation_step(self, batch):
            self.log("loss", mean_of(loss(batch)))

    module = Module()
    module.net = model
    trainer = make_trainer({"batch_size": 6, "seed": 0}, logger=False)
    [found] = trainer.validate(module, DataLoader(data, 5), verbose=False)
    assert found["loss"] == pytest.approx(evaluated(PLAIN["diffusion"], 12), rel=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::samestep.SamestepWarning")
def test_trainer_masks_the_same_tokens_in_any_batch(tmp_path):
    from samestep.transformers import SameStepTrainer
    from tests.transformers_adapter.support import arguments, quiet

    model, data, collate, _ = prepared(LIBRARIES["bert"])

    def labels(rows):
        own = arguments(tmp_path, per_device_eval_batch_size=rows, remove_unused_columns=False)
        trainer = quiet(SameStepTrainer(model, own, collate, batch_size=6))
        return torch.from_numpy(trainer.predict(data).label_ids)

    assert (labels(12) != -100).any()
    assert labels(5).equal(labels(12))


def test_a_coin_falls_once_for_the_whole_evaluation():
    data = torch.arange(24.0)

    def scaled(x):
        return ss.Mean(x * torch.rand(()))

    found = [ss.evaluate(torch.nn.Identity(), data, scaled, micro_batch=n) for n in (1, 5, 24)]
    assert [each["loss"] for each in found] == pytest.approx([found[0]["loss"]] * 3)
