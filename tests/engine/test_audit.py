import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import samestep as ss
from samestep import Joint, Mean
from tests import reference, tagging
from tests.reference import TAGS, assert_close

DATA = reference.sentences(24, seed=2)
LENGTHS = reference.lengths_of(DATA)


class Encoder(nn.Module):
    def __init__(self, *, masks=True, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.masks = masks
        self.embedding = nn.Embedding(reference.VOCABULARY, 16)
        self.hidden = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        self.norm = norm(16)
        self.out = nn.Linear(16, TAGS)

    def forward(self, words):
        padding = words == 0 if self.masks else None
        hidden = self.hidden(self.embedding(words), src_key_padding_mask=padding)
        hidden = F.dropout(hidden, 0.1, self.training)
        return self.out(self.norm(hidden.flatten(0, 1))).unflatten(0, words.shape)


def own_mean(count):
    def make(model):
        def loss(batch):
            mean = F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1])
            return Mean.from_mean(mean, count(batch[1]))

        return loss

    return make


def contrastive(model):
    def loss(batch):
        rows = model(batch[0])[:, 0]
        return Mean(F.cross_entropy(rows @ rows.T, torch.arange(len(rows)), reduction="none"))

    return loss


def pooled_dice(model):
    def loss(batch):
        predicted, truth = (
            model(batch[0])[:, 0].sigmoid(),
            (batch[0][:, :1] * torch.arange(TAGS)).cos().abs(),
        )
        score = 2 * (predicted * truth).sum(0) / (predicted.sum(0) + truth.sum(0))
        return Mean.from_mean(1 - score.mean(), len(truth))

    return loss


def faint_contrast(model):
    return lambda batch: tagging.token_loss(model)(batch) + 1e-7 * contrastive(model)(batch)


def mean_with_padding(model):
    return lambda batch: Mean(F.cross_entropy(model(batch[0]).mT, batch[1], reduction="none"))


def first_token(model):
    return Joint(
        lambda batch: model(batch[0])[:, 0], lambda rows: (rows @ rows.T).logsumexp(1).mean()
    )


def noisy(draw, make_loss=tagging.token_loss):
    def make(model):
        def blurred(words):
            out = model(words)
            return out + torch.as_tensor(draw(out.shape)).to(out)

        return make_loss(blurred)

    return make


def attempt(model, make_loss=tagging.token_loss, precision=None, lengths=None, **options):
    """The outcome, the error if the run stopped, and the warnings."""
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters()), precision=precision)
    plan = ss.Plan(len(DATA), batch_size=12, epochs=1, lengths=lengths)
    options = {"micro_batch": 6, "collate": reference.pad, "progress": False} | options
    stopped, loss = None, make_loss(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = ss.Run(plan, DATA, state={"net": learner}, **options)
        try:
            with run:
                for step in run:
                    step.update(learner, loss)
        except ss.SamestepError as error:
            stopped = str(error)
    ours = [str(each.message) for each in caught if each.category is ss.SamestepWarning]
    return run.audits.get("net"), stopped, ours


def assert_stops(cause, words, model, *args, **options):
    before = copy.deepcopy(tagging.full_state(model))
    outcome, stopped, _ = attempt(model, *args, **options)
    assert outcome == cause
    assert words in stopped
    assert f'accept=["{cause}"]' in stopped
    assert_close(tagging.full_state(model), before, tolerance=0)
    return stopped


PASSED = ("passed", None, [])
FAULTS = [
    ({}, contrastive, "coupled loss", "Joint"),
    ({}, pooled_dice, "coupled loss", "Joint"),
    ({}, faint_contrast, "coupled loss", "Joint"),
    ({}, own_mean(len), "wrong count", "what the mean divides by"),
    ({}, own_mean(lambda _: 1), "wrong count", "what the mean divides by"),
    ({}, mean_with_padding, "padding", "Mask padded positions"),
    ({"masks": False}, tagging.token_loss, "padding", "Mask padded positions"),
    ({"masks": False}, first_token, "padding", "Mask padded positions"),
]


@pytest.mark.parametrize(
    "options",
    [{}, {"lengths": LENGTHS, "precision": "bf16"}, {"micro_batch": 1}],
    ids=["unsorted", "sorted under autocast", "one row"],
)
@pytest.mark.parametrize(("model", "make_loss", "cause", "words"), FAULTS)
def test_a_fault_stops_the_run_with_its_cause_line_and_fix(model, make_loss, cause, words, options):
    stopped = assert_stops(cause, words, Encoder(**model), make_loss, **options)
    assert "test_audit.py:" in stopped or "tagging.py:" in stopped


@pytest.mark.parametrize(("model", "make_loss", "cause", "words"), [FAULTS[n] for n in (0, 3, 6)])
def test_a_fault_shows_in_bfloat16_weights(model, make_loss, cause, words):
    assert_stops(cause, words, Encoder(**model).bfloat16(), make_loss)


def test_only_its_own_name_accepts_a_fault():
    assert attempt(Encoder(), contrastive, accept=["coupled loss"]) == ("coupled loss", None, [])
    assert_stops("coupled loss", "Joint", Encoder(), contrastive, accept=["padding"])
    with pytest.raises(ss.SamestepError, match=r"`accept` holds 'coupled'.*coupled loss"):
        attempt(Encoder(), accept=["coupled"])


def test_a_step_that_is_not_cut_goes_on():
    assert attempt(Encoder(), contrastive, micro_batch=12) == ("coupled loss", None, [])


def test_a_fault_stops_the_run_once_a_lack_of_memory_cuts_the_step():
    def tight(model):
        def loss(batch):
            if len(batch[0]) > 6:
                raise torch.OutOfMemoryError
            return contrastive(model)(batch)

        return loss

    assert_stops("coupled loss", "Joint", Encoder(), tight, micro_batch=12)


def test_a_term_that_comes_later_is_audited_then():
    def late(model):
        def loss(batch):
            term = tagging.token_loss(model)(batch)
            return term + contrastive(model)(batch) if model.out.weight._version > start else term

        start = model.out.weight._version
        return loss

    outcome, stopped, _ = attempt(Encoder(), late)
    assert (outcome, stopped[:6]) == ("coupled loss", "Step 2")


def test_coupling_that_needs_many_samples_shows():
    def hardest(model):
        def loss(batch):
            errors = model(batch[0])[:, 0].square().sum(1)
            return Mean(errors.topk(min(8, len(errors))).values)

        return loss

    assert_stops("coupled loss", "Joint", Encoder(), hardest, micro_batch=2)


def test_a_layer_that_starts_at_zero_hides_nothing():
    model = Encoder(masks=False)
    nn.init.zeros_(model.out.weight).requires_grad_()
    assert_stops("padding", "Mask", model)


def test_attention_across_packed_samples_is_not_blamed_on_padding():
    def pack(samples):
        return [torch.cat(column)[None] for column in zip(*samples, strict=True)]

    stopped = assert_stops("coupled loss", "packed", Encoder(), collate=pack, lengths=LENGTHS)
    assert "padding" not in stopped


NOISES = [
    torch.randn,
    lambda shape: np.random.randn(*shape),
    lambda shape: torch.empty(shape).log_normal_(),
    lambda shape, own=torch.Generator(): torch.randn(shape, generator=own),  # noqa: B008
]


@pytest.mark.parametrize("draw", NOISES)
def test_it_decides_with_noise_in_the_loss(draw):
    # NumPy's draws can only be seeded, so they follow the cut.
    noise = "micro_batch" if draw is NOISES[1] else "sample"
    assert attempt(Encoder(), noisy(draw), noise=noise) == PASSED
    assert_stops("coupled loss", "Joint", Encoder(), noisy(draw, contrastive))


def test_it_sees_a_wrong_count_and_padding_through_torchs_noise():
    assert_stops("wrong count", "divides by", Encoder(), noisy(torch.randn, own_mean(len)))
    assert_stops("padding", "Mask", Encoder(masks=False), noisy(torch.randn))


PARTNERS = [
    torch.randperm,
    np.random.permutation,
    lambda n: torch.rand(n).argsort(),
    lambda n: torch.arange(n).flip(0) if random.random() < 0.5 else torch.arange(n),
]


@pytest.mark.parametrize("micro_batch", [1, 6])
@pytest.mark.parametrize("partners", PARTNERS)
def test_mixup_is_coupled(partners, micro_batch):
    def mixup(samples):
        x, share = torch.stack([F.one_hot(w[0], 16).float() for w, _ in samples]), random.random()
        return share * x + (1 - share) * x[partners(len(x))]

    def make(model):
        return lambda x: Mean((model(x) - x) ** 2)

    options = {"collate": mixup, "micro_batch": micro_batch}
    assert_stops("coupled loss", "Mixing samples", nn.Linear(16, 16), make, **options)


def masking(generator):
    def collate(samples):
        words, tags = reference.pad(samples)
        return words, tags.masked_fill(torch.rand(tags.shape, generator=generator) < 0.2, -100)

    return collate


@pytest.mark.parametrize("workers", [0, 1])
def test_a_random_collate_passes_unless_its_generator_is_its_own(workers):
    assert attempt(Encoder(), collate=masking(None), workers=workers) == PASSED
    own = masking(torch.Generator())
    assert_stops("own generator", "seed it for each", Encoder(), collate=own, workers=workers)


def test_batchnorm_stops_or_in_bitwise_mode_warns_once_and_hides_no_fault():
    assert_stops("BatchNorm", "`norm_group=6`", Encoder(norm=nn.BatchNorm1d))
    outcome, stopped, [warning] = attempt(Encoder(norm=nn.BatchNorm1d), bitwise=True)
    assert (outcome, stopped) == ("BatchNorm", None)
    assert "layer `norm`" in warning
    assert_stops("coupled loss", "Joint", Encoder(norm=nn.BatchNorm1d), contrastive)


def test_frozen_batchnorm_passes():
    model = Encoder(norm=nn.BatchNorm1d)
    model.norm.eval()
    assert attempt(model) == PASSED
    assert model.training
    assert not model.norm.training


def test_a_pretrained_model_left_in_eval_mode_is_pointed_out():
    model = Encoder().eval()
    assert attempt(model) == PASSED
    model.save_pretrained = print
    assert "`model.train()`" in attempt(model)[2][0]


def first_alone(samples):
    return reference.pad(samples[:1])


def one_at_most(samples):
    [sample] = samples
    return reference.pad([sample])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"make_loss": noisy(lambda shape: np.random.default_rng().random(shape))}, "two differ"),
        ({"micro_batch": 1, "collate": first_alone}, "only the first sample"),
        ({"micro_batch": 1, "collate": one_at_most}, "ValueError: too many values"),
    ],
)
def test_what_it_cannot_decide_is_said_once(options, reason):
    outcome, stopped, [warning] = attempt(Encoder(), **options)
    assert (outcome[:13], stopped) == ("not audited: ", None)
    assert reason in outcome
    assert reason in warning


@pytest.mark.slow
def test_a_compiled_model_is_audited_and_still_compiles():
    def backend(graph, _):
        backend.graphs += 1
        return graph

    backend.graphs = 0
    assert attempt(torch.compile(reference.tagger(), backend=backend)) == PASSED
    assert backend.graphs
    compiled = torch.compile(reference.tagger(), backend=backend)
    assert_stops("coupled loss", "Joint", compiled, contrastive)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_wrapped_models_are_audited_on_all_ranks(ranks, wrapper):
    def audit():
        assert attempt(tagging.wrap(Encoder(), wrapper)) == PASSED
        for model, make_loss, cause, words in (FAULTS[n] for n in (0, 3, 6)):
            assert_stops(cause, words, tagging.wrap(Encoder(**model), wrapper), make_loss)
        assert_stops("BatchNorm", "norm_group", tagging.wrap(Encoder(norm=nn.BatchNorm1d), wrapper))

    ranks(2, audit)


class Meter:
    total = 0.0


class Observant(Encoder):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.out)
        self.calls, self.shapes, self.meter = 0, {"seen": []}, Meter()
        self.sums, self.histogram = torch.zeros(TAGS), np.zeros(20)
        self.metric, self.generator = torchmetrics.SumMetric(), np.random.default_rng(0)

    def forward(self, words):
        out = super().forward(words) + self.generator.random()
        self.calls += 1
        self.shapes["seen"].append(words.shape)
        self.meter.total += out.sum().item()
        self.sums += out.detach().sum((0, 1))
        self.histogram[words.shape[1]] += 1
        self.metric.update(out.detach().sum())
        return out


def test_it_leaves_no_trace():
    def train(audit):
        def make(model):
            def loss(batch):
                nonlocal rows
                rows += len(batch[0])
                sizes.append(len(batch[0]))
                return tagging.token_loss(model)(batch)

            return loss

        model, rows, sizes = Observant(), 0, []
        assert attempt(model, make, audit=audit) == ("passed" if audit else None, None, [])
        seen = model.calls, model.shapes, model.meter.total, model.sums, model.histogram
        return model.state_dict(), seen, model.metric.compute(), rows, sizes

    assert_close(train(True), train(False), tolerance=0)
