"""Noise keyed by sample gives one run on any layout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import samestep as ss
from samestep.noise import fused
from tests.noise import models
from tests.noise.models import HONEST, LIBRARIES, PLAIN, gap, tokens, train, vectors

pytestmark = pytest.mark.filterwarnings("error::samestep.SamestepWarning")

MODELS = PLAIN | LIBRARIES
ROUNDING = 1e-13
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in LIBRARIES)) for name in MODELS]


@pytest.mark.parametrize("name", NAMES)
def test_every_cut_gives_the_whole_batchs_run(name):
    whole = train(MODELS[name], audit=False)
    assert gap(train(MODELS[name], micro_batch=1, audit=False), whole) < ROUNDING
    assert gap(train(MODELS[name], micro_batch=4), whole) < ROUNDING


def test_noise_keyed_by_micro_batch_follows_the_cut():
    whole, cut = (train(PLAIN["lstm"], micro_batch=n, noise="micro_batch") for n in (6, 4))
    assert gap(whole, cut) > 1e-4


@pytest.mark.parametrize(
    "name", ["gpt2", "bert", "t5", "llama", "transformer", "lstm", "diffusion"]
)
def test_any_number_of_processes(ranks, name):
    whole = train(MODELS[name], audit=False)
    for processes, micro_batch in ((2, 2), (3, None)):
        for own in ranks(processes, train, MODELS[name], micro_batch=micro_batch, audit=False):
            assert gap(own, whole) < ROUNDING


def test_a_resnet_with_stochastic_depth(ranks):
    whole = train(models.resnet, norm_group=2)
    for processes, micro_batch in ((1, 2), (2, 4), (3, None)):
        for own in ranks(processes, train, models.resnet, norm_group=2, micro_batch=micro_batch):
            assert gap(own, whole) < ROUNDING


@pytest.mark.parametrize("name", ["transformer", "batch x heads, padded on the left"])
def test_a_cut_by_length(name):
    whole = train(MODELS[name], audit=False)
    assert gap(train(MODELS[name], lengths=True, micro_tokens=26), whole) < ROUNDING


def test_samples_that_are_packed_end_to_end():
    whole, *cuts = (
        train(HONEST["packed documents"], lengths=True, micro_batch=rows) for rows in (6, 1, 4)
    )
    assert max(gap(cut, whole) for cut in cuts) < ROUNDING


def test_a_fixed_width_gives_the_noise_of_the_least_padding():
    def wide():
        model, sample, collate, loss = PLAIN["batch x heads"]()
        return model, sample, lambda rows: F.pad(ids := collate(rows), (0, 20 - ids.shape[1])), loss

    assert gap(train(wide, micro_batch=4), train(PLAIN["batch x heads"])) < ROUNDING


def test_the_side_of_the_padding_is_known_before_the_first_step_that_has_any():
    def late():
        model, _, collate, loss = PLAIN["batch x heads, padded on the left"]()
        order = ss.Plan(12, batch_size=6, steps=1).samples(1)
        lengths = iter(9 if n in order or n % 2 else 4 + n // 4 for n in range(12))
        return model, lambda: torch.randint(1, 9, (next(lengths),)), collate, loss

    assert gap(train(late, micro_batch=1), train(late)) < ROUNDING


@pytest.mark.parametrize("name", ["a loop in collate", "bert"])
def test_workers_draw_as_the_main_process_does(name):
    assert gap(train(MODELS[name], micro_batch=2, workers=2), train(MODELS[name])) < ROUNDING


def test_activation_checkpointing_replays_the_noise():
    plain = vectors(lambda x, block: block(block(x)), lambda: models.mlp(6, 6))
    for name in ("checkpointed", "checkpointed, reentrant"):
        assert gap(train(PLAIN[name], micro_batch=4), train(plain)) < ROUNDING


def test_a_retry_after_running_out_of_memory_replays_the_noise():
    def limited(_, loss):
        def own(ids):
            term = loss(ids)
            if len(ids) > 2:
                raise torch.OutOfMemoryError
            return term

        return own

    with pytest.warns(ss.SamestepWarning, match="ran out of memory"):
        retried = train(PLAIN["lstm"], wrap=limited, audit=False)
    assert gap(retried, train(PLAIN["lstm"])) < ROUNDING


def test_the_counting_pass_replays_the_noise():
    def two_denominators(model, _):
        def loss(batch):
            states = model[0](batch[0])
            kept = torch.rand(states.shape) < 0.5
            return ss.Mean(states[kept] ** 2) + ss.Mean(F.dropout(states)[~kept] ** 2)

        return loss

    whole, cut = (train(vectors(None), wrap=two_denominators, micro_batch=n) for n in (6, 1))
    assert gap(cut, whole) < ROUNDING


def in_ddp(model, _):
    model[1] = DistributedDataParallel(model[1])
    return lambda batch: ss.Mean((model[1](model[0](batch[0])) - 1) ** 2)


def in_fsdp(model, _):
    for module in model:
        fully_shard(module)


@pytest.mark.parametrize("wrap", [in_ddp, in_fsdp])
def test_wrappers_change_no_noise(ranks, wrap):
    make = vectors(lambda x, block: block(x), lambda: models.mlp(6, 6))
    whole = train(make, batch_size=5)
    for own in ranks(2, train, make, wrap=wrap, batch_size=5, micro_batch=2):
        assert gap(own, whole) < ROUNDING


def test_bitwise_runs_have_the_same_noise_and_the_same_bits(ranks):
    make, options = PLAIN["transformer"], {"micro_batch": 2, "bitwise": True}
    alone = train(make, **options)
    assert gap(alone, train(make)) < ROUNDING
    assert all(own.equal(alone) for own in ranks(3, train, make, **options))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_code_is_compiled_and_draws_the_same(backend):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(0.3)

        def forward(self, x):
            scale = 1 + marker if torch.compiler.is_compiling() else 1
            return self.dropout(self.linear(x)) + scale * torch.randn_like(x) * torch.rand(())

    def compiled(model, _):
        model[1].compile(backend=backend, fullgraph=True, dynamic=True)

    torch.compiler.reset()
    make, marker = tokens(lambda x, _, block: block(x), Block), 0
    eager = train(make)
    assert gap(train(make, wrap=compiled, micro_batch=3), eager) < ROUNDING
    if backend == "aot_eager":
        marker = 1
        assert gap(train(make, wrap=compiled, micro_batch=3), eager) > 1e-3


@pytest.mark.slow
def test_code_that_was_compiled_before_the_run_is_compiled_again():
    def warmed_up(model, _):
        model[1].compile()
        model[1](torch.ones(3, 6, dtype=torch.float64, requires_grad=True))

    torch.compiler.reset()
    make = vectors(lambda x, block: block(x), lambda: nn.Dropout(0.3))
    assert gap(train(make, wrap=warmed_up, micro_batch=3), train(make)) < ROUNDING


@pytest.mark.parametrize("side", ["right", "left"])
def test_fused_attention_is_called_for_each_sample_at_its_own_length(monkeypatch, side):
    monkeypatch.setattr(fused, "FUSED_ATTENTION", {"cpu"})
    kernel, shapes = fused.compat.as_composite, []

    def watched(operation, *args, **given):
        shapes.append(tuple((args[0] if args else given["query"]).shape))
        return kernel(operation, *args, **given)

    monkeypatch.setattr(fused.compat, "as_composite", watched)
    layer = models.layer_of(nn.TransformerEncoderLayer, 8, 2, 16, 0.3, batch_first=True)
    make = tokens(lambda x, mask, f: f(x, src_key_padding_mask=~mask), layer, side=side)
    whole = train(make)
    data = models.prepared(make)[1]
    last = ss.Plan(12, batch_size=6, steps=3).samples(3)
    assert shapes[-6:] == [(1, 2, len(data[index]), 4) for index in last]
    assert max(gap(train(make, micro_batch=rows), whole) for rows in (1, 4)) < ROUNDING


def test_fused_attention_whose_lengths_do_not_show_is_computed_in_the_open(monkeypatch):
    def causal(x, _):
        heads = x.unflatten(2, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)

    plain = train(tokens(causal))
    monkeypatch.setattr(fused, "FUSED_ATTENTION", {"cpu"})
    assert gap(train(tokens(causal), micro_batch=4), plain) < ROUNDING
    whole, cut = (train(PLAIN["transformer"], micro_batch=rows) for rows in (6, 1))
    assert gap(cut, whole) < ROUNDING
