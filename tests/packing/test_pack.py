"""`pack` and the packed cut, with no model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samestep as ss
from samestep.data.cut import cut
from samestep.data.layout import Layout
from samestep.data.packing import Fixed, Packing

seeded = settings(derandomize=True, deadline=None, max_examples=150)
some_lengths = st.lists(st.integers(1, 12) | st.integers(1, 90), min_size=1, max_size=60)


@seeded
@given(some_lengths)
def test_samples_come_back_whole_and_in_order(lengths):
    tokens = torch.arange(1, sum(lengths) + 1).split(lengths)
    batch = ss.pack([{"input_ids": each} for each in tokens])
    ids, positions, labels = (batch.pop(name) for name in ("input_ids", "position_ids", "labels"))
    assert not batch
    assert ids.shape == positions.shape == labels.shape
    assert ids.numel() <= len(lengths) * max(lengths)
    assert positions.max() < max(2, *lengths)
    starts = (positions == 0).nonzero().tolist()
    for own, (row, first) in zip(tokens, starts, strict=True):
        span = row, slice(first, first + len(own))
        assert ids[span].equal(own)
        assert positions[span].tolist() == list(range(len(own)))
        assert labels[span].tolist() == [-100, *own[1:].tolist()]
    assert (labels != -100).sum() == sum(lengths) - len(lengths)


def test_it_reads_samples_as_tokenisers_give_them():
    batch = ss.pack(
        [
            {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "text": "abc"},
            {"input_ids": np.array([8, 9], np.uint16), "labels": torch.tensor([8, -100])},
            {"input_ids": []},
        ],
        boundaries=True,
    )
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9, 0]]
    assert batch["labels"].tolist() == [[-100, 6, 7, -100, -100, -100]]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 5, 6]
    assert (batch["cu_seq_lens_q"].dtype, batch["max_length_q"]) == (torch.int32, 3)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "list of samples"),
        ({"input_ids": [[1]]}, "list of samples"),
        (["text"], "Tokenise"),
        ([{"input_ids": [[1, 2]]}], "flat sequence"),
        ([{"input_ids": [1.5]}], "whole numbers"),
        ([{"input_ids": [1, 2], "labels": 1}], "flat sequence"),
        ([{"input_ids": [1, 2], "labels": [2]}], "2 `input_ids` and 1 `labels`"),
        ([{"input_ids": [1, 2], "completion_mask": [0, 1]}], "every token would be trained"),
        ([{"input_ids": [1, 2], "seq_lengths": [1, 1]}], "packed already"),
    ],
)
def test_bad_samples_get_the_cause(samples, message):
    with pytest.raises(ss.SamestepError, match=message):
        ss.pack(samples)


@seeded
@given(
    some_lengths,
    st.integers(1, 5),
    st.none() | st.integers(1, 300),
    st.none() | st.integers(1, 9),
    st.sampled_from([{}, {"has_rows": False}, {"has_rows": False, "has_boundaries": True}]),
    st.booleans(),
)
def test_the_cut_keeps_its_limits(lengths, processes, tokens, rows, kind, is_fixed):
    fixed = Fixed(sorted(lengths)[len(lengths) // 2], max(lengths), 100) if is_fixed else None
    packing = Packing(widest=max(lengths), limit=tokens, fixed=fixed, **kind)
    sizes = np.array(lengths)
    shares = cut(len(sizes), sizes, Layout(processes, rows, tokens, packing=packing))
    pieces = [piece.positions for share in shares for piece in share]
    assert len(shares) == processes
    assert shares[0]
    assert sorted(np.concatenate(pieces)) == list(range(len(sizes)))
    for piece in pieces:
        assert len(piece) <= (rows or len(sizes))
        assert len(piece) == 1 or sizes[piece].sum() <= (tokens or sizes.sum())
        assert not is_fixed or packing.shape(sizes[piece].tolist()) in packing.shapes()
    assert len(packing.shapes()) <= 6


@pytest.mark.parametrize("has_rows", [True, False])
def test_a_sample_that_is_longer_than_any_fixed_shape_goes_alone(has_rows):
    packing = Packing(widest=16, has_rows=has_rows, fixed=Fixed(8, 16, 32))
    [pieces] = cut(3, np.array([5, 99, 3]), Layout(packing=packing))
    assert [piece.positions.tolist() for piece in pieces] == [[1], [0, 2]]


@pytest.mark.parametrize("has_rows", [True, False])
@pytest.mark.parametrize("processes", [1, 3, 8])
def test_ranks_get_even_work_near_the_ideal(processes, has_rows):
    lengths = np.random.default_rng(0).lognormal(2.6, 0.7, 64 * processes).astype(np.int64) + 1
    layout = Layout(processes, micro_tokens=512, packing=Packing(has_rows=has_rows))
    shares = [
        [lengths[p.positions].tolist() for p in s] for s in cut(len(lengths), lengths, layout)
    ]
    work = [sum(map(layout.cost, share)) for share in shares]
    assert max(work) < 1.03 * np.mean(work)
    # Against the same tokens in the same number of calls, with no filling and no attention.
    ideal = (lengths.sum() + layout.call_cost * sum(map(len, shares))) / processes
    assert max(work) < (1.15 if has_rows else 1.3) * ideal
