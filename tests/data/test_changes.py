"""What a plan may change at a checkpoint: all that leaves the steps taken as they were."""

import ast
import json
import re

import pytest

from samestep import Plan
from samestep.data.changes import plan_changes
from samestep.data.plan import StepSamples, membership, spec_of

BUDGETS = [{"batch_size": 9}, {"batch_tokens": 70}]
LENGTHS = [1 + n * n % 23 for n in range(400)]


def plan_of(size, budget, lengths=LENGTHS, **options):
    total = sum(size) if isinstance(size, list) else size
    return spec_of(Plan(size, lengths=lengths[:total], steps=30, **budget | options))


def taken(plan, done):
    steps = [StepSamples(plan, number) for number in range(1, done + 1)]
    return [(each.indices.tolist(), each.sample_keys().tolist(), each.epoch) for each in steps]


def changes(old, new, done):
    return plan_changes(json.loads(json.dumps(membership(old))), new, done, "")


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
@pytest.mark.parametrize("sources", [1, 2, 16, 20])
def test_a_mixture_gains_a_source_if_the_steps_taken_are_the_same(sources, budget):
    sizes, weights = [5 + n % 3 for n in range(sources)], list(range(1, sources + 1))
    old = plan_of(sizes, budget, mix=weights)
    new = plan_of([*sizes, 40], budget, mix={1: [*weights, 0], 21: [*weights, 99]})
    for done in (1, 20, 21, 25):
        assert (
            (not changes(old, new, done)) == (taken(old, done) == taken(new, done)) == (done < 21)
        )
    assert changes(old, new, None)
    first = plan_of([40, *sizes], budget, mix={1: [0, *weights], 21: [99, *weights]})
    assert changes(old, first, 20)


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_a_source_that_has_given_nothing_may_go_or_change(budget):
    old = plan_of([7, 9, 40], budget, mix={1: [1, 1, 0], 21: [1, 1, 5]})
    other = plan_of([7, 9, 11], budget, mix={1: [1, 1, 0], 21: [1, 1, 5]})
    for new in (plan_of([7, 9], budget, mix=[1, 1]), other):
        assert taken(old, 20) == taken(new, 20)
        assert not changes(old, new, 20)
        assert changes(old, new, 21)


def test_the_lengths_of_the_earlier_sources_are_still_compared():
    old, later = plan_of([7, 9], BUDGETS[1], mix=[1, 1]), {1: [1, 1, 0], 21: [1, 1, 5]}
    new = plan_of([7, 9, 40], BUDGETS[1], [LENGTHS[0] + 1, *LENGTHS[1:]], mix=later)
    [line] = changes(old, new, 20)
    assert line.startswith("lengths was")


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
@pytest.mark.parametrize("tail", ["flush", "carry"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_plain_plan_becomes_a_mixture_only_while_their_orders_agree(shuffle, tail, budget):
    old = plan_of(50, budget, shuffle=shuffle, tail=tail)
    new = plan_of([50, 9], budget, shuffle=shuffle, mix={1: [1, 0], 26: [1, 1]})
    for done in (1, 3, 25):
        lines = changes(old, new, done)
        assert (not lines) == (taken(old, done) == taken(new, done)) == (done < 9 and not shuffle)
        assert all("must begin as a mixture of one" in line for line in lines)


@pytest.mark.parametrize(
    ("name", "before", "after", "form"),
    [
        ("batch_size", 32, 64, {1: 32, 11: 64}),
        ("batch_tokens", {1: 70, 5: 80, 15: 90}, 99, {1: 70, 5: 80, 11: 99}),
        ("mix", [1, 1], [3, 3, 4], {1: [0.5, 0.5, 0], 11: [0.3, 0.3, 0.4]}),
    ],
)
def test_a_refusal_gives_the_staged_form_that_is_accepted(name, before, after, form):
    def plan(value, sources):
        if name == "mix":
            return plan_of([100] * sources, BUDGETS[0], mix=value)
        return plan_of(100, {name: value})

    line = changes(plan(before, 2), plan(after, 3), 10)[-1]
    assert ast.literal_eval(re.search(f"`{name}=(.*)`", line)[1]) == form
    assert not changes(plan(before, 2), plan(form, 3), 10)
