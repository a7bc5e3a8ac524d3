"""`run.evaluate` feeds a torchmetrics object each sample once."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import samestep as ss


def dataset(size):
    generator = torch.Generator().manual_seed(size)
    inputs = torch.randn(size, 3, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, torch.arange(size) % 2, torch.arange(size))


def train(size, place, directory):
    import torchmetrics

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    metrics = nn.ModuleDict(
        {
            "seen": torchmetrics.SumMetric(),
            "accuracy": torchmetrics.Accuracy("binary"),
            "auroc": torchmetrics.AUROC("binary"),
        }
    )
    whole = nn.ModuleList([model, metrics] if place == "submodule" else [model])
    learner = ss.Learner(whole, torch.optim.SGD(model.parameters(), lr=0.1))
    state = {"net": learner} | ({"metrics": metrics} if place == "state" else {})

    def loss(batch):
        logits = model(batch[0])[:, 0]
        return ss.Mean(F.binary_cross_entropy_with_logits(logits, 1.0 * batch[1], reduction="none"))

    def feed(batch):
        scores = model(batch[0])[:, 0].sigmoid()
        metrics["seen"].update(2.0 ** batch[2])  # Each sample has a bit of its own.
        metrics["accuracy"].update(scores, batch[1])
        metrics["auroc"].update(scores, batch[1])

    plan, validation = ss.Plan(12, batch_size=6, steps=2, norm_group=2), dataset(size)
    options = {"micro_batch": 2, "directory": directory, "progress": False, "audit": False}
    with ss.Run(plan, dataset(12), state=state, **options) as run:
        for step in run:
            step.update(learner, loss)
            if step.number == 1:
                run.evaluate(validation, feed)
                scores = model.eval()(validation.tensors[0])[:, 0].sigmoid().detach()
                model.train()
    # Read only now, so that an update and a checkpoint lie between feeding and reading.
    return {name: metric.compute().item() for name, metric in metrics.items()}, scores


@pytest.mark.parametrize("place", ["outside", "submodule", "state"])
@pytest.mark.parametrize(("processes", "size"), [(1, 9), (2, 9), (3, 11), (3, 4)])
def test_each_sample_is_fed_once(ranks, tmp_path, processes, size, place):
    labels = dataset(size).tensors[1]
    for values, scores in ranks(processes, train, size, place, tmp_path):
        assert values["seen"] == 2**size - 1
        assert values["accuracy"] == pytest.approx(((scores > 0.5) == labels).double().mean())
        assert values["auroc"] == pytest.approx(roc_auc_score(labels, scores))


def test_a_checkpoint_never_holds_one_ranks_part_of_a_metric(ranks, tmp_path):
    def total(**options):
        import torchmetrics

        metric = torchmetrics.SumMetric(**options)
        metric.persistent(True)
        plan = ss.Plan(1, batch_size=1, steps=3)
        with ss.Run(plan, [0], state={"sum": metric}, directory=tmp_path) as run:
            for step in run:
                metric.update(step.number)
        return metric.sum_value.item()

    assert all("`persistent(False)`" in str(error) for error in ranks.errors(2, total))
    for _ in ("trained", "loaded"):
        assert ranks(2, total, sync_on_compute=False) == [6, 6]
