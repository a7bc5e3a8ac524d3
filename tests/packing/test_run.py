"""A packed run is the padded one, or it stops."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

import samestep as ss
from samestep.noise import fused
from tests.packing import support
from tests.packing.support import (
    assert_same,
    by_token,
    flatten,
    make_model,
    make_plan,
    pad,
    padded,
    sample_losses,
    samples,
    train,
    whole_batches,
)

pytestmark = pytest.mark.filterwarnings("error::samestep.SamestepWarning")


def reference(kind, **changes):
    return whole_batches(make_model(kind, **changes), samples(), make_plan(samples()))


def packed_weights(kind, dropout, options):
    return train(make_model(kind, dropout), **options)[0]


@pytest.mark.parametrize("kind", ["gpt2", "own"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"micro_tokens": 14},
        {"micro_tokens": 45, "workers": 1},
        {"micro_batch": 5, "collate": lambda rows: {**ss.pack(rows)}},
        {"micro_tokens": 30, "collate": flatten},
        {"micro_tokens": 40, "packed": False},
    ],
)
def test_weights_are_those_of_padded_whole_batches(kind, options):
    assert_same(packed_weights(kind, 0.0, options), reference(kind))


def test_rows_are_shared_and_a_long_sample_goes_alone():
    batches = []
    train(make_model(), micro_tokens=14, seen=batches.append, audit=False)
    counts = [int((batch["position_ids"] == 0).sum()) for batch in batches]
    sizes = [int((batch["input_ids"] != 0).sum()) for batch in batches]
    assert sum(sizes) == 2 * sum(support.lengths_of(samples()))
    assert {(n, size) for n, size in zip(counts, sizes, strict=True) if size > 14} == {(1, 20)}
    assert sum(len(batch["input_ids"]) for batch in batches) < sum(counts)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "own"])
@pytest.mark.parametrize("options", [{}, {"micro_tokens": 30}, {"collate": flatten}])
def test_dropout_is_that_of_the_padded_run(kind, options):
    expected, _ = padded(make_model(kind, 0.2))
    # Llama's norms are float32.
    assert_same(packed_weights(kind, 0.2, options), expected, 1e-5 if kind == "llama" else 1e-11)
    assert not torch.allclose(*(next(iter(w.values())) for w in (expected, reference(kind))))


def test_dropout_in_a_fused_kernel_is_that_of_the_padded_run(monkeypatch):
    monkeypatch.setattr(fused, "FUSED_ATTENTION", {"cpu"})
    assert_same(train(make_model("gpt2", 0.2))[0], padded(make_model("gpt2", 0.2))[0])


def test_noise_in_collate_after_a_shift_and_for_each_sample():
    def spoiled(collate, rows):
        batch = collate(rows)
        batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.2] = 1
        return batch

    def loss(model, batch):
        losses, is_target = support.token_losses(model, batch)
        own = sample_losses(model, batch)
        return ss.Mean(F.dropout(losses), where=is_target) + ss.Mean(own * torch.rand_like(own))

    expected, _ = train(make_model(), loss, collate=partial(spoiled, pad), packed=False)
    assert_same(train(make_model(), loss, collate=partial(spoiled, ss.pack))[0], expected)


@pytest.mark.parametrize("processes", [2, 3])
def test_any_number_of_processes(ranks, processes):
    expected, _ = padded(make_model("own", 0.2))
    for found in ranks(processes, packed_weights, "own", 0.2, {"micro_tokens": 25}):
        assert_same(found, expected)


def test_bitwise_mode_ends_on_the_same_bits(ranks):
    arguments = "own", 0.2, {"micro_tokens": 25, "bitwise": True}
    [alone] = ranks(1, packed_weights, *arguments)
    assert_same(ranks(3, packed_weights, *arguments)[2], alone, 0)
    assert_same(alone, padded(make_model("own", 0.2))[0])


def by_sample(model, batch):
    losses = sample_losses(model, batch)
    return {"loss": ss.Mean(losses), "each": ss.Collect(losses.detach())}


@pytest.mark.parametrize("collate", [ss.pack, flatten])
def test_means_by_sample_and_collect(collate):
    found = train(make_model(), by_sample, collate=collate, micro_tokens=50)
    assert_same(found, padded(make_model(), by_sample))


@pytest.mark.parametrize("collate", [ss.pack, flatten])
def test_an_evaluation_is_right_even_if_its_model_would_mix_samples(collate):
    """As with gradient checkpointing, which turns the cache off in training only."""
    model, data = make_model(use_cache=True).eval(), samples()
    options = {"state": {"net": model}, "micro_tokens": 14, "progress": False}
    with ss.Run(make_plan(data), data, collate=collate, packed=True, **options) as run:
        found = run.evaluate(data, partial(by_sample, model))
    assert_same(found["each"], sample_losses(model, pad(data)).detach())


def own_loss(model, batch):
    return ss.Mean.from_mean(model(**batch).loss, (batch["labels"][:, 1:] != -100).sum())


def test_a_balance_loss_sees_no_filling():
    make = partial(make_model, "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    assert_same(train(make(), own_loss, micro_tokens=40)[0], padded(make(), own_loss)[0], 1e-5)
    model, data = make(), samples()
    losses = [
        ss.evaluate(model, data, partial(own_loss, model), collate=collate)["loss"]
        for collate in (pad, ss.pack)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def with_mask(model, batch):
    return by_token(model, batch | {"attention_mask": torch.ones_like(batch["labels"])})


def only_in_one_row(model, batch):
    """As flash attention does."""
    model.separates, was = len(batch["labels"]) == 1, model.separates
    try:
        return by_token(model, batch)
    finally:
        model.separates = was


@pytest.mark.parametrize("micro_tokens", [None, 30])
@pytest.mark.parametrize(
    ("make", "loss", "collate"),
    [
        (partial(make_model, use_cache=True), by_token, ss.pack),
        (partial(make_model, dropout=0.1, use_cache=True), by_token, ss.pack),
        (partial(make_model, use_cache=True), by_token, flatten),
        (make_model, with_mask, ss.pack),
        (partial(make_model, "bloom"), by_token, ss.pack),
        (partial(make_model, "own", separates=False), by_token, ss.pack),
        (partial(make_model, "own"), only_in_one_row, ss.pack),
    ],
)
def test_samples_that_see_each_other_stop_the_run(make, loss, collate, micro_tokens):
    model = make()
    with pytest.raises(
        ss.SamestepError, match=r"is packed, but .* see each other.*use_cache=False"
    ):
        train(model, loss, collate=collate, micro_tokens=micro_tokens)
    assert_same(support.weights(model), support.weights(make()), 0)


def test_a_model_that_counts_positions_from_elsewhere_stops_until_they_are_shifted():
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": 0}
    with pytest.raises(ss.SamestepError, match="other positions"):
        train(make_model("roberta", **off))

    def shifted(model, batch):
        return by_token(model, batch | {"position_ids": batch["position_ids"] + 1})

    assert_same(train(make_model("roberta", **off), shifted)[0], reference("roberta", **off))


@pytest.mark.parametrize("collate", [ss.pack, flatten])
def test_a_model_that_follows_the_column_only_in_wide_rows_stops(collate):
    """Its rows are narrow in the first steps."""
    data = sorted(samples(60), key=lambda sample: len(sample["input_ids"]))
    plan = make_plan(data, batch_size=10, shuffle=False)
    model = make_model("llama4_text", floor_scale=50, attn_scale=1.0)
    with pytest.raises(ss.SamestepError, match=r"Step [2-6] .* see each other"):
        train(model, data=data, plan=plan, collate=collate)


def test_a_leak_is_found_where_only_the_shortest_sample_has_a_target():
    data = [{"input_ids": [3] * n, "labels": [-100] * n} for n in (5, 6, 7)]
    data.append({"input_ids": [1, 2], "labels": [1, 2]})
    with pytest.raises(ss.SamestepError, match="see each other"):
        train(make_model("bloom"), data=data)


def test_a_model_that_takes_no_wide_row_is_audited_and_given_none():
    def loss(model, batch):
        assert batch["labels"].shape[1] <= support.LONGEST
        return by_token(model, batch)

    assert_same(train(make_model("own"), loss)[0], reference("own"))
    with pytest.raises(ss.SamestepError, match="see each other"):
        train(make_model("own", separates=False), loss)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda *given: ss.Mean(support.token_losses(*given)[0]), "filling of its rows enters"),
        (
            lambda *given: (
                by_token(*given) * 1
                + ss.Mean.from_sum(
                    (
                        support.token_losses(*given)[0] * torch.rand(len(given[1]["labels"]), 1)
                    ).sum(),
                    (given[1]["labels"][:, 1:] != -100).sum(),
                )
            ),
            "samples that share a row would share it",
        ),
    ],
)
def test_a_loss_that_follows_the_rows_stops(loss, message):
    with pytest.raises(ss.SamestepError, match=message):
        train(make_model(), loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"collate": pad}, "does not pack its samples"),
        ({"collate": None}, "does not pack its samples"),
        ({"plan": ss.Plan(29, batch_size=4, epochs=1)}, "Pass `lengths`"),
    ],
)
def test_bad_settings_get_the_cause(options, message):
    with pytest.raises(ss.SamestepError, match=message):
        train(make_model(), **options)


def test_a_kernel_for_variable_lengths_is_given_the_boundaries():
    def attention(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, **_):
        sizes = cu_seq_lens_q.diff().tolist()
        assert (len(query), max(sizes)) == (1, max_length_q)
        parts = zip(*(each.split(sizes, 2) for each in (query, key, value)), strict=True)
        outputs = [F.scaled_dot_product_attention(*each, is_causal=True) for each in parts]
        return torch.cat(outputs, 2).transpose(1, 2), None

    transformers.AttentionInterface.register("by_boundaries", attention)
    model = make_model(attn_implementation="by_boundaries")
    own = train(model, collate=partial(ss.pack, boundaries=True), micro_tokens=50)[0]
    assert_same(own, reference("gpt2"))
    # No flash kernel runs on a CPU, so this one takes such a name.
    transformers.AttentionInterface.register("flash_by_boundaries", attention)
    model = make_model()
    model.config._attn_implementation = "flash_by_boundaries"
    assert_same(train(model, micro_tokens=50)[0], reference("gpt2"))


def test_a_lack_of_memory_halves_the_real_tokens():
    def limited(batch):
        if int((batch["input_ids"] != 0).sum()) > 30:
            raise torch.OutOfMemoryError("out of memory")

    with pytest.warns(ss.SamestepWarning, match="ran out of memory"):
        found, _ = train(make_model("own"), seen=limited, audit=False)
    assert_same(found, reference("own"))


@pytest.mark.parametrize("is_in_state", [True, False])
def test_a_compiled_model_gets_a_few_shapes(is_in_state):
    data, graphs = samples(200), []
    plan, model = make_plan(data, epochs=1), make_model("own")

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, dynamic=False)
    trained = compiled if is_in_state else model
    train(
        trained, lambda _, batch: by_token(compiled, batch), data=data, plan=plan, micro_tokens=60
    )
    assert 0 < len(graphs) <= (4 if is_in_state else 6)
    assert_same(support.weights(model), whole_batches(make_model("own"), data, plan))


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 3.0]}


def with_rope(rope, threshold):
    rope = rope | {"factor": 2.0, "rope_theta": 1e4, "original_max_position_embeddings": threshold}
    return make_model("llama", max_position_embeddings=threshold, rope_parameters=rope)


@pytest.mark.parametrize("run", [train, padded])
@pytest.mark.parametrize("rope", [LONG_ROPE, {"rope_type": "dynamic"}])
def test_rotary_frequencies_that_follow_the_longest_sample_stop_the_run(run, rope):
    with pytest.raises(ss.SamestepError, match="changes the rotary frequencies"):
        run(with_rope(rope, 16), micro_tokens=40)


@pytest.mark.parametrize(("threshold", "shortest"), [(20, 1), (4, 5)])
def test_samples_on_one_side_of_its_threshold_train(threshold, shortest):
    data = [each for each in samples() if len(each["input_ids"]) >= shortest]
    expected = whole_batches(with_rope(LONG_ROPE, threshold), data, make_plan(data))
    found, _ = padded(with_rope(LONG_ROPE, threshold), data=data, micro_tokens=40)
    assert_same(found, expected, 1e-5)
