import warnings

import pytest
import torch

import samestep as ss
from samestep.data.batches import map_leaves
from tests.engine.honest_models import MODELS

pytestmark = pytest.mark.slow

# Their noise follows the cut, which the default refuses: see tests/noise/test_untied.py.
UNTIED = ("diffusion, stratified", "diffusion, numpy", "augmented in collate")


def in_bfloat16(leaf):
    return leaf.bfloat16() if leaf.is_floating_point() else leaf


def audited(name, precision, micro_batch, seed=0):
    torch.manual_seed(seed)
    model, sample, collate, loss = MODELS[name]()
    data = [sample() for _ in range(12)]
    if precision == "bf16":
        model, data = model.bfloat16(), map_leaves(data, in_bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    learner = ss.Learner(model, optimizer, precision="bf16" if precision == "autocast" else None)
    lengths = list(map(len, data)) if name == "packed documents" else None
    plan = ss.Plan(len(data), batch_size=12, steps=2, seed=seed, lengths=lengths)
    options = {"micro_batch": micro_batch, "collate": collate, "progress": False}
    options["noise"] = "micro_batch" if name in UNTIED else "sample"
    with warnings.catch_warnings():
        warnings.simplefilter("error", ss.SamestepWarning)
        with ss.Run(plan, data, state={"net": learner}, **options) as run:
            for step in run:
                step.update(learner, loss)
    return run.audits["net"]


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_an_honest_run_passes(name, precision):
    assert audited(name, precision, micro_batch=6) == "passed"


@pytest.mark.soak
@pytest.mark.parametrize("precision", ["float32", "bf16", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_an_honest_run_passes_with_any_seed_and_cut(name, precision, monkeypatch):
    # Its LSTM has no bfloat16 on some processors.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for seed, micro_batch in enumerate([1, 1, 2, 2, 3, 4, 5, 6]):
        assert audited(name, precision, micro_batch, seed + 1) == "passed"
