"""Mixtures, ramps and weighted draws in Lightning, against the whole-batch loop."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import WeightedRandomSampler

from samestep import Plan, SamestepError
from tests import reference
from tests.lightning_adapter.fitting import Tagging, assert_curve, column, fit, loader, on
from tests.tagging import steps_of
from tests.training.test_pretraining import DATA, LENGTHS, PLANS, SENTENCES

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware")

CASES = PLANS | {
    "flushed": PLANS["ramp"] | {"tail": "flush"},
    "dropped": PLANS["ramp"] | {"tail": "drop", "epochs": 3},
}


def fitted(options, folder, resume=None, rows=3, data=DATA):
    options = dict(options)
    del options["size"]
    length = {f"max_{name}": options.pop(name) for name in ("epochs", "steps") if name in options}
    order = {"shuffle": True}
    if "epoch_size" in options:
        draws = options.pop("sampling_weights"), options.pop("epoch_size")
        order = {"sampler": WeightedRandomSampler(*draws)}
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    resume = resume and folder / f"step={resume}.ckpt"
    train = loader(data, rows, **order)
    return fit(Tagging(), train, options, resume=resume, callbacks=[saver], **length)


@pytest.mark.parametrize("kind", CASES)
def test_a_resume_on_another_layout_matches_the_whole_batch_loop(ranks, tmp_path, kind):
    steps = steps_of(Plan(**CASES[kind]))
    expected, rows = reference.train(SENTENCES, steps)
    weights, curves = fitted(CASES[kind], tmp_path)
    reference.assert_close(weights, expected)
    for weights, later in on(ranks, 2, fitted, CASES[kind], tmp_path, resume=4, rows=2):
        reference.assert_close(weights, expected)
        assert_curve(later["loss_step"], column(rows, "loss", after=4))
    if "mix" in CASES[kind]:
        small = [[index for step in steps[:n] for index in step if index >= 18] for n in range(10)]
        assert curves["mix/1/samples"] == [(n, len(small[n + 1])) for n in range(9)]
        assert later["mix/1/samples"] == curves["mix/1/samples"][4:]
    if kind == "tokens":
        assert curves["mix/1/tokens"][-1][1] == sum(LENGTHS[index] for index in small[-1])


def test_only_stages_that_are_still_to_come_may_change(tmp_path):
    fitted(PLANS["samples"], tmp_path)
    changed = PLANS["samples"] | {"mix": {1: [7, 3], 5: [0, 1]}, "batch_size": {1: 2, 4: 7, 6: 3}}
    with pytest.raises(SamestepError, match=r"mix was .* differs at step 5"):
        fitted(changed, tmp_path, resume=5)
    expected, _ = reference.train(SENTENCES, steps_of(Plan(**changed)))
    reference.assert_close(fitted(changed, tmp_path, resume=4)[0], expected)


def test_a_mix_needs_a_concat_dataset(tmp_path):
    with pytest.raises(SamestepError, match="parts of a ConcatDataset, but the training"):
        fitted(PLANS["samples"], tmp_path, data=SENTENCES)
