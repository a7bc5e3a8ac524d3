"""What the adapters can tell of a loss's denominator, for losses as people write them."""

import pytest
import torch
import torch.nn.functional as F

from samestep import SamestepError
from tests import reference
from tests.lightning_adapter.fitting import Tagging, fit, loader

DATA = [(words, words % 4) for words, _ in reference.sentences(40) if words[0] % 4][:12]
COUNTS = {"rows": lambda batch: len(batch[0]), "tokens": lambda batch: (batch[1] > 0).sum()}
WEIGHT = torch.linspace(-1, 1, 4, requires_grad=True)


def nll(logits, tags, **options):
    return F.cross_entropy(logits.mT, tags, ignore_index=0, **options)


def per_sample(logits, tags):
    return sum(nll(logits[[n]], tags[[n]]) for n in range(len(tags))) / len(tags)


# Each loss, and the counts that are right for it.
LOSSES = {
    "smoothed": (lambda x, y: nll(x, y, label_smoothing=0.1), ["tokens"]),
    "averaged again": (lambda x, y: nll(x, y).mean(), ["tokens"]),
    "masked": (lambda x, y: nll(x, y, reduction="none").sum() / (y != 0).sum(), ["tokens"]),
    "indexed": (lambda x, y: F.mse_loss(x[y != 0], x[y != 0].detach() + 1), ["tokens"]),
    "penalised": (lambda x, y: nll(x, y) + WEIGHT.square().mean() + WEIGHT.abs().sum(), ["tokens"]),
    "by sentence": (lambda x, y: nll(x, y, reduction="sum") / len(x), ["rows"]),
    "with padding": (lambda x, y: x.square().mean(), []),
    "two denominators": (lambda x, y: nll(x, y) + 0.5 * F.cross_entropy(x[:, 0], y[:, 0]), []),
    "summed": (lambda x, y: nll(x, y, reduction="sum") - 0.5 * x.sum(), []),
    "per sample": (per_sample, ["rows"]),
}


def is_stopped(loss, unit):
    class Module(Tagging):
        def loss(self, batch):
            return loss(self.net(batch[0]) * WEIGHT, batch[1].clamp(min=0))

    try:
        fit(Module(), loader(DATA, 6), {"batch_size": 12, "count": COUNTS[unit]}, max_steps=1)
    except SamestepError as error:
        return "`accept=[" in str(error)
    return False


@pytest.mark.filterwarnings("ignore::samestep.SamestepWarning")
@pytest.mark.parametrize("name", LOSSES)
def test_only_a_wrong_count_stops_the_fit(name):
    loss, right = LOSSES[name]
    assert [unit for unit in COUNTS if not is_stopped(loss, unit)] == right
