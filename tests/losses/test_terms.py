import math

import numpy as np
import pytest
import torch
from torch import nn

import samestep as ss
from samestep import Collect, Mean, Sum
from samestep.losses.terms import parts_of

MODEL = nn.Linear(1, 1)
VALUES = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0], [9.0, 10.0]]).double()


def value_of(fn, data=VALUES, **options):
    return ss.evaluate(MODEL, data, fn, **{"micro_batch": 2} | options)


@pytest.mark.parametrize(
    ("fn", "expected", "count"),
    [
        (Mean, 5.5, 10),
        (lambda x: Mean(x, where=x > 3), 7, 7),
        (lambda x: Mean(x, where=(x > 3).long()), 7, 7),
        (lambda x: Mean(x, where=(x > 3).float()), 7, 7),
        (lambda x: Mean(x, where=x[:, :1] > 4), 7.5, 6),
        (lambda x: Mean(x.tolist(), where=(x > 3).tolist()), 7, 7),
        (lambda x: Mean(x.numpy(), weight=x.numpy()), 7, 55),
        (lambda x: Mean(x, where=x < 3, weight=x), 5 / 3, 3),
        (lambda x: Mean(x > 3), 0.7, 10),
        (lambda x: Mean(x.bfloat16()), 5.5, 10),
        (lambda x: Mean((x - 3).log() * 0 + x, where=x > 3), 7, 7),
        (lambda x: Mean.from_sum(x.sum(), np.int64(len(x))), 11, 5),
        (lambda x: Mean.from_mean(x[x > 4].mean(), (x > 4).sum()), 7.5, 6),
        (Sum, 55, None),
        (lambda x: Mean(x, where=x > 3) + 0.1 * Mean(x) + Sum(x), 62.55, (7, 10)),
        (lambda x: 1 - np.float32(2) * Mean(x) / 4, -1.75, 10),
        (lambda x: torch.tensor(2.0) * sum(Mean(x[:, n]) for n in (0, 1)), 22, (5, 5)),
        (lambda x: Mean(x) + Mean(x, where=x > 99), 5.5, (10, 0)),
    ],
)
def test_values_and_counts(fn, expected, count):
    result = value_of(fn)
    assert result["loss"] == pytest.approx(expected, abs=1e-12)
    assert result.counts.get("loss") == count


def test_a_mean_over_nothing_is_nan_not_zero():
    assert math.isnan(value_of(lambda x: Mean(x, where=x > 99))["loss"])


def test_a_trailing_term_or_a_name_may_be_missing_from_some_micro_batches():
    def fn(x):
        loss = Mean(x)
        if (x > 8).any():
            loss = loss + Mean(x, where=x > 8)
            return {"loss": loss, "large": Sum(x > 8)}
        return loss

    assert value_of(fn) == {"loss": 5.5 + 9.5, "large": 2}


@pytest.mark.parametrize("micro_batch", [1, 2, 3])
def test_terms_that_cannot_be_matched_are_refused(micro_batch):
    def fn(x):
        loss = 0
        if (x < 5).any():
            loss += Mean(x, where=x < 5)
        if (x >= 5).any():
            loss += Mean(x, where=x >= 5)
        return loss

    with pytest.raises(ss.SamestepError, match="different terms in different micro-batches"):
        value_of(fn, micro_batch=micro_batch)


def test_a_lone_term_may_come_from_either_branch():
    def fn(x):
        if (x > 4).any():
            return Mean(x, where=x > 4)
        return Mean.from_sum(0, 0)

    assert value_of(fn)["loss"] == 7.5


def test_collect_gives_rows_in_dataset_order_on_every_rank(ranks):
    def collect():
        def fn(x):
            return {
                "tensor": Collect(x),
                "numbers": Collect(x[:, 0].tolist()),
                "ragged": Collect([torch.ones(int(row[0])) for row in x]),
                "text": Collect([f"s{row[0]:.0f}" for row in x]),
            }

        return value_of(fn, lengths=[1, 90, 3, 70, 200])

    for result in ranks(3, collect):
        assert torch.equal(result["tensor"], VALUES)
        assert torch.equal(result["numbers"], VALUES[:, 0])
        assert [len(row) for row in result["ragged"]] == [1, 3, 5, 7, 9]
        assert result["text"] == ["s1", "s3", "s5", "s7", "s9"]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.mean(), r"bare tensor.*Mean\(values\)"),
        (lambda x: {"loss": Mean(x), "accuracy": 0.5}, '"accuracy"'),
        (lambda x: Mean(x.mean()), "single number.*from_mean"),
        (lambda x: Mean(x, where=x[:, 0] > 0), r"`where` has shape \(2,\).*\(2, 2\)"),
        (lambda x: Mean(x[:, 0], where=x[:, :1] > 0), "`where` has shape"),
        (lambda x: Mean(x, weight=torch.ones(3, 2)), "`weight` has shape"),
        (lambda x: Mean(x, where=x.long()), "other than 0 and 1"),
        (lambda x: Mean(x, weight=-x), "negative count"),
        (lambda x: Mean(x, weight=torch.ones_like(x, requires_grad=True)), "Detach it"),
        (lambda x: Mean(x) * Mean(x), "product or ratio of two terms.*Joint"),
        (lambda x: Sum(x) / Sum(x), "product or ratio"),
        (lambda x: Mean(x) + x.sum(), "once for every micro-batch"),
        (lambda x: x.sum() + Mean(x), "once for every micro-batch"),
        (lambda x: Mean(x) * x, "one number only"),
        (lambda x: Mean.from_mean(x, 2), "takes one number"),
        (lambda x: Mean.from_sum(x.sum(), x), "`count` has shape"),
        (lambda x: Mean("text"), "needs numbers"),
        (lambda x: Collect(x.flatten()), "4 rows from 2 samples"),
        (lambda x: Collect(x.sum()), "row per sample"),
    ],
)
def test_bad_terms(fn, message):
    with pytest.raises(ss.SamestepError, match=message):
        value_of(fn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [3, 0.1, 2**24 + 1])
def test_a_mean_times_its_count_has_the_bits_of_torchs_product_with_a_number(dtype, count):
    for value in torch.linspace(0.1, 9, 23, dtype=dtype):
        mean, weight = value.clone().requires_grad_(), 1 / value
        totals = parts_of(Mean.from_mean(mean, count))[0].total, mean * count
        ours, plain = ((total, *torch.autograd.grad(total, mean, weight)) for total in totals)
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)
