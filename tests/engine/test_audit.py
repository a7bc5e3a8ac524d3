import warnings

import pytest
import torch
import torch.nn.functional as F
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
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        self.recurrent = nn.GRU(16, 16, 2, dropout=0.2, batch_first=True)
        self.norm = norm(16)
        self.out = nn.Linear(16, TAGS)

    def forward(self, words):
        padding = words == 0 if self.masks else None
        hidden = self.layer(self.embedding(words), src_key_padding_mask=padding)
        hidden = F.dropout(self.recurrent(hidden)[0], 0.1, self.training)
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
        predicted, truth = model(batch[0])[:, 0].sigmoid(), F.one_hot(batch[0][:, 0] % TAGS, TAGS)
        score = 2 * (predicted * truth).sum(0) / (predicted.sum(0) + truth.sum(0))
        return Mean.from_mean(1 - score.mean(), len(truth))

    return loss


def first_token(model):
    return Joint(
        lambda batch: model(batch[0])[:, 0], lambda rows: (rows @ rows.T).logsumexp(1).mean()
    )


def noisy(generator):
    def make(model):
        def loss(batch):
            out = model(batch[0])
            return Mean((out - torch.randn(out.shape, generator=generator)) ** 2)

        return loss

    return make


def train(model, make_loss=tagging.token_loss, precision=None, lengths=None, **options):
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters()), precision=precision)
    plan = ss.Plan(len(DATA), batch_size=12, epochs=1, lengths=lengths)
    options = {"micro_batch": 6, "collate": reference.pad, "progress": False} | options
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ss.Run(plan, DATA, state={"net": learner}, **options) as run:
            for step in run:
                step.update(learner, make_loss(model))
    ours = [str(each.message) for each in caught if each.category is ss.SamestepWarning]
    return run.audits.get("net"), ours


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize(
    ("model", "make_loss", "cause", "words"),
    [
        ({"norm": nn.BatchNorm1d}, tagging.token_loss, "BatchNorm", "layer `norm`"),
        ({}, contrastive, "coupled loss", "Joint"),
        ({}, pooled_dice, "coupled loss", "Joint"),
        ({}, own_mean(len), "wrong count", "from_mean"),
        ({"masks": False}, tagging.token_loss, "padding", "Mask padded positions"),
        ({"masks": False}, first_token, "padding", "Mask padded positions"),
    ],
)
def test_each_cause_is_named_once(model, make_loss, cause, words, precision, lengths):
    outcome, [warning] = train(Encoder(**model), make_loss, precision, lengths)
    assert outcome == cause
    assert words in warning


@pytest.mark.parametrize("precision", [None, "bf16", "bf16 weights"])
@pytest.mark.parametrize(
    "make_loss", [tagging.token_loss, own_mean(lambda tags: (tags != -100).sum()), first_token]
)
def test_correct_models_pass(make_loss, precision):
    model = Encoder().bfloat16() if precision == "bf16 weights" else Encoder()
    assert train(model, make_loss, "bf16" if precision == "bf16" else None) == ("passed", [])


def test_data_with_a_generator_of_its_own_is_named():
    generator = torch.Generator()

    def collate(samples):
        words, tags = reference.pad(samples)
        return words, tags.masked_fill(torch.rand(tags.shape, generator=generator) < 0.5, -100)

    outcome, [warning] = train(Encoder(), collate=collate)
    assert outcome == "own generator"
    assert "Seed it for each sample" in warning


def test_a_pretrained_model_left_in_eval_mode_is_pointed_out():
    model = Encoder().eval()
    assert train(model) == ("passed", [])
    model.save_pretrained = print
    assert "`model.train()`" in train(model)[1][0]


def test_frozen_batchnorm_passes():
    model = Encoder(norm=nn.BatchNorm1d)
    model.norm.eval()
    assert train(model) == ("passed", [])
    assert model.training
    assert not model.norm.training


def random_collate(samples):
    words, tags = reference.pad(samples)
    return words, tags.masked_fill(torch.rand(tags.shape) < 0.1, -100)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"make_loss": noisy(None)}, "noise"),
        ({"make_loss": noisy(torch.Generator())}, "noise"),
        ({"micro_batch": 1}, "one row"),
        ({"collate": random_collate}, "`collate`"),
        ({"collate": random_collate, "workers": 1}, "`collate`"),
    ],
)
def test_what_cannot_be_audited_is_recorded_in_silence(options, reason):
    outcome, caught = train(Encoder(), **options)
    assert outcome.startswith("not audited")
    assert reason in outcome
    assert caught == []


def test_a_compiled_module_is_recorded_as_not_audited():
    model = reference.tagger()
    model.out.compile(backend="eager")
    assert train(model) == ("not audited: a compiled module", [])


@pytest.mark.parametrize("make_loss", [tagging.token_loss, contrastive, noisy(None)])
def test_the_run_ends_on_the_same_bits_with_and_without(make_loss):
    audited, plain = Encoder(), Encoder()
    for model in (audited, plain):
        nn.utils.parametrizations.spectral_norm(model.out)
    plain.load_state_dict(audited.state_dict())
    train(audited, make_loss)
    assert train(plain, make_loss, audit=False) == (None, [])
    assert_close(audited.state_dict(), plain.state_dict(), tolerance=0)


def test_only_rank_zero_warns(ranks):
    results = ranks(2, lambda: train(Encoder(), contrastive))
    assert [(outcome, len(caught)) for outcome, caught in results] == [
        ("coupled loss", 1),
        ("coupled loss", 0),
    ]
