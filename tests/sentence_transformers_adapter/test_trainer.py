"""All around the loss: memory, prompts, dropout, evaluation, several datasets and resuming."""

import random
import re
from collections import deque
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from datasets import concatenate_datasets
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator

from examples import intents
from samestep.errors import CheckpointError
from samestep.sentence_transformers import SameStepSentenceTransformerTrainer
from tests.sentence_transformers_adapter.support import (
    LOGGED,
    WIDTH,
    arguments,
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
from tests.sentence_transformers_adapter.test_losses import (
    Cached,
    Ranking,
    TwoLosses,
    category,
    matryoshka,
    score,
    softmax,
)

pytestmark = pytest.mark.slow


def with_token_limit(loss, tokens):
    """It is raised to the longest text's 11, which leaves room for two short pairs."""
    loss.mini_batch_num_tokens = tokens
    return loss


def repeating(columns=2, label=None):
    data = texts(columns, label, size=12)
    return concatenate_datasets([data, data.select([0, 1, 2, 5])])


@pytest.mark.parametrize(
    ("make_loss", "size", "rows"),
    [
        (Ranking, 3, 3),
        (partial(Cached, mini_batch_size=4), 7, 2),
        (lambda model: with_token_limit(Cached(model), 4), 7, 2),
    ],
)
def test_the_model_sees_micro_batches_of_like_lengths(make_loss, size, rows, tmp_path):
    args, seen = {"per_device_train_batch_size": size}, []
    trainer = ours(tmp_path, make_loss, texts(), args, audit=False)

    def note(_, inputs):
        if torch.is_grad_enabled():
            seen.append((trainer.state.global_step, inputs[0]["attention_mask"].sum(1)))

    trainer.model[1].register_forward_pre_hook(note)
    trainer.train()
    assert max(len(lengths) for _, lengths in seen) == rows
    second = [lengths for step, lengths in seen if step == 1]
    longest = torch.cat(list(map(torch.maximum, second[::2], second[1::2]))).tolist()
    assert longest == sorted(longest, reverse=True)


def routed():
    queries, passages = layers(0, include_prompt=False), layers(1)
    return encoder(stack=[modules.Router.for_query_document(queries, passages)])


def static():
    tokenizer = layers()[0].tokenizer
    torch.manual_seed(0)
    return encoder(stack=[modules.StaticEmbedding(tokenizer, embedding_dim=WIDTH)])


def adapted():
    model = encoder()
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(r=2, target_modules=["query", "value"]))
    return model.double()


@pytest.mark.parametrize(
    ("make_model", "args"),
    [
        (
            routed,
            {
                "router_mapping": {"anchor": "query", "positive": "document"},
                "prompts": {"anchor": "query ", "positive": "passage "},
                "learning_rate_mapping": {r"\.query\.0\.": 0.05},
            },
        ),
        (static, {"max_grad_norm": 0.1, "gradient_accumulation_steps": 2}),
        pytest.param(adapted, {"gradient_checkpointing": True}, marks=pytest.mark.soak),
    ],
)
def test_other_models(make_model, args, tmp_path):
    trainer = ours(tmp_path, Ranking, texts(), args, make_model())
    reference = stock(tmp_path, Ranking, texts(), steps_of(trainer), args, make_model())
    assert_same(outcome(trainer), outcome(reference), names=LOGGED)


class TwoViews(Ranking):
    """Only dropout tells them apart."""

    def forward(self, columns, labels):
        first, second = (self.model(columns[0])["sentence_embedding"] for _ in range(2))
        return (first - second).square().mean()


def with_dropout(folder, make_loss, rows):
    data, args = texts(3, size=9), {"per_device_train_batch_size": rows}
    return outcome(ours(folder, make_loss, data, args, encoder(dropout=0.2), audit=False))


def test_dropout_is_new_in_each_call(tmp_path):
    assert with_dropout(tmp_path, TwoViews, 7)[1][0]["loss"] > 0.01


@pytest.mark.soak
@pytest.mark.parametrize("make_loss", [Ranking, losses.TripletLoss, TwoViews])
def test_dropout_is_the_same_on_any_layout(make_loss, tmp_path, ranks):
    whole = with_dropout(tmp_path, make_loss, 7)
    for found in ranks(2, with_dropout, tmp_path, make_loss, 2):
        assert_same(found, whole)


class Counted(TripletEvaluator):
    calls = 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return super().__call__(*args, **kwargs)


def evaluated(folder, make_loss, rows, sampler):
    data = repeating(3)
    evaluator = Counted(*(list(data[name]) for name in data.column_names))
    args = {"per_device_eval_batch_size": rows, "batch_sampler": sampler}
    trainer = ours(folder, make_loss, None, args, eval_dataset=data, evaluator=evaluator)
    return trainer.evaluate(), evaluator.calls


def groups_seen(folder, sampler):
    """A loss whose labels are the samples' indices tells which it saw together."""
    groups = []

    class Telling(Ranking):
        def forward(self, columns, labels):
            groups.append(labels.tolist())
            return super().forward(columns, labels)

    data = repeating(3).add_column("label", range(16))
    ours(folder, Telling, None, {"batch_sampler": sampler}, eval_dataset=data).evaluate()
    return [group for group in groups if group != [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("make_loss", "sampler"),
    [(Ranking, "no_duplicates"), (losses.TripletLoss, "batch_sampler")],
)
def test_evaluation(make_loss, sampler, tmp_path, ranks):
    data, groups = repeating(3), groups_seen(tmp_path, sampler)
    assert sorted(index for group in groups for index in group) == list(range(16))
    assert len(groups[0]) == 7
    if sampler == "no_duplicates":
        assert all(len(set(data[group]["anchor"])) == len(group) for group in groups)
    model = encoder().eval()
    reference, total = stock(tmp_path, make_loss, data, groups, model=model), 0
    for group in groups:
        batch = reference.data_collator([data[index] for index in group])
        total += len(group) * reference.compute_loss(model, batch).item()
    accuracy = TripletEvaluator(*(list(data[name]) for name in data.column_names))(model)

    answers = ranks(3, evaluated, tmp_path, make_loss, 2, sampler)
    assert [calls for _, calls in answers] == [1, 0, 0]
    for metrics, _ in [*answers, evaluated(tmp_path, make_loss, 16, sampler)]:
        assert metrics["eval_loss"] == pytest.approx(total / 16, abs=1e-12)
        assert metrics["eval_cosine_accuracy"] == accuracy["cosine_accuracy"]


def test_an_evaluator_alone_and_its_failure(tmp_path, ranks):
    def evaluate(fails):
        def evaluator(*_):
            if fails:
                raise ValueError("no corpus")
            return {"rank": dist.get_rank()}

        return ours(tmp_path, Ranking, texts(), evaluator=[evaluator]).evaluate()

    for metrics in ranks(2, evaluate, False):
        assert metrics["eval_rank"] == 0
        assert "eval_loss" not in metrics
    assert all("no corpus" in str(error) for error in ranks.errors(2, evaluate, True))


def several():
    return {"pairs": repeating(), "classes": texts(2, category, size=9, seed=1)}


SEVERAL_LOSSES = {"pairs": matryoshka(Ranking, n_dims_per_step=1), "classes": softmax()}


def make_several(model):
    return {name: make_loss(model) for name, make_loss in SEVERAL_LOSSES.items()}


def test_several_datasets_with_a_loss_each(tmp_path, ranks):
    args = {"prompts": {"pairs": {"anchor": "query "}}, "max_grad_norm": 2}

    def train():
        trainer = ours(tmp_path, make_several, several(), args)
        if dist.get_rank():
            torch.nn.init.normal_(trainer.loss["classes"].classifier.weight)  # As with no seed.
        return outcome(trainer), steps_of(trainer)

    answers = ranks(2, train)
    assert len(answers[0][1]) == 5
    reference = outcome(stock(tmp_path, make_several, several(), answers[0][1], args))
    for found, _ in answers:
        assert_same(found, reference, names=LOGGED)


class Scaled(TwoLosses):
    def forward(self, columns, labels):
        rows = [self.order.model(column)["sentence_embedding"] for column in columns]
        ranking = self.weight * self.ranking.compute_loss_from_embeddings(rows, labels)
        return {"ranking": ranking, "order": self.order.compute_loss_from_embeddings(rows, labels)}


def resumable(folder, rows, sampler="no_duplicates", **resume):
    """It has dropout, a loss with weights and components, two epochs, and a log across the save."""
    args = {"batch_sampler": sampler, "per_device_train_batch_size": rows, "optim": "adamw_torch"}
    args |= {"num_train_epochs": 2, "logging_steps": 3, "save_strategy": "steps", "save_steps": 4}
    args |= {"eval_strategy": "epoch", "per_device_eval_batch_size": rows, "adam_epsilon": 0.01}
    data, model = repeating(2, score), encoder(dropout=0.1)
    trainer = ours(folder, Scaled, data, args, model, eval_dataset=data, audit=False)
    return outcome(trainer, **resume)


class Banked(torch.nn.Module):
    """It warms up, keeps earlier negatives, and needs more than four samples for the hardest."""

    def __init__(self, model):
        super().__init__()
        self.model, self.calls, self.bank = model, 0, deque(maxlen=2)

    def forward(self, columns, labels):
        first, second = (self.model(column)["sentence_embedding"] for column in columns)
        scores = first @ torch.cat([second, *self.bank]).T
        self.bank.append(second.detach())
        self.calls += 1
        return (scores.topk(5).values.mean() - scores.diag().mean()) * self.calls / 40


def test_a_loss_keeps_its_counter_and_its_bank_through_a_resume(tmp_path):
    data, args = texts(2, size=18), {"save_strategy": "steps", "save_steps": 1}
    trainer = ours(tmp_path, Banked, data, args, batch_size=6)
    unbroken = outcome(trainer)
    expected = outcome(stock(tmp_path / "stock", Banked, data, steps_of(trainer)))
    assert_same(unbroken, expected, names=LOGGED)
    resumed = ours(tmp_path / "later", Banked, data, args, batch_size=6, micro_batch=2)
    assert_same(outcome(resumed, resume_from_checkpoint=f"{tmp_path}/checkpoint-2"), unbroken)
    origin = tmp_path / "checkpoint-2"
    branch = ours(tmp_path / "branch", Banked, data, args, batch_size=6, resume_from=origin)
    assert_same(outcome(branch), unbroken)


def test_a_resume_on_another_layout(tmp_path, ranks):
    unbroken, checkpoint = resumable(tmp_path / "a", 4), str(tmp_path / "a" / "checkpoint-4")
    last = unbroken[1][-1]
    assert last["eval_ranking"] + last["eval_order"] == pytest.approx(last["eval_loss"], abs=1e-12)
    for found in ranks(3, resumable, tmp_path / "b", 2, resume_from_checkpoint=checkpoint):
        assert_same(found, unbroken)
    with pytest.raises(CheckpointError, match="shuffle was 'steps of no duplicates"):
        resumable(tmp_path / "c", 4, "batch_sampler", resume_from_checkpoint=checkpoint)
    saved = SentenceTransformer(str(tmp_path / "b" / "checkpoint-6"), device="cpu")
    weights = torch.cat([each.flatten() for each in saved.parameters()])
    torch.testing.assert_close(weights, unbroken[0][: len(weights)], rtol=0, atol=1e-10)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("make_loss", "data", "args", "keywords"),
    [
        (losses.BatchHardTripletLoss, (1, category), {"batch_sampler": "group_by_label"}, {}),
        (Ranking, (2,), {"dataloader_num_workers": 1}, {"batch_tokens": 90, "micro_tokens": 24}),
        (Ranking, (2,), {"dataloader_drop_last": True}, {"tail": "drop"}),
        (Ranking, (2,), {"max_steps": 5}, {"tail": "carry"}),
    ],
)
def test_other_plans(make_loss, data, args, keywords, tmp_path, ranks):
    def train():
        size = {} if "batch_tokens" in keywords else {"batch_size": 6}
        trainer = ours(tmp_path, make_loss, texts(*data), args, **size, **keywords)
        return outcome(trainer), steps_of(trainer)

    found, steps = ranks(2, train)[1]
    assert_same(found, outcome(stock(tmp_path, make_loss, texts(*data), steps)), names=LOGGED)


@pytest.mark.soak
@pytest.mark.parametrize("make_loss", [Ranking, matryoshka(Cached), losses.TripletLoss])
def test_bfloat16(make_loss, tmp_path):
    args = {"bf16": True, "max_steps": 1}
    try:
        trainer = ours(tmp_path, make_loss, texts(3), args, encoder().float())
        reference = stock(tmp_path, make_loss, texts(3), steps_of(trainer), args, encoder().float())
        [found], [expected] = outcome(trainer)[1], outcome(reference)[1]
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    for name in ("loss", "grad_norm"):
        assert found[name] == pytest.approx(expected[name], rel=0.05)


@pytest.mark.soak
def test_the_best_model_comes_back_with_its_classifier(tmp_path):
    args = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_classes_loss"}
    args |= {"greater_is_better": True, "multi_dataset_batch_sampler": "round_robin"}
    trainer = ours(tmp_path, make_several, several(), args, eval_dataset=several())
    trainer.train()
    assert trainer.state.best_global_step < trainer.state.global_step == 4
    assert trainer.evaluate()["eval_classes_loss"] == pytest.approx(
        trainer.state.best_metric, 1e-12
    )
    trainer.create_model_card()
    assert "`total_train_batch_size`: 7" in (tmp_path / "README.md").read_text()


def test_the_example_improves(tmp_path, capsys):
    rng = random.Random(0)
    for name, size in {"train": 48, "test": 12}.items():
        rows = [f"w{n % 6} w{rng.randrange(20, 24)},w{10 + n % 6}\n" for n in range(size)]
        (tmp_path / f"{name}.csv").write_text("text,category\n" + "".join(rows))
    static().save(str(tmp_path / "model"), create_model_card=False)
    options = [f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'run'}", "--lr=0.2"]
    intents.main([str(tmp_path), *options, "--steps=20", "--batch-size=6", "--micro-batch=6"])
    before, after = map(float, re.findall(r"accuracy (\S+)%", capsys.readouterr().out))
    assert before < 50
    assert after > 90


@pytest.mark.soak
def test_model_init_and_a_compiled_model(tmp_path):
    def compiled():
        model = encoder()
        model.compile(backend="eager")
        return model

    make_loss = matryoshka(Ranking)
    trainer = SameStepSentenceTransformerTrainer(
        model_init=compiled,
        args=arguments(tmp_path, max_steps=2),
        train_dataset=texts(),
        loss=make_loss,
        batch_size=7,
    )
    reference = stock(tmp_path, make_loss, texts(), steps_of(trainer))
    assert_same(outcome(trainer), outcome(reference), names=LOGGED)
