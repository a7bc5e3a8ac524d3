"""A draw that cannot be tied to samples stops a step that is cut, and no other."""

import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from tests.noise import models
from tests.noise.models import HONEST, gap, tokens, train, vectors


def from_numpy(x):
    return x + torch.from_numpy(np.random.randn(*x.shape))  # here


def from_random(x):
    return torch.stack([row * random.random() for row in x])  # here


def from_a_table(x):
    return x + torch.randn(64, 6)[: len(x)]  # here


def chosen_rows(x):
    chosen = x[:, 0] > 0
    return x.index_put((chosen,), F.dropout(x[chosen]))  # here


def sorted_rows(x):
    order = x[:, 0].argsort()
    return F.dropout(x[order])[order.argsort()]  # here


def in_chunks(x):
    return torch.cat([F.dropout(chunk) for chunk in x.split(2)])  # here


def now_and_then(x):
    return torch.stack([row * torch.rand(()) if row[0] > 0 else row for row in x])  # here


def real_tokens(x, mask):
    return x.index_put((mask,), F.dropout(x[mask]))  # here


def a_place_in_the_width(x, _):
    place = torch.randint(x.shape[1], (len(x), 1, 1))  # here
    return x * (torch.arange(x.shape[1])[:, None] != place)


UNTIED = [from_numpy, from_random, from_a_table, chosen_rows, sorted_rows, in_chunks, now_and_then]


def made(body):
    return (
        tokens(body)
        if "_" in inspect.signature(body).parameters or body is real_tokens
        else vectors(body)
    )


def line_of(body):
    lines, first = inspect.getsourcelines(body)
    return first + next(n for n, line in enumerate(lines) if "# here" in line)


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.parametrize("body", [*UNTIED, real_tokens])
def test_the_stop_names_the_line_and_the_way_on(body, audit):
    with pytest.raises(
        ss.SamestepError, match=r'cannot be tied to samples.*noise="micro_batch"'
    ) as stop:
        train(made(body), micro_batch=3, audit=audit)
    assert f"test_untied.py:{line_of(body)}" in str(stop.value)
    assert "Step 1" in str(stop.value)


def sorted_with(noise):
    def body(x):
        order = x[:, 0].argsort()
        return noise(x[order])[order.argsort()]

    return vectors(body)


RARE = {
    "a row's coin": lambda x: x * (torch.rand(len(x), 1) > 0.02),
    "stochastic depth": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.98),
    "dropout": lambda x: F.dropout(x, 0.01),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", RARE)
def test_a_coin_that_rarely_falls_is_proven_too(name, seed):
    with pytest.raises(ss.SamestepError, match=r"Step 1 .* cannot be tied"):
        train(sorted_with(RARE[name]), micro_batch=3, seed=seed, audit=False)
    plain, options = vectors(RARE[name]), {"seed": seed, "audit": False}
    assert gap(train(plain, micro_batch=3, **options), train(plain, **options)) < 1e-13


def test_noise_that_grows_from_nothing_is_proven_once_it_shows():
    def warming_up(draw):
        def wrap(model, loss):
            first = model[0].weight.detach().clone()
            return lambda b: loss([draw(b[0], float(not model[0].weight.equal(first)))])

        return {"make": vectors(lambda x: x), "wrap": wrap, "audit": False}

    def on_sorted(x, strength):
        order = x[:, 0].argsort()
        return (x[order] + strength * torch.randn_like(x))[order.argsort()]

    with pytest.raises(ss.SamestepError, match=r"Step 2 .* cannot be tied"):
        train(micro_batch=3, **warming_up(on_sorted))
    honest = warming_up(lambda x, strength: x + strength * torch.randn_like(x))
    assert gap(train(micro_batch=3, **honest), train(**honest)) < 1e-13


@pytest.mark.parametrize("coin", [np.random.rand, random.random])
@pytest.mark.parametrize("falls", [lambda u: u < 0.01, lambda u: u > 0.99])
def test_mixing_behind_a_rare_coin_of_the_host_stops(coin, falls):
    mixup = vectors(lambda x: 0.7 * x + 0.3 * x.flip(0) if falls(coin()) else x)
    with pytest.raises(ss.SamestepError, match=r"Step 1 .* coupled"):
        train(mixup, micro_batch=3)


def test_a_draw_that_reads_the_padded_width_stops():
    with pytest.raises(ss.SamestepError, match=r"padding|cannot be tied"):
        train(tokens(a_place_in_the_width), micro_batch=3)


@pytest.mark.parametrize("body", UNTIED)
def test_a_whole_step_goes_on_and_so_does_noise_by_micro_batch(body):
    assert train(vectors(body)).any()
    assert train(vectors(body), micro_batch=3, noise="micro_batch").any()


@pytest.mark.parametrize("name", ["augmented in collate", "diffusion, stratified"])
def test_noise_that_follows_the_row_stops(name):
    with pytest.raises(ss.SamestepError, match=r"honest_models.py:\d+\) cannot be tied"):
        train(HONEST[name], micro_batch=3)


def test_every_rank_stops(ranks):
    errors = ranks.errors(2, train, vectors(from_numpy))
    assert all("cannot be tied" in str(error) for error in errors)


@pytest.mark.parametrize("audit", [True, False])
def test_a_draw_that_mixes_samples_is_reported_as_coupling(audit):
    mixup = vectors(lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))])
    with pytest.raises(ss.SamestepError, match=r'samples are coupled.*"Mixing samples"'):
        train(mixup, micro_batch=3, audit=audit)
    assert train(mixup, micro_batch=3, audit=audit, accept=["coupled loss"]).any()


def test_a_draw_that_begins_later_is_keyed_or_stops_then():
    def later(draw):
        def wrap(model, loss):
            first = model[0].weight.detach().clone()
            return lambda b: loss(b if model[0].weight.equal(first) else [draw(b[0])])

        return wrap

    plain, keyed = vectors(lambda x: x), later(F.dropout)
    whole = train(plain, wrap=keyed, audit=False)
    assert gap(whole, train(plain)) > 1e-3
    assert gap(train(plain, wrap=keyed, micro_batch=1, audit=False), whole) < 1e-13
    with pytest.raises(ss.SamestepError, match=r"Step 2 .* cannot be tied"):
        train(plain, wrap=later(from_numpy), micro_batch=3, audit=False)


def test_a_generator_or_a_seed_of_the_users_is_left_alone():
    seen = []

    def body(x):
        seen.append(torch.rand(6, generator=torch.Generator().manual_seed(7)))
        with torch.random.fork_rng():
            torch.manual_seed(7)
            seen.append(torch.rand(6))
        return F.dropout(x)

    whole, cut = (train(vectors(body), micro_batch=rows, audit=False) for rows in (6, 2))
    assert gap(cut, whole) < 1e-13
    expected = torch.rand(6, generator=torch.Generator().manual_seed(7))
    assert all(each.equal(expected) for each in seen)


@pytest.mark.parametrize("collate", [lambda rows: rows[0][None], torch.stack])
def test_samples_that_go_through_one_at_a_time_each_get_their_own_noise(collate):
    masks = []

    def make():
        table = nn.Embedding(models.WORDS, 32)

        def loss(ids):
            masks.append(F.dropout(torch.ones(len(ids), 32)))
            return ss.Mean((table(ids).sum(1) * masks[-1]).sum(1))

        return table, models.text, collate, loss

    train(make, micro_batch=1, audit=False)
    assert len({tuple(mask.flatten().tolist()) for mask in masks[-6:]}) == 6
