"""A part of the loss that has no gradient at the first step is audited too."""

import copy

import pytest
import torch
from torch import nn

import samestep as ss
from tests import reference


def train(weight_at, extra):
    torch.manual_seed(0)
    model, data = nn.Linear(3, 4), torch.randn(12, 3)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1))

    def loss(x):
        return ss.Mean.from_mean(model(x).square().mean() + weight * extra(model(x)), len(x))

    plan = ss.Plan(12, batch_size=12, steps=17)
    with ss.Run(plan, data, state={"net": learner}, micro_batch=4) as run:
        for step in run:
            weight = weight_at(step.number)
            step.update(learner, loss)
    return run.audits["net"]


def balance(scores):
    return scores.softmax(1).mean(0).square().sum()


@pytest.mark.parametrize(
    ("weight_at", "step"),
    [(lambda n: (n - 1) / 2, 2), (lambda n: torch.tensor(float(n > 5)), 8)],
)
def test_a_coupled_part_stops_the_run(weight_at, step):
    with pytest.raises(ss.SamestepError, match=f"Step {step} .*coupled"):
        train(weight_at, balance)


def test_a_branch_that_begins_later_is_found_by_the_next_audit():
    numbers = []
    with pytest.raises(ss.SamestepError, match=r"Step 16 .*coupled"):
        train(
            lambda number: numbers.append(number) or 1,
            lambda scores: balance(scores) if numbers[-1] > 5 else scores.mean(),
        )


def test_a_part_that_stays_off_or_is_right_does_not():
    assert train(lambda _: 0, balance) == train(lambda n: n - 1, torch.mean) == "passed"


def test_a_wrong_count_in_the_distance_to_a_frozen_copy_stops_the_run():
    model = reference.tagger()
    frozen = copy.deepcopy(model).requires_grad_(False)
    learner, data = ss.Learner(model, reference.sgd(model)), reference.sentences(12)

    def loss(batch):
        words, tags = batch
        distance = (model(words) - frozen(words))[:, 0].square().mean()
        errors = nn.functional.cross_entropy(model(words).mT, tags)
        return ss.Mean.from_mean(errors + distance, (tags != -100).sum())

    options = {"state": {"net": learner}, "micro_batch": 4, "collate": reference.pad}
    with (
        pytest.raises(ss.SamestepError, match=r"Step 1 .*would depend on the layout"),
        ss.Run(ss.Plan(12, batch_size=12, steps=1), data, **options) as run,
    ):
        next(iter(run)).update(learner, loss)


def test_an_encoder_that_centres_its_batch_stops_the_run():
    torch.manual_seed(0)
    model, data = nn.Linear(3, 4), torch.randn(12, 3)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1))
    loss = ss.Joint(lambda x: model(x - x.mean(0)), balance)
    plan = ss.Plan(12, batch_size=12, steps=1)
    with (
        pytest.raises(ss.SamestepError, match="would depend on the layout"),
        ss.Run(plan, data, state={"net": learner}, micro_batch=4) as run,
    ):
        next(iter(run)).update(learner, loss)
