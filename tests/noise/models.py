"""Models that draw noise, in the form of `honest_models`."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import samestep as ss
from samestep import Mean
from samestep.data.batches import map_leaves
from tests.engine import honest_models
from tests.engine.honest_models import WORDS, mlp, own_loss, padded, pretrained_kind, text, vector


def in_float64(leaf):
    return leaf.double() if leaf.is_floating_point() else leaf


def prepared(make, size=12):
    torch.manual_seed(0)
    model, sample, collate, loss = make()
    return model.double(), map_leaves([sample() for _ in range(size)], in_float64), collate, loss


def train(
    make, *, wrap=None, batch_size=6, steps=3, lengths=False, seed=0, norm_group=None, **options
):
    """The weights' change, in float64."""
    model, data, collate, loss = prepared(make)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    if wrap:
        loss = wrap(model, loss) or loss
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.05))
    lengths = [len(each) for each in data] if lengths else None
    plan = ss.Plan(
        len(data),
        batch_size=batch_size,
        steps=steps,
        lengths=lengths,
        seed=seed,
        norm_group=norm_group,
    )
    options |= {"collate": collate, "progress": False}
    with ss.Run(plan, data, state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, loss)
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return nn.utils.parameters_to_vector(whole).detach() - before


def gap(first, second):
    return float((first - second).abs().max())


def language_model(name, side="right", **config):
    """With a loss of its own, since transformers' is computed in float32."""

    def make():
        model = pretrained_kind(name, "CausalLM", **config)

        def loss(ids):
            mask = ids != 0
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            logits = model(ids, attention_mask=mask, position_ids=positions).logits[:, :-1]
            kept = mask[:, 1:] & mask[:, :-1]
            return Mean(F.cross_entropy(logits[kept], ids[:, 1:][kept], reduction="none"))

        return model, text, lambda rows: pad_sequence(rows, True, padding_side=side), loss

    return make


def tokens(body, *layers, side="right"):
    """`body(states, mask, *layers)` gives each token new states."""

    def make():
        embedding, *own = model = nn.ModuleList([nn.Embedding(WORDS, 8), *(f() for f in layers)])

        def loss(ids):
            return Mean((body(embedding(ids), ids != 0, *own)[ids != 0] - 1) ** 2)

        return model, text, lambda rows: pad_sequence(rows, True, padding_side=side), loss

    return make


def vectors(body, *layers):
    """`body(states, *layers)` gives each sample new states."""

    def make():
        first, *own = model = nn.ModuleList([nn.Linear(8, 6), *(f() for f in layers)])
        return model, vector, None, lambda batch: Mean((body(first(batch[0]), *own) - 1) ** 2)

    return make


def translating(x, mask, transformer):
    """Sequence first, with a target that is padded otherwise than the source."""
    short = torch.arange(x.shape[1]) < (mask.sum(1, keepdim=True) + 1) // 2
    width = int(short.sum(1).max())
    target, kept = x[:, :width].transpose(0, 1), short[:, :width]
    padding = {"src_key_padding_mask": ~mask, "memory_key_padding_mask": ~mask}
    states = transformer(x.transpose(0, 1), target, tgt_key_padding_mask=~kept, **padding)
    return x + (states.transpose(0, 1) * kept[..., None]).sum(1, keepdim=True)


def attending(x, mask, attention):
    """With its weights, torch folds batch x heads together."""
    return attention(x, x, x, key_padding_mask=~mask, need_weights=True)[0]


def time_major(x, _):
    flat = x.transpose(0, 1).flatten(0, 1)
    return F.dropout(flat, 0.3).unflatten(0, (-1, len(x))).transpose(0, 1)


def stepwise(x, _, cell, dropout):
    """How often it draws follows the width, and a coin decides for all, as in teacher forcing."""
    states = [torch.zeros_like(x[:, 0])]
    for column in x.unbind(1):
        is_forced = torch.rand(()) < 0.7 or random.random() < 0.3
        states.append(cell(dropout(column) if is_forced else states[-1], states[-1]))
    return dropout(torch.stack(states[1:], 1))


def checkpointed(is_reentrant):
    def body(x, block):
        return checkpoint(
            block, checkpoint(block, x, use_reentrant=is_reentrant), use_reentrant=False
        )

    return vectors(body, lambda: mlp(6, 6))


def coins(x, *layers):
    for layer in layers:
        x = x if torch.rand([]) < 0.4 or np.random.rand() < 0.2 else x + layer(x)
    return x


def distributions(x):
    kinds, rate = torch.distributions, x.exp()
    drawn = [
        kinds.Normal(x, 1).rsample(),
        kinds.Normal(x, rate).sample(),
        kinds.Laplace(x, 1).rsample(),
        kinds.Gamma(rate, 1).rsample(),
        kinds.Dirichlet(rate).rsample(),
        kinds.StudentT(5 + rate).rsample((2,)).mean(0),
        kinds.Poisson(rate).sample(),
        kinds.Binomial(9, logits=x).sample(),
        kinds.Bernoulli(logits=x).sample(),
        kinds.OneHotCategorical(logits=x).sample((3,)).sum(0),
        F.gumbel_softmax(x),
        torch.multinomial(rate, 6),
    ]
    return x * sum(drawn) / 20


def masked_language_model():
    from transformers import DataCollatorForLanguageModeling

    class Tokenizer:
        mask_token, padding_side, pad_token, pad_token_id = "mask", "right", "pad", 0

        def __len__(self):
            return WORDS

        def convert_tokens_to_ids(self, _):
            return 3

        def get_special_tokens_mask(self, ids, **_):
            return [each == 0 for each in ids]

    collator = DataCollatorForLanguageModeling(Tokenizer(), mlm_probability=0.4)
    model = pretrained_kind("bert", "MaskedLM")

    def collate(rows):
        return collator(rows) | {"attention_mask": padded(rows) != 0}

    return model, text, collate, own_loss(model, honest_models.labels)


def looping_collate():
    model, sample, _, loss = vectors(lambda x: x)()

    def collate(samples):
        return [torch.stack([x.flip(0) if torch.rand(1) < 0.5 else x for x, _ in samples])]

    return model, sample, collate, loss


def layer_of(kind, *arguments, **options):
    return lambda: kind(*arguments, **options)


def all_dropouts():
    kinds = (nn.Dropout, nn.Dropout1d, nn.AlphaDropout, nn.FeatureAlphaDropout)
    layers = [nn.Unflatten(1, (3, 2)), *(kind(0.2) for kind in kinds), nn.RReLU()]
    layers += [
        nn.Unflatten(2, (2, 1)),
        nn.Dropout2d(0.2),
        nn.Unflatten(3, (1, 1)),
        nn.Dropout3d(0.2),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, 6), nn.Dropout(0.2, inplace=True))


class _Residual(nn.Sequential):
    def forward(self, x):
        kept = x.new_empty(len(x), 1, 1, 1).bernoulli_(0.7) / 0.7  # Stochastic depth.
        return (x + kept * super().forward(x)).relu()


def resnet():
    def normed(channels=4):
        return nn.Conv2d(channels, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)

    blocks = (_Residual(*normed(), nn.ReLU(), *normed()) for _ in range(2))
    model = nn.Sequential(*normed(3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), mlp(4))
    return model, honest_models.image, None, honest_models.classified(model)


HONEST = honest_models.MODELS
ATTENTION = layer_of(nn.MultiheadAttention, 8, 2, 0.3, batch_first=True)
TRANSFORMER = layer_of(nn.Transformer, 8, 2, 1, 1, 16, 0.2)

LIBRARIES = {
    "gpt2": language_model("gpt2"),
    "gpt2, padded on the left": language_model("gpt2", "left"),
    "bert": masked_language_model,
    "t5": HONEST["t5"],
    "llama": language_model("llama", attention_dropout=0.2),
    "opt, layer drop": language_model("opt", ffn_dim=48, word_embed_proj_dim=32, layerdrop=0.4),
    "convnext, drop path": HONEST["convnext, drop path"],
}
PLAIN = {
    "transformer": tokens(translating, TRANSFORMER),
    "lstm": tokens(
        lambda x, _, f: f(x)[0], layer_of(nn.LSTM, 8, 8, 3, dropout=0.3, batch_first=True)
    ),
    "gru, sequence first": tokens(
        lambda x, _, f: f(x.transpose(0, 1))[0].transpose(0, 1),
        layer_of(nn.GRU, 8, 8, 2, dropout=0.3),
    ),
    "packed lstm": HONEST["packed lstm"],
    "diffusion": HONEST["diffusion"],
    "contrastive": HONEST["contrastive"],
    "gradient penalty": HONEST["gradient penalty"],
    "all dropouts": vectors(lambda x, f: f(x), all_dropouts),
    "distributions": vectors(distributions),
    "batch x heads": tokens(attending, ATTENTION),
    "batch x heads, padded on the left": tokens(attending, ATTENTION, side="left"),
    "batch x tokens": tokens(lambda x, _: F.dropout(x.flatten(0, 1), 0.3).view_as(x)),
    "tokens x batch": tokens(time_major),
    "tokens x batch, padded on the left": tokens(time_major, side="left"),
    "two views": vectors(lambda x: sum(F.dropout(torch.cat([x, -2 * x]), 0.3).chunk(2))),
    "samples last": vectors(lambda x: F.dropout(x.T, 0.3).T),
    "as wide as a step is long": vectors(lambda x: x @ torch.randn(6, 6).double() + torch.randn(6)),
    "squeezed": vectors(lambda x: F.dropout(x.squeeze(), 0.3).view_as(x)),
    "stepwise": tokens(stepwise, layer_of(nn.GRUCell, 8, 8), layer_of(nn.Dropout, 0.3)),
    "coins": vectors(coins, *[lambda: mlp(6, 6)] * 4),
    "checkpointed": checkpointed(False),
    "checkpointed, reentrant": checkpointed(True),
    "a loop over rows": vectors(lambda x: torch.stack([F.dropout(row, 0.3) for row in x])),
    "a loop in collate": looping_collate,
    "vmap": vectors(torch.vmap(lambda row: F.dropout(row, 0.3), randomness="different")),
}
if hasattr(torch.jit, "script"):  # Gone in torch 2.16.
    PLAIN["scripted"] = vectors(lambda x, f: f(x), lambda: torch.jit.script(mlp(6, 6)))
