"""A product of two means, against one whole batch."""

import pytest
import torch
from torch import nn

import samestep as ss
from tests import reference
from tests.tagging import steps_of

DATA = reference.sentences(23)
PLAN = {"batch_size": 9, "epochs": 2}


def factors(model, words):
    logits = model(words)
    return logits.softmax(-1), logits.tanh()


def whole(model, words, tags):
    first, second = (each[words != 0].mean(0) for each in factors(model, words))
    errors = nn.functional.cross_entropy(model(words).mT, tags)
    return errors + 3 * (first * second).sum()


def expected():
    model, losses = reference.tagger(), []
    optimizer = reference.sgd(model)
    for indices in steps_of(ss.Plan(len(DATA), **PLAN)):
        optimizer.zero_grad()
        loss = whole(model, *reference.pad([DATA[index] for index in indices]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses, whole(model, *reference.pad(DATA)).item()


def train(rows, counts=None, **options):
    model = reference.tagger()
    learner = ss.Learner(model, reference.sgd(model))

    def loss(batch):
        words, tags = batch
        errors = nn.functional.cross_entropy(model(words).mT, tags, reduction="none")
        product = ss.Product(*factors(model, words), where=words != 0)
        return ss.Mean(errors, where=tags != -100) + 3 * product

    options |= {"state": {"net": learner}, "micro_batch": rows, "collate": reference.pad}
    with ss.Run(ss.Plan(len(DATA), **PLAN), DATA, **options) as run:
        losses = [step.update(learner, loss, counts=counts)["loss"] for step in run]
        assert set(run.audits.values()) == {"passed"}
        return model.state_dict(), losses, run.evaluate(DATA, loss)["loss"]


@pytest.mark.parametrize("rows", [1, 4, 9])
@pytest.mark.parametrize("counts", [None, lambda batch: (batch[1] != -100).sum()])
def test_it_is_that_of_the_whole_step(rows, counts):
    reference.assert_close(train(rows, counts), expected())


def test_it_is_the_same_bits_on_three_processes(ranks):
    [alone] = ranks(1, train, 2, bitwise=True)
    reference.assert_close(alone, expected())
    for run in ranks(3, train, 2, bitwise=True):
        reference.assert_close(run, alone, 0)


def test_one_column_and_no_gradient_in_one_factor():
    values, weight = torch.arange(7.0).double(), nn.Linear(1, 1, bias=False).double()
    batches = list(values.split(3))
    result = ss.backward(weight, batches, lambda x: ss.Product(x > 2, weight(x[:, None])[:, 0]))
    assert weight.weight.grad.item() == pytest.approx(4 / 7 * 3)
    assert result["loss"] == pytest.approx(4 / 7 * 3 * weight.weight.item())


def test_a_factor_that_couples_samples_stops_the_run():
    model = nn.Linear(3, 3).double()
    learner, data = ss.Learner(model, reference.sgd(model)), torch.randn(12, 3).double()

    def loss(x):
        return ss.Mean(model(x).square()) + 1e-6 * ss.Product(x, model(x).softmax(0))

    with (
        pytest.raises(ss.SamestepError, match="would depend on the layout"),
        ss.Run(
            ss.Plan(12, batch_size=12, steps=1), data, state={"n": learner}, micro_batch=4
        ) as run,
    ):
        next(iter(run)).update(learner, loss)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y: ss.Product(y, y[:, 0]), r"shapes \(3, 3\) and \(3,\)"),
        (lambda y: ss.Product(y.mean(), y.mean()), "unreduced"),
        (lambda y: ss.Product(y[:, : len(y)], y[:, : len(y)]), "other columns"),
    ],
)
def test_bad_input(loss, message):
    model = nn.Linear(3, 3)
    with pytest.raises(ss.SamestepError, match=message):
        ss.backward(model, list(torch.ones(5, 3).split(3)), lambda x: loss(model(x)))
