"""A tiny encoder, untidy texts, and the stock trainer on given steps as the reference."""

import random
import tempfile
import warnings
from functools import cache

import torch
import transformers
from datasets import Dataset, DatasetDict
from safetensors.torch import save_file
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.trainer_callback import PrinterCallback

from samestep.rng import seeds
from samestep.rng.generators import seed_all
from samestep.sentence_transformers import SameStepSentenceTransformerTrainer
from tests.transformers_adapter import support

__all__ = ["losses", "modules"]

WORDS = ["[PAD]", "[UNK]", "query", "passage", *(f"w{n}" for n in range(30))]
WIDTH, SIZE, BATCH, SEED = 8, 16, 7, 42
"""An epoch's last step has two samples, so one of three ranks gets none."""


@cache
def _saved_bert(seed, dropout):
    folder = tempfile.TemporaryDirectory()
    words = WORDS[:2] + random.Random(seed).sample(WORDS[2:], len(WORDS) - 2)
    vocabulary = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    tokenizer.save_pretrained(folder.name)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=WIDTH,
        max_position_embeddings=16,
        initializer_range=0.4,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    torch.manual_seed(seed)
    # The model's `save_pretrained` writes on rank 0 only.
    config.dtype = torch.float64
    config.save_pretrained(folder.name)
    weights = transformers.BertModel(config).double().state_dict()
    save_file(weights, f"{folder.name}/model.safetensors", {"format": "pt"})
    return folder


def layers(seed=0, dropout=0.0, **pooling):
    transformers.logging.disable_progress_bar()
    return [modules.Transformer(_saved_bert(seed, dropout).name), modules.Pooling(WIDTH, **pooling)]


def encoder(*args, stack=None, **keywords):
    model = SentenceTransformer(modules=stack or layers(*args, **keywords), device="cpu").double()
    # Model cards take most of a tiny run's time.
    model.model_card_data.generate_widget_examples = False
    model.model_card_data.local_files_only = True
    return model


def texts(columns=2, label=None, size=SIZE, seed=0):
    rng = random.Random(seed)
    data = {
        name: [" ".join(rng.choices(WORDS[4:], k=rng.randint(2, 11))) for _ in range(size)]
        for name in ("anchor", "positive", "negative", "negative_2")[:columns]
    }
    return Dataset.from_dict(data | ({"label": [label(rng) for _ in range(size)]} if label else {}))


def arguments(folder, **changes):
    shared = support.arguments(folder)  # It also tells Accelerate of the ranks.
    names = ("use_cpu", "report_to", "disable_tqdm", "logging_steps", "save_strategy")
    defaults = {name: getattr(shared, name) for name in names} | {
        "optim": "sgd",
        "learning_rate": 0.02,
        "max_grad_norm": 0,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 2,
    }
    return SentenceTransformerTrainingArguments(str(folder), **(defaults | changes))


def ours(folder, make_loss, data, args=None, model=None, kind=None, **keywords):
    model = model or encoder()
    torch.manual_seed(1)
    loss = make_loss(model)
    keywords = keywords if "batch_tokens" in keywords else {"batch_size": BATCH, **keywords}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`dataloader_drop_last`")
        trainer = (kind or SameStepSentenceTransformerTrainer)(
            model, arguments(folder, **(args or {})), data, loss=loss, **keywords
        )
    trainer.remove_callback(PrinterCallback)
    return trainer


def steps_of(trainer):
    plan = trainer.plan
    return [plan.samples(number + 1) for number in range(plan.steps)]


def stock(folder, make_loss, data, steps, args=None, model=None, **keywords):
    """It takes each of `steps` as one batch, in training and in evaluation."""

    class Given(SentenceTransformerTrainer):
        batches = steps

        def get_batch_sampler(self, *_, **__):
            return torch.utils.data.BatchSampler([], 1, False) if is_several else self.batches

        def get_multi_dataset_batch_sampler(self, *_, **__):
            return self.batches

        def compute_loss(self, *args, **kwargs):
            seed_all(seeds.combine(SEED, self.state.global_step + 1, 0))  # For a loss's own draws.
            if self.optimizer:
                self.optimizer.zero_grad()  # Before 6.2, a loss's own gradients would add up.
            return super().compute_loss(*args, **kwargs)

    is_several = isinstance(data, dict | DatasetDict)
    model = model or encoder()
    torch.manual_seed(1)
    loss = make_loss(model)
    plain = {"batch_sampler": "batch_sampler", "num_train_epochs": 1, "save_strategy": "no"}
    plain |= {"gradient_accumulation_steps": 1}
    trainer = Given(model, arguments(folder, **(args or {}) | plain), data, loss=loss, **keywords)
    trainer.remove_callback(PrinterCallback)
    return trainer


def outcome(trainer, **resume):
    """The weights of the model and the losses after training, and what was logged."""
    trainer.train(**resume)
    own = trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]
    weights = torch.nn.ModuleList([trainer.model, *own]).parameters()
    logs = [
        {name: value for name, value in row.items() if "second" not in name and "time" not in name}
        for row in trainer.state.log_history[:-1]
    ]
    return torch.cat([each.detach().flatten() for each in weights]), logs


def assert_same(found, expected, *, names=None, tolerance=1e-10):
    """With `names`, the logs are the stock trainer's, which sums its losses in float32."""
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=tolerance)
    assert len(found[1]) == len(expected[1]) > 0
    for row, other in zip(found[1], expected[1], strict=True):
        assert names or row.keys() == other.keys()
        torch.testing.assert_close(
            {name: float(row[name]) for name in names or row},
            {name: float(other[name]) for name in names or row},
            rtol=1e-6 if names else tolerance,
            atol=tolerance,
        )


LOGGED = ("loss", "grad_norm", "learning_rate", "step")
