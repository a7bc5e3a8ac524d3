"""Ramps, running totals and epochs of any length, against plain loops."""

import hashlib
import json
from itertools import accumulate, count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep import Plan, SamestepError
from samestep.data.changes import plan_changes
from samestep.data.plan import StepSamples, membership, spec_of
from samestep.data.ramp import Ramp
from tests.data.test_plan import all_steps, ragged, seeded


def at(stages, number):
    return stages[max(first for first in stages if first <= number)]


def stages_of(values, last=14):
    later = st.dictionaries(st.integers(2, last), values, max_size=4)
    return st.builds(lambda first, rest: rest | {1: first}, values, later)


def details(plan):
    steps = (StepSamples(spec_of(plan), number) for number in range(1, plan.steps + 1))
    return [(step.indices.tolist(), step.epoch, step.ends_epoch) for step in steps]


@st.composite
def ramped(draw, tails=("flush", "carry", "drop")):
    lengths = draw(st.lists(st.integers(1, 12), min_size=1, max_size=30))
    tail = draw(st.sampled_from(tails))
    slack = 1 if tail == "drop" else 2
    if draw(st.booleans()):
        budget = {"batch_size": draw(stages_of(st.integers(1, slack * len(lengths))))}
    else:
        budget = {"batch_tokens": draw(stages_of(st.integers(max(lengths), slack * sum(lengths))))}
    return budget | {
        "size": len(lengths),
        "lengths": lengths,
        "tail": tail,
        "epochs": draw(st.integers(1, 6)),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 9)),
    }


def budget_of(options):
    """The ramp, and what each sample takes of it."""
    if "batch_size" in options:
        return options["batch_size"], [1] * options["size"]
    return options["batch_tokens"], options["lengths"]


@seeded
@given(stages_of(st.integers(1, 9)))
def test_a_ramps_arithmetic(stages):
    ramp = Ramp.of("batch_size", stages)
    totals = [0, *accumulate(at(stages, number) for number in range(1, 25))]
    assert [ramp.total(number) for number in range(25)] == totals
    for amount in range(totals[-1]):
        assert ramp.reaching(amount) == next(n for n in count() if totals[n] >= amount)


@seeded
@given(ramped(tails=("flush", "carry")))
def test_a_ramp_cuts_the_same_order_as_a_plain_loop_does(options):
    stages, costs = budget_of(options)
    whole = {name: options[name] for name in ("size", "epochs", "shuffle", "seed")}
    expected, room = [], 0
    for epoch, order in enumerate(all_steps(Plan(batch_size=len(costs), **whole)), 1):
        room *= options["tail"] == "carry"
        for index in order:
            if costs[index] > room:
                expected.append([[], epoch, False])
                room = at(stages, len(expected))
            expected[-1][0].append(index)
            room -= costs[index]
        expected[-1][2] = True
    assert details(Plan(**options)) == list(map(tuple, expected))


@seeded
@given(ramped(tails=("drop",)))
def test_a_dropped_tail_leaves_only_full_steps(options):
    (stages, costs), steps = budget_of(options), details(Plan(**options))
    seen, epoch = [], 1
    for number, (indices, own_epoch, ends_epoch) in enumerate(steps, 1):
        assert 0 < sum(costs[index] for index in indices) <= at(stages, number)
        assert own_epoch == epoch
        seen += indices
        assert len(seen) == len(set(seen))
        if "batch_size" in options:
            assert len(indices) == at(stages, number)
            assert ends_epoch == (len(costs) - len(seen) < at(stages, number + 1))
        if ends_epoch:
            seen, epoch = [], epoch + 1
    assert epoch == options["epochs"] + 1


def test_a_dropped_tail_is_spread_by_the_budgets():
    lengths, stages = ragged(3000), {1: 400, 30: 3000, 70: 900}
    plan = Plan(3000, batch_tokens=stages, lengths=lengths, epochs=4, tail="drop")
    for number, step in enumerate(all_steps(plan), 1):
        assert 0 <= at(stages, number) - lengths[step].sum() < lengths.max()


@seeded
@given(ramped(), st.randoms(use_true_random=False))
def test_totals_in_any_order(options, random):
    steps, plan = all_steps(Plan(**options)), Plan(**options)
    for number in random.sample(range(plan.steps + 1), min(plan.steps + 1, 12)):
        seen = [index for step in steps[:number] for index in step]
        totals = plan.samples_seen(number), plan.tokens_seen(number)
        assert totals == (len(seen), sum(options["lengths"][index] for index in seen))
        assert set(map(type, totals)) == {int}


@pytest.mark.parametrize("tail", ["flush", "carry", "drop"])
def test_a_late_step_needs_no_earlier_one(tail):
    plan = Plan(1000, batch_size={1: 10, 10**9 + 1: 50}, epochs=10**11, tail=tail)
    assert plan.steps == 10**9 + (10**11 - 10**7) * 20
    assert len(plan.samples(10**12)) == 50
    assert plan.samples_seen(plan.steps) == 10**14


@seeded
@given(ramped(), st.data())
def test_a_change_is_let_through_only_if_the_steps_taken_stay(options, data):
    name = "batch_size" if "batch_size" in options else "batch_tokens"
    stages, costs = budget_of(options)
    first, value = data.draw(st.tuples(st.integers(1, 12), st.integers(max(costs), sum(costs))))
    options |= {"epochs": None, "steps": 12}
    old, new = Plan(**options), Plan(**options | {name: stages | {first: value}})
    saved, before, after = (
        json.loads(json.dumps(membership(spec_of(old)))),
        *map(details, (old, new)),
    )
    for done in range(1, 13):
        changes = plan_changes(saved, spec_of(new), done, "")
        assert all(line.startswith(f"{name} was") for line in changes)
        assert changes or before[:done] == after[:done]
        if done < first and options["tail"] != "drop":
            assert not changes


def test_other_data_is_named_though_the_old_ramp_does_not_suit_it():
    old = Plan(20, batch_size={1: 2, 9: 20}, epochs=3, tail="drop")
    new = Plan(10, batch_size=2, epochs=3, tail="drop")
    changes = plan_changes(membership(spec_of(old)), spec_of(new), 3, "")
    assert changes == ["size was 20, now 10"]


def test_plans_without_a_ramp_or_a_mix_keep_their_membership():
    stored = {"size": 9, "batch_size": 4, "batch_tokens": None, "lengths": None, "tail": "flush"}
    stored |= {"shuffle": True, "seed": 0, "sampling_weights": None, "norm_group": None}
    for batch_size in (4, {1: 4}, {7: 4.0, np.int64(1): 4}):
        assert membership(spec_of(Plan(9, batch_size=batch_size, epochs=1))) == stored


@pytest.mark.parametrize("epoch_size", [5, 23, 60])
@pytest.mark.parametrize("budget", [{"batch_size": 4}, {"batch_tokens": 50}], ids=str)
def test_an_epoch_of_any_length_begins_with_the_same_draws(epoch_size, budget):
    options = {"sampling_weights": range(23), "lengths": range(1, 24), "epochs": 3}
    usual = all_steps(Plan(23, batch_size=23, **options))
    steps = details(Plan(23, epoch_size=epoch_size, **budget, **options))
    for epoch, draws in enumerate(usual, 1):
        own = [index for indices, number, _ in steps if number == epoch for index in indices]
        assert len(own) == epoch_size
        assert own[:23] == draws[:epoch_size]


def test_the_orders_are_pinned():
    """Checkpoints resume into these, so a change here breaks what users have stored."""
    lengths = [1 + (index * index) % 23 for index in range(57)]
    plans = [
        Plan(57, epochs=3, lengths=lengths, seed=7, tail=tail, **budget, **order)
        for tail in ("flush", "carry", "drop")
        for budget in ({"batch_size": {1: 3, 5: 11, 12: 7}}, {"batch_tokens": {1: 30, 5: 110}})
        for order in ({}, {"shuffle": False}, {"sampling_weights": lengths, "epoch_size": 80})
    ]
    stored = [
        [all_steps(plan), StepSamples(spec_of(plan), 9).sample_keys().tolist()] for plan in plans
    ]
    assert hashlib.sha256(json.dumps(stored).encode()).hexdigest()[:16] == "727182bbf9b3b606"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": {}}, "`batch_size` is empty, so step 1 has no value"),
        ({"batch_size": {5: 2}}, "starts at step 5"),
        ({"batch_size": {0: 2}}, "the key 0, but a key is the first step"),
        ({"batch_size": {"1": 2}}, "the key '1'"),
        ({"batch_size": {1: 2, 4: 0}}, r"`batch_size\[4\]` is 0"),
        ({"batch_size": {1: 2, 4: 2.5}}, r"`batch_size\[4\]` must be a whole number"),
        ({"batch_size": {1: 2, 4: 8}, "tail": "drop"}, "`batch_size=8`, so"),
        (
            {"batch_size": None, "batch_tokens": {1: 9, 4: 8}, "lengths": [1, 9, 2]},
            "more than `batch_tokens=8`",
        ),
        ({"epoch_size": 5}, "by `sampling_weights`, but there are none"),
        ({"epoch_size": 0, "sampling_weights": [1, 1, 1]}, "`epoch_size` is 0"),
        ({"epoch_size": 1, "sampling_weights": [1, 1, 1], "tail": "drop"}, "An epoch holds 1,"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(SamestepError, match=message):
        Plan(**{"size": 3, "batch_size": 2, "epochs": 1} | change)


def test_totals_that_do_not_exist():
    plan = Plan(3, batch_size=2, epochs=1)
    for number in (-1, 3):
        with pytest.raises(SamestepError, match="the plan has 2 steps"):
            plan.samples_seen(number)
    with pytest.raises(SamestepError, match="needs each sample's length"):
        plan.tokens_seen(1)
