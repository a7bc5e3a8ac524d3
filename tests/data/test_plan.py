import hashlib
import json
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import Plan, SamestepError
from samestep.data.plan import StepSamples, spec_of

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def all_steps(plan):
    return [plan.samples(number) for number in range(1, plan.steps + 1)]


def ragged(size, seed=0):
    return np.random.RandomState(seed).lognormal(3, 0.8, size).clip(1, 200).astype(int)


@st.composite
def plan_options(draw):
    lengths = draw(st.lists(st.integers(1, 30), min_size=1, max_size=40))
    tail = draw(st.sampled_from(["flush", "carry", "drop"]))
    slack = 1 if tail == "drop" else 3
    if draw(st.booleans()):
        budget = {"batch_size": draw(st.integers(1, slack * len(lengths)))}
    else:
        budget = {"batch_tokens": draw(st.integers(max(lengths), slack * sum(lengths)))}
    return budget | {
        "size": len(lengths),
        "lengths": lengths,
        "tail": tail,
        "epochs": draw(st.integers(1, 4)),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(-5, 2**70)),
    }


@seeded
@given(plan_options())
def test_each_sample_once_an_epoch_and_no_budget_exceeded(options):
    plan, size, lengths = Plan(**options), options["size"], options["lengths"]
    steps = all_steps(plan)
    budget = options.get("batch_size") or options["batch_tokens"]
    weigh = len if "batch_size" in options else lambda step: sum(lengths[i] for i in step)
    assert all(0 < weigh(step) <= budget for step in steps)
    details = [StepSamples(spec_of(plan), number) for number in range(1, plan.steps + 1)]
    if options["tail"] == "drop":
        for epoch in range(1, options["epochs"] + 1):
            seen = [i for step in details if step.epoch == epoch for i in step.indices]
            assert 0 < len(seen) == len(set(seen))
            assert options["shuffle"] or seen == sorted(seen)
        assert "batch_tokens" in options or all(len(step) == budget for step in steps)
        assert sum(step.ends_epoch for step in details) == options["epochs"]
        return
    stream = [index for step in steps for index in step]
    assert len(stream) == size * options["epochs"]
    for start in range(0, len(stream), size):
        assert sorted(stream[start : start + size]) == list(range(size))
    position = 0
    for step, detail in zip(steps, details, strict=True):
        assert detail.epoch == position // size + 1
        assert detail.ends_epoch == ((position + len(step)) // size > position // size)
        position += len(step)
        may_be_short = position == len(stream) or (options["tail"] == "flush" and detail.ends_epoch)
        assert may_be_short or weigh([*step, stream[position]]) > budget


@seeded
@given(plan_options())
def test_steps_can_be_read_in_any_order_and_a_longer_plan_starts_alike(options):
    steps = all_steps(Plan(**options))
    longer = Plan(**options | {"epochs": None, "steps": len(steps) + 3})
    backwards = [longer.samples(number) for number in range(len(steps), 0, -1)][::-1]
    assert backwards[:-1] == steps[:-1]
    assert backwards[-1][: len(steps[-1])] == steps[-1]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    "budget", [{"batch_size": 16}, {"batch_tokens": 400}, {"batch_tokens": 900}], ids=str
)
def test_drop_leaves_out_each_length_quartile_equally_often(budget, shuffle):
    lengths, epochs = ragged(120), 2000
    plan = Plan(120, lengths=lengths, epochs=epochs, tail="drop", shuffle=shuffle, **budget)
    seen = np.bincount(np.concatenate(all_steps(plan)), minlength=120)
    left_out = (epochs - seen)[np.argsort(lengths)].reshape(4, -1).sum(axis=1)
    assert left_out.max() <= 1.1 * left_out.min()
    assert left_out.min() > 0


@pytest.mark.parametrize("size", [120, 5000])
def test_drop_leaves_no_short_step_under_a_token_budget(size):
    lengths = ragged(size)
    plan = Plan(size, batch_tokens=600, lengths=lengths, epochs=20, tail="drop")
    tokens = [lengths[step].sum() for step in all_steps(plan)]
    assert min(tokens) > 600 - lengths.max()
    assert sum(tokens) > 20 * (lengths.sum() - 2 * 600)


def test_lengths_do_not_change_membership_under_batch_size():
    with_lengths = Plan(50, batch_size=7, epochs=2, lengths=ragged(50))
    assert all_steps(with_lengths) == all_steps(Plan(50, batch_size=7, epochs=2))


def test_sampling_weights_set_the_frequencies():
    plan = Plan(4, batch_size=100, steps=400, tail="carry", sampling_weights=[1, 0, 3, 0])
    drawn = Counter(index for step in all_steps(plan) for index in step)
    assert set(drawn) == {0, 2}
    assert drawn[2] / 40_000 == pytest.approx(0.75, abs=0.01)


def test_a_large_order_is_a_well_mixed_permutation():
    size = 100_003
    plan = Plan(size, batch_size=1000, epochs=2)
    first, second = np.concatenate(all_steps(plan)).reshape(2, size)
    assert np.array_equal(np.sort(first), np.arange(size))
    for other in (np.arange(size), second, np.roll(first, 1), np.roll(first, 317)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.015


@pytest.mark.parametrize("options", [{}, {"tail": "carry"}, {"tail": "drop", "shuffle": False}])
def test_a_billion_samples_take_constant_memory(options):
    tracemalloc.start()
    samples = Plan(10**9, batch_size=4099, epochs=5, **options).samples(1_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(samples)) == 4099
    assert peak < 2**21


def test_the_order_is_pinned():
    """Checkpoints resume into this order, so a change here breaks what users have stored."""
    assert Plan(10, batch_size=4, epochs=1).samples(1) == [9, 0, 1, 2]
    lengths = [1 + (index * index) % 23 for index in range(57)]
    plans = [
        Plan(57, epochs=3, lengths=lengths, seed=7, tail=tail, **budget, **order)
        for tail in ("flush", "carry", "drop")
        for budget in ({"batch_size": 8}, {"batch_tokens": 70})
        for order in ({}, {"shuffle": False}, {"sampling_weights": lengths})
    ]
    plans += [Plan(size, batch_size=5, steps=3) for size in (65_536, 65_537, 10**9)]
    stored = [
        [all_steps(plan), StepSamples(spec_of(plan), 3).sample_keys().tolist()] for plan in plans
    ]
    assert hashlib.sha256(json.dumps(stored).encode()).hexdigest()[:16] == "6f0d25ea78e80f96"


def test_numpy_torch_and_lists_are_accepted():
    expected = all_steps(Plan(5, batch_tokens=6, lengths=[1, 2, 3, 4, 5], epochs=2, seed=1))
    for scalar, array in [(np.int32, np.array), (torch.tensor, torch.tensor), (float, tuple)]:
        sizes = {"batch_tokens": scalar(6), "epochs": scalar(2), "seed": scalar(1)}
        plan = Plan(scalar(5), lengths=array([1, 2, 3, 4, 5]), **sizes)
        assert all_steps(plan) == expected
        assert plan.samples(scalar(1)) == expected[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 0}, "dataset is empty"),
        ({"size": [1, 2]}, "`size` must be a whole number"),
        ({"steps": 3}, "one of `epochs` and `steps`. Both"),
        ({"epochs": None}, "one of `epochs` and `steps`. Neither"),
        ({"batch_tokens": 9}, "one of `batch_size` and `batch_tokens`. Both"),
        ({"batch_size": 0}, "`batch_size` is 0"),
        ({"batch_size": -2}, "at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"batch_size": True}, "whole number"),
        ({"epochs": 0.5}, "`epochs` must be a whole number"),
        ({"lengths": [1, 2]}, "2 entries, but there are 3 samples"),
        ({"lengths": [1, 0, 2]}, r"`lengths\[1\]` is 0"),
        ({"lengths": [1, 1, 2.5]}, r"`lengths\[2\]` is 2.5"),
        ({"lengths": [[1], [1, 2], [3]]}, "flat list"),
        ({"batch_size": None, "batch_tokens": 4}, "needs each sample's length"),
        ({"batch_size": None, "batch_tokens": 4, "lengths": [1, 9, 2]}, "Sample 1 has 9 tokens"),
        ({"tail": "pad"}, "'flush', 'carry', 'drop'"),
        ({"tail": "drop", "batch_size": 4}, "would drop all"),
        ({"shuffle": "no"}, "True or False"),
        ({"sampling_weights": [1, -1, 1]}, r"`sampling_weights\[1\]` is -1"),
        ({"sampling_weights": [1, float("nan"), 1]}, "finite"),
        ({"sampling_weights": [0, 0, 0]}, "Every sampling weight is 0"),
        ({"sampling_weights": [1, 1, 1], "shuffle": False}, "Remove one"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(SamestepError, match=message):
        Plan(**{"size": 3, "batch_size": 2, "epochs": 1} | change)


@pytest.mark.parametrize("number", [0, 3])
def test_a_step_outside_the_plan_is_refused(number):
    with pytest.raises(ValueError, match="from 1 to 2"):
        Plan(3, batch_size=2, epochs=1).samples(number)


def test_a_plan_needs_no_torch():
    code = "import sys, samestep; samestep.Plan(9, batch_size=2, epochs=1).samples(1)\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
