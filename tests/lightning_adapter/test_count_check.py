"""What the adapters can tell of a loss's denominator, for losses as people write them."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from samestep.integrations.counts import CountCheck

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
    "of an unknown kind": (per_sample, ["rows", "tokens"]),
}


def is_doubted(loss, unit):
    check, generator = CountCheck(), torch.Generator().manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for shape in [(3, 5), (3, 7), (2, 4)]:
            logits = torch.randn(*shape, 4, generator=generator) * WEIGHT
            tags = torch.randint(4, shape, generator=generator)
            tags[:, 0] = 1
            check(loss(logits, tags), len(tags) if unit == "rows" else int((tags != 0).sum()))
    return any("depends on the layout" in str(each.message) for each in caught)


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_wrong_count_is_doubted(name):
    loss, right = LOSSES[name]
    assert [unit for unit in ("rows", "tokens") if not is_doubted(loss, unit)] == right
