from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.data.cut import cost, cut
from samestep.data.layout import Layout

seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)

step_lengths = st.lists(st.integers(1, 60), min_size=1, max_size=40).map(np.array)
layouts = st.builds(
    Layout,
    processes=st.integers(1, 5),
    micro_batch=st.none() | st.integers(1, 9),
    micro_tokens=st.none() | st.integers(60, 300),
    call_cost=st.sampled_from([1, 16, 1024]),
    least_rows=st.integers(1, 2),
    bitwise=st.booleans(),
)


def pieces_of(shares):
    ordered = sorted((piece for share in shares for piece in share), key=lambda p: p.ordinal)
    assert [piece.ordinal for piece in ordered] == list(range(len(ordered)))
    return [piece.positions for piece in ordered]


@seeded
@given(step_lengths, layouts, st.booleans())
def test_each_sample_once_within_the_limits(lengths, layout, known):
    shares = cut(len(lengths), lengths if known else None, layout)
    assert len(shares) == layout.processes
    assert shares[0]
    pieces = pieces_of(shares)
    assert sorted(np.concatenate(pieces)) == list(range(len(lengths)))
    for piece in pieces:
        assert 1 <= len(piece) <= (layout.micro_batch or np.inf)
        assert not known or len(piece) * lengths[piece].max() <= (layout.micro_tokens or np.inf)


@seeded
@given(step_lengths, layouts, st.booleans(), st.integers(1, 6), st.booleans())
def test_groups_stay_whole_and_in_order(lengths, layout, known, size, apart):
    layout, rows = replace(layout, norm_group=size, groups_apart=apart), len(lengths)
    shares = cut(rows, lengths if known else None, layout)
    assert len(shares) == layout.processes
    assert shares[0]
    pieces = pieces_of(shares) if layout.bitwise else [p.positions for s in shares for p in s]
    assert np.concatenate(pieces).tolist() == list(range(rows))
    starts = {n for n in range(0, rows, size) if n == 0 or size == 1 or n < rows - 1}
    for piece in pieces:
        assert piece[0] in starts
        if len(starts.intersection(piece)) > 1:
            assert not apart
            assert len(piece) <= (layout.micro_batch or np.inf)
            assert not known or len(piece) * lengths[piece].max() <= (layout.micro_tokens or np.inf)


def cheapest(lengths, layout):
    """Tries every division. It gives the fewest refused single rows, and then the least cost."""
    descending = sorted(lengths, reverse=True)

    @cache
    def onward(start):
        if start == len(descending):
            return (0, 0)
        options = []
        for rows in range(1, len(descending) - start + 1):
            padded = rows * descending[start]
            if rows <= (layout.micro_batch or rows) and padded <= (layout.micro_tokens or padded):
                singles, total = onward(start + rows)
                options.append(
                    (singles + (rows < layout.least_rows), total + padded + layout.call_cost)
                )
        return min(options)

    return onward(0)


@seeded
@given(step_lengths, layouts)
def test_one_process_gets_the_cheapest_cut(lengths, layout):
    """No division is cheaper at the same peak, and a higher peak would save little."""
    layout = replace(layout, processes=1)
    pieces = pieces_of(cut(len(lengths), lengths, layout))
    singles = sum(len(piece) < layout.least_rows for piece in pieces)
    total = sum(cost(piece, lengths, layout) for piece in pieces)
    peak = max(len(piece) * lengths[piece].max() for piece in pieces)
    assert (singles, total) == cheapest(lengths, replace(layout, micro_tokens=peak))
    fewest_singles, least_total = cheapest(lengths, layout)
    assert singles == fewest_singles
    assert total <= 1.05 * least_total


@pytest.mark.parametrize("processes", [1, 2])
def test_the_truncated_samples_do_not_form_one_huge_piece(processes):
    lengths = np.array([512] * 6 + list(range(400, 10, -15)))
    shares = cut(len(lengths), lengths, Layout(processes, micro_batch=8))
    assert max(len(piece) * lengths[piece].max() for piece in pieces_of(shares)) <= 3 * 512
    assert all(any(lengths[piece.positions].max() == 512 for piece in share) for share in shares)


def test_samples_of_nearly_one_length_stay_in_large_pieces():
    lengths = np.array([512, 511] * 16)
    assert [len(piece) for piece in pieces_of(cut(32, lengths, Layout(1, 16)))] == [16, 16]


@seeded
@given(step_lengths, layouts, st.booleans())
def test_bitwise_ignore_the_process_count(lengths, layout, known):
    layout = replace(layout, bitwise=True)
    many, one = (
        [piece.tolist() for piece in pieces_of(cut(len(lengths), lengths if known else None, each))]
        for each in (layout, replace(layout, processes=1))
    )
    assert many == one


@seeded
@given(step_lengths, st.integers(1, 5), st.integers(2, 9), st.booleans())
def test_batchnorm_gets_a_single_row_only_when_it_must(lengths, processes, micro_batch, known):
    layout = Layout(processes, micro_batch, least_rows=2)
    pieces = pieces_of(cut(len(lengths), lengths if known else None, layout))
    unavoidable = len(lengths) == 1 or (micro_batch == 2 and len(lengths) % 2)
    assert sum(len(piece) == 1 for piece in pieces) == unavoidable


def test_equal_samples_are_spread_evenly():
    assert [len(piece) for piece in pieces_of(cut(9, None, Layout(1, 4)))] == [3, 3, 3]
    assert [len(piece) for piece in pieces_of(cut(9, None, Layout(2, 6)))] == [5, 4]


@pytest.mark.parametrize("processes", [2, 8, 64])
def test_ranks_are_balanced(processes):
    lengths = np.random.RandomState(0).lognormal(5.3, 0.8, 16 * processes).clip(8, 512).astype(int)
    layout = Layout(processes, micro_batch=8)
    shares = cut(len(lengths), lengths, layout)
    loads = [sum(cost(piece.positions, lengths, layout) for piece in share) for share in shares]
    assert max(loads) <= 1.05 * np.mean(loads)
    assert sum(loads) <= 1.25 * lengths.sum()
