"""Every loss against the stock trainer on one process, with the whole step as one batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sentence_transformers import util
from torch import nn

from tests.sentence_transformers_adapter.support import (
    LOGGED,
    WIDTH,
    assert_same,
    encoder,
    losses,
    ours,
    outcome,
    steps_of,
    stock,
    texts,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

Ranking, Cached = losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss
ALL_WAYS = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")


def score(rng):
    return rng.randrange(5) / 4


def binary(rng):
    return rng.randrange(2)


def category(rng):
    return rng.randrange(3)


def vector(size):
    return lambda rng: [rng.uniform(-1, 1) for _ in range(size)]


def matryoshka(inner, **options):
    return lambda model: losses.MatryoshkaLoss(
        model, inner(model), [WIDTH, 5, 3], [1, 0.5, 2], **options
    )


def softmax(**options):
    return lambda model: losses.SoftmaxLoss(model, WIDTH, 3, **options).double()


def squared(output, labels):
    return F.mse_loss(output, labels.double())


class TwoLosses(nn.Module):
    """It embeds each column twice, learns a scale, and returns its components."""

    def __init__(self, model):
        super().__init__()
        self.ranking, self.order = Ranking(model), losses.CoSENTLoss(model)
        self.weight = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, columns, labels):
        ranking = self.ranking(columns, labels)
        return {"ranking": self.weight * ranking, "order": self.order(columns, labels)}


class Queued(nn.Module):
    """It keeps the last step's passages as negatives, and gives passages no gradient."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("queue", torch.zeros(2, WIDTH, dtype=torch.float64))

    def forward(self, columns, labels):
        queries = self.model(columns[0])["sentence_embedding"]
        with torch.no_grad():
            passages = self.model(columns[1])["sentence_embedding"]
        scores = queries @ torch.cat([passages, self.queue]).T
        self.queue = passages[:2] + self.queue / 2
        return F.cross_entropy(scores, torch.arange(len(scores)))


# The loss, the columns of text, a label, and whether one pass is enough.
CASES = {
    "ranking": (Ranking, 2, None, False),
    "hard negatives": (
        partial(Ranking, directions=ALL_WAYS, hardness_mode="all_negatives", hardness_strength=2),
        4,
        None,
        False,
    ),
    "gathering": (
        partial(Ranking, scale=2, similarity_fct=util.dot_score, gather_across_devices=True),
        3,
        None,
        False,
    ),
    "symmetric": (losses.MultipleNegativesSymmetricRankingLoss, 2, None, False),
    "cached": (partial(Cached, mini_batch_size=6, gather_across_devices=True), 3, None, False),
    "cached symmetric": (losses.CachedMultipleNegativesSymmetricRankingLoss, 2, None, False),
    "CoSENT": (losses.CoSENTLoss, 2, score, False),
    "AnglE": (losses.AnglELoss, 2, score, False),
    "Matryoshka ranking": (matryoshka(Ranking, n_dims_per_step=2), 3, None, False),
    "Matryoshka CoSENT": (matryoshka(losses.CoSENTLoss), 2, score, False),
    "Matryoshka cached": (matryoshka(Cached, n_dims_per_step=1), 2, None, False),
    "Matryoshka triplet": (matryoshka(losses.TripletLoss), 3, None, True),
    "Matryoshka drawn": (matryoshka(losses.TripletLoss, n_dims_per_step=1), 3, None, False),
    "cosine": (partial(losses.CosineSimilarityLoss, loss_fct=nn.L1Loss()), 2, score, True),
    "cosine, own": (partial(losses.CosineSimilarityLoss, loss_fct=squared), 2, score, False),
    "contrastive": (losses.ContrastiveLoss, 2, binary, True),
    "contrastive sum": (partial(losses.ContrastiveLoss, size_average=False), 2, binary, False),
    "triplet": (losses.TripletLoss, 3, None, True),
    "margin": (losses.MarginMSELoss, 4, vector(2), True),
    "MSE": (losses.MSELoss, 2, vector(WIDTH), True),
    "KL": (losses.DistillKLDivLoss, 3, vector(2), True),
    "softmax": (softmax(loss_fct=nn.CrossEntropyLoss(ignore_index=2)), 2, category, True),
    "softmax weighted": (
        softmax(loss_fct=nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.2]))),
        2,
        category,
        False,
    ),
    "online": (partial(losses.OnlineContrastiveLoss, margin=1), 2, binary, False),
    "batch hard": (losses.BatchHardTripletLoss, 1, category, False),
    "batch all": (losses.BatchAllTripletLoss, 1, category, False),
    "batch semi-hard": (losses.BatchSemiHardTripletLoss, 1, category, False),
    "batch soft": (losses.BatchHardSoftMarginTripletLoss, 1, category, False),
    "mega batch": (losses.MegaBatchMarginLoss, 2, None, False),
    "GIST": (lambda model: losses.GISTEmbedLoss(model, encoder(1).eval(), 0.2), 3, None, False),
    "cached GIST": (
        lambda model: losses.CachedGISTEmbedLoss(model, encoder(pooling_mode="max").eval(), 0.2, 6),
        2,
        None,
        False,
    ),
    "tension": (losses.ContrastiveTensionLossInBatchNegatives, 1, None, False),
    "orthogonal": (losses.GlobalOrthogonalRegularizationLoss, 2, None, False),
    "two losses": (TwoLosses, 2, score, False),
    "queue": (Queued, 2, None, False),
}
# A cached loss must give what the stock trainer gets from the uncached one.
UNCACHED = {
    "cached": Ranking,
    "cached symmetric": losses.MultipleNegativesSymmetricRankingLoss,
    "Matryoshka cached": matryoshka(Ranking, n_dims_per_step=1),
    "mega batch": partial(losses.MegaBatchMarginLoss, use_mini_batched_version=False),
    "cached GIST": lambda m: losses.GISTEmbedLoss(m, encoder(pooling_mode="max").eval(), 0.2),
}
# Left to the soak run, since a case that is kept takes the same path.
ALIKE = (
    *("symmetric", "cached symmetric", "AnglE", "cosine, own", "contrastive", "KL", "batch all"),
    *("batch semi-hard", "batch soft", "orthogonal", "gathering", "Matryoshka cached", "softmax"),
)
ON_SEVERAL = {2: ("gathering", "Matryoshka cached"), 3: ("CoSENT", "softmax")}


def train(folder, name, **keywords):
    make_loss, columns, label, _ = CASES[name]
    trainer, graphs = ours(folder, make_loss, texts(columns, label), **keywords), []

    def note(_, __, output):
        if trainer.state.global_step == 1:
            graphs.append(torch.is_grad_enabled())

    trainer.model[1].register_forward_hook(note)
    return outcome(trainer), steps_of(trainer), all(graphs)


def expected(folder, name, steps):
    make_loss, columns, label, _ = CASES[name]
    return outcome(stock(folder, UNCACHED.get(name, make_loss), texts(columns, label), steps))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.soak if name in ALIKE else []) for name in CASES]
)
def test_a_loss_is_that_of_the_whole_step(name, tmp_path):
    found, steps, is_one_pass = train(tmp_path, name, audit=False)
    assert all(row["grad_norm"] > 0 for row in found[1][:2])
    assert_same(found, expected(tmp_path, name, steps), names=LOGGED)
    assert is_one_pass == CASES[name][3]


@pytest.mark.parametrize(
    ("processes", "name"),
    [
        pytest.param(processes, name, marks=[] if name in quick else pytest.mark.soak)
        for processes, quick in ON_SEVERAL.items()
        for name in CASES
    ],
)
def test_on_several_processes(processes, name, tmp_path, ranks):
    answers = ranks(processes, train, tmp_path, name)
    reference = expected(tmp_path, name, answers[0][1])
    for found, *_ in answers:
        assert_same(found, reference, names=LOGGED)


def test_components_are_logged_as_the_steps(tmp_path):
    (_, logs), steps, _ = train(tmp_path, "two losses", audit=False)
    for row, theirs in zip(logs, expected(tmp_path, "two losses", steps)[1], strict=True):
        assert row["ranking"] + row["order"] == pytest.approx(row["loss"], abs=1e-12)
        assert round(row["order"], 4) == theirs["order"]


def test_a_repeated_step_moves_a_losss_state_once(tmp_path):
    trainer, failed = ours(tmp_path, Queued, texts(), audit=False), []

    def run_out_of_memory(*_):
        if trainer.state.global_step == 1 and torch.is_grad_enabled() and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError

    trainer.model[1].register_forward_hook(run_out_of_memory)
    with pytest.warns(UserWarning, match="ran out of memory"):
        found = outcome(trainer)
    assert_same(found, expected(tmp_path, "queue", steps_of(trainer)), names=LOGGED)
