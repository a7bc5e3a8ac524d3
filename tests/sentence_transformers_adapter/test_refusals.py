"""What cannot be exact stops before any weight changes, with its name."""

import re
from copy import deepcopy

import pytest
import sentence_transformers
import torch
from sentence_transformers import SentenceTransformerTrainer
from sentence_transformers.base.sampler import DefaultBatchSampler
from torch import nn

from samestep.errors import SamestepError
from samestep.sentence_transformers import SameStepSentenceTransformerTrainer
from tests.sentence_transformers_adapter.support import (
    LOGGED,
    WIDTH,
    assert_same,
    encoder,
    layers,
    losses,
    modules,
    ours,
    outcome,
    steps_of,
    stock,
    texts,
)

pytestmark = pytest.mark.slow

Ranking, KEY = losses.MultipleNegativesRankingLoss, "sentence_embedding"


def stops(message, folder, make_loss=Ranking, data=None, model=None, **options):
    model = model or encoder()
    before = deepcopy(model.state_dict())
    with pytest.raises(SamestepError, match=message):
        ours(folder, make_loss, texts() if data is None else data, model=model, **options).train()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Own(nn.Module):
    def __init__(self, model, embed):
        super().__init__()
        self.model, self.teacher, self.embed = model, deepcopy(model), embed

    def forward(self, columns, labels):
        return self.embed(self, columns[0]).square().mean()


def in_eval_mode(loss, column):
    rows = loss.model.eval()(column)[KEY]
    loss.model.train()
    return rows


def with_moved_teacher(loss, column):
    for own, student in zip(loss.teacher.parameters(), loss.model.parameters(), strict=True):
        own.data.lerp_(student.data, 0.1)
    return loss.model(column)[KEY] * loss.teacher(column)[KEY]


def frozen(loss, column):
    return loss.model.requires_grad_(False)(column)[KEY]


def by_type(loss, column):
    return loss.model(column)[KEY] * (1 + isinstance(column["input_ids"], torch.Tensor))


OWN = {
    'uses "token_embeddings"': lambda loss, column: loss.model(column)["token_embeddings"][:, 0],
    'uses "attention_mask"': lambda _, column: torch.cat([dict(column).get("attention_mask")]),
    'uses "input_ids"': lambda loss, column: loss.model[0](column)["token_embeddings"],
    "embeds something other": lambda loss, _: loss.model(loss.model.preprocess(["w1"]))[KEY],
    "passes an encoder more": lambda loss, column: loss.model(column, task="query")[KEY],
    "calls no SentenceTransformer": lambda loss, _: next(loss.model.parameters()),
    "changes `.*training` in an encoder": in_eval_mode,
    "writes to an encoder's weights": with_moved_teacher,
    "replaces or freezes": frozen,
    "but the sentence embeddings alone give": by_type,
}


@pytest.mark.parametrize("message", OWN)
def test_a_users_loss_that_needs_more_than_embeddings(message, tmp_path):
    stops(f"Own,? {message}", tmp_path, lambda model: Own(model, OWN[message]))


def test_a_loss_that_begins_to_embed_more(tmp_path):
    def embed(loss, column):
        calls = 1 + trainer.state.global_step
        return sum(loss.model(column)[KEY] for _ in range(calls))

    trainer = ours(tmp_path, lambda model: Own(model, embed), texts(), audit=False)
    with pytest.raises(SamestepError, match="Own calls its encoders in other ways"):
        trainer.train()
    assert trainer.state.global_step == 1


def learned_scale(model):
    loss = losses.CachedMultipleNegativesRankingLoss(model)
    loss.extra = nn.Parameter(torch.ones(()))
    return loss


@pytest.mark.parametrize(
    ("message", "make_loss"),
    [
        ("AdaptiveLayerLoss needs", lambda m: losses.AdaptiveLayerLoss(m, Ranking(m))),
        ("Matryoshka2dLoss needs", lambda m: losses.Matryoshka2dLoss(m, Ranking(m), [WIDTH, 4])),
        ('ContrastiveTensionLoss uses "attention_mask"', losses.ContrastiveTensionLoss),
        ("CachedMultipleNegativesRankingLoss holds parameters", learned_scale),
    ],
)
def test_their_losses_that_are_refused(message, make_loss, tmp_path):
    stops(message, tmp_path, make_loss)


class OwnLoss(SameStepSentenceTransformerTrainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class OwnSampler(SameStepSentenceTransformerTrainer):
    def get_batch_sampler(self, dataset, **options):
        return DefaultBatchSampler(range(len(dataset)), **options)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("OwnLoss overrides `compute_loss`", {"kind": OwnLoss}),
        ("would be dropped", {"kind": OwnSampler}),
        ("would be dropped", {"kind": OwnSampler, "data": {"a": texts(), "b": texts()}}),
        ("is DefaultBatchSampler", {"args": {"batch_sampler": DefaultBatchSampler}}),
        ("groups by label, but", {"args": {"batch_sampler": "group_by_label"}}),
        ('Pass `tail="drop"`', {"args": {"dataloader_drop_last": True}}),
        ("Iterable datasets", {"data": texts().to_iterable_dataset(), "args": {"max_steps": 2}}),
        ("`count` has no use", {"count": len}),
        ("Pass `batch_size`", {"batch_size": None}),
    ],
)
def test_settings_that_are_refused(message, options, tmp_path):
    stops(message, tmp_path, **options)


def test_a_model_that_sees_its_padding(tmp_path):
    class Unmasked(modules.Pooling):
        def forward(self, features, **_):
            return features | {KEY: features["token_embeddings"].mean(1)}

    stops("padding", tmp_path, model=encoder(stack=[layers()[0], Unmasked(WIDTH)]))


def test_an_upstream_change_that_would_be_missed_names_the_version(tmp_path, monkeypatch):
    before = SentenceTransformerTrainer.compute_loss
    monkeypatch.setattr(SentenceTransformerTrainer, "compute_loss", lambda *a: before(*a) / 2)
    stops(re.escape(f"sentence-transformers {sentence_transformers.__version__} gets"), tmp_path)


def test_a_loss_that_upstream_makes_a_sum_stays_exact(tmp_path, monkeypatch):
    before = losses.TripletLoss.compute_loss_from_embeddings

    def summed(self, embeddings, labels):
        return before(self, embeddings, labels) * len(embeddings[0])

    monkeypatch.setattr(losses.TripletLoss, "compute_loss_from_embeddings", summed)
    trainer = ours(tmp_path, losses.TripletLoss, texts(3), audit=False)
    reference = stock(tmp_path, losses.TripletLoss, texts(3), steps_of(trainer))
    assert_same(outcome(trainer), outcome(reference), names=LOGGED)
