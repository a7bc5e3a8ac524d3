"""Which samples form a step: no duplicates, labels in pairs, and several datasets."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
from datasets import Dataset
from sentence_transformers.base.sampler import GroupByLabelBatchSampler, NoDuplicatesBatchSampler

from samestep import Plan
from samestep.data.arranged import Arrangement, Dealer, Distinct, Paired
from samestep.data.plan import arranged, membership, spec_of
from samestep.errors import InputError
from samestep.sentence_transformers import columns
from tests.sentence_transformers_adapter.support import encoder, losses, ours, steps_of, texts

pytestmark = pytest.mark.slow

Ranking = losses.MultipleNegativesRankingLoss


def dealt(dealers, epochs=1, in_turns=False, **options):
    plan = Plan(sum(dealer.size for dealer in dealers), epochs=epochs, **options)
    plan = arranged(plan, Arrangement(dealers, in_turns), epochs)
    return [plan.samples(number + 1) for number in range(plan.steps)]


@pytest.mark.parametrize("values", [4, 25, 150, 10_000])
def test_duplicates_are_avoided_as_their_sampler_does_in_the_same_order(values, monkeypatch):
    table = np.random.default_rng(values).zipf(1 + 1 / np.log(values), (103, 3)) % values
    data = Dataset.from_dict({name: table[:, n].astype(str) for n, name in enumerate("abc")})
    steps = dealt([Distinct(table)], epochs=2, batch_size=10, seed=3)
    plain = Plan(103, batch_size=103, epochs=2, seed=3)
    for epoch in range(2):
        order = torch.tensor(plain.samples(epoch + 1))
        monkeypatch.setattr(torch, "randperm", lambda *_, order=order, **__: order)
        sampler = NoDuplicatesBatchSampler(data, 10, drop_last=False)
        # Trainer ends an epoch at the sampler's length.
        assert steps[11 * epoch : 11 * (epoch + 1)] == list(sampler)[: len(sampler)]


def test_with_no_repeated_value_the_steps_are_a_plain_plans():
    plain = Plan(23, batch_size=5, epochs=2, tail="drop")
    steps = dealt([Distinct(np.arange(46).reshape(23, 2))], 2, batch_size=5, tail="drop")
    assert steps == [plain.samples(number + 1) for number in range(plain.steps)]


def test_the_orders_never_change():
    """Checkpoints resume into them."""
    table = np.stack([np.arange(9) % 4, np.arange(9) + 3], 1)
    dealers = [Distinct(table), Paired(np.arange(13) % 3), Dealer(5)]
    assert dealt(dealers, batch_size=4, seed=1) == [
        [24, 26, 22, 23],
        [10, 16, 11, 14],
        [7, 4, 6, 1],
        [3, 2, 8, 5],
        [25],
        [9, 15, 19, 13],
        [0],
        [17, 20, 21, 18],
    ]


def test_a_step_needs_no_earlier_one():
    table = np.random.default_rng(0).integers(40, size=(60, 2))
    plan = arranged(Plan(60, batch_size=7, epochs=3), Arrangement([Distinct(table)]), 3)
    backwards = [plan.samples(number) for number in range(plan.steps, 0, -1)]
    assert backwards[::-1] == dealt([Distinct(table)], 3, batch_size=7)


@pytest.mark.parametrize("batch_size", [4, 10])
@pytest.mark.parametrize("tail", ["flush", "drop"])
def test_labels_come_in_pairs(batch_size, tail):
    labels = np.repeat([7, 1, 5, 3, 2], [31, 20, 9, 4, 1])
    data = Dataset.from_dict({"label": labels})
    theirs = list(GroupByLabelBatchSampler(data, batch_size, tail == "drop", ["label"]))
    steps = dealt([Paired(labels)], 8, batch_size=batch_size, tail=tail)
    assert list(map(len, steps)) == list(map(len, theirs)) * 8
    first = list(chain(*steps[: len(theirs)]))
    assert len(set(first)) == len(first)
    assert set(chain(*steps)) > set(first)
    for step in steps:
        counts = Counter(labels[step])
        assert len(counts) >= 2
        assert min(counts.values()) >= 2


def test_each_step_is_of_one_source():
    sources = [Dealer(23), Dealer(8)]
    shuffled = dealt(sources, 2, batch_size=5)
    owners = [{index >= 23 for index in step} for step in shuffled]
    assert all(len(owner) == 1 for owner in owners)
    assert owners[:7] != owners[7:]
    assert sorted(chain(*shuffled[:7])) == sorted(chain(*shuffled[7:])) == list(range(31))
    in_turns = dealt(sources, in_turns=True, batch_size=5)
    assert [(step[0] >= 23, len(step)) for step in in_turns] == [(0, 5), (1, 5), (0, 5), (1, 3)]


def test_a_checkpoint_knows_what_decided_its_steps():
    plan, table = Plan(6, batch_size=4, epochs=1), np.array([[0], [0], [1], [1], [2], [3]])
    arrangements = [
        Arrangement([Distinct(table)]),
        Arrangement([Distinct(table[::-1])]),
        Arrangement([Paired(table[:, 0])]),
        Arrangement([Dealer(2), Dealer(4)]),
        Arrangement([Dealer(4), Dealer(2)]),
        Arrangement([Dealer(4), Dealer(2)], in_turns=True),
    ]
    plans = [plan, *(arranged(plan, each, 1) for each in arrangements)]
    assert len({str(membership(spec_of(each))) for each in plans}) == len(plans)


@pytest.mark.parametrize(
    ("dealers", "options", "message"),
    [
        ([Dealer(3), Dealer(9)], {"batch_size": 4, "tail": "drop"}, "3 samples fills no step"),
        ([Dealer(3), Dealer(9)], {"batch_size": 4, "tail": "carry"}, '"carry"` does not go'),
        ([Dealer(2)], {"batch_tokens": 4, "lengths": [1, 2]}, "`batch_tokens` does not go"),
        ([Dealer(2)], {"batch_size": 1, "sampling_weights": [1, 2]}, "`sampling_weights` does"),
        ([Paired(np.arange(8) % 2)], {"batch_size": 5}, "whole pairs of two labels"),
    ],
)
def test_what_does_not_go_together(dealers, options, message):
    with pytest.raises(InputError, match=message):
        dealt(dealers, **options)


@pytest.mark.parametrize("sampler", ["no_duplicates", "no_duplicates_hashed"])
def test_the_trainer_finds_a_text_in_any_column_but_the_label(sampler, tmp_path):
    chained = {"a": [f"w{n}" for n in range(20)], "b": [f"w{n + 1}" for n in range(20)]}
    data = Dataset.from_dict(chained | {"score": [1.0] * 20})
    args = {"batch_sampler": sampler, "num_train_epochs": 1.5}
    steps = steps_of(ours(tmp_path, Ranking, data, args, batch_size=3))
    assert len(steps) == 11
    assert len(steps[0]) == 3
    assert all(np.diff(sorted(step)).min(initial=2) > 1 for step in steps)


def test_many_samples_sitting_out_is_said(tmp_path):
    data = texts().remove_columns("positive").add_column("positive", ["w1", "w2"] * 8)
    with pytest.warns(UserWarning, match="3 steps of 7 hold only 6 of 16 samples"):
        steps_of(ours(tmp_path, Ranking, data, {"batch_sampler": "no_duplicates"}))


def test_lengths_come_from_the_data(tmp_path, monkeypatch):
    data, model, args = texts(size=40), encoder(), {"prompts": {"anchor": "query "}}
    words = np.array([[len(text.split()) for text in row.values()] for row in data])
    words[:, 0] += 1  # The prompt.

    def lengths(**keywords):
        return spec_of(ours(tmp_path, Ranking, data, args, model, **keywords).plan).lengths

    assert (lengths() == words.max(1)).all()
    monkeypatch.setattr(columns, "_TOKENISED_UP_TO", 10)
    monkeypatch.setattr(columns, "_ROWS_AT_ONCE", 10)
    assert 0 < abs(lengths() - words.max(1)).max() <= 2
    assert (lengths(micro_tokens=30) == words.max(1)).all()
    assert (lengths(batch_tokens=90) == words.sum(1)).all()
