"""Ordinary models and losses, in which no sample depends on another.

Each function returns a model, a function that makes a sample, a `collate`, and a loss.
"""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from samestep import Joint, Mean, Sum

WORDS = 50


def text():
    return torch.randint(4, WORDS, (int(torch.randint(3, 14, ())),))


def padded(rows, value=0):
    return pad_sequence(list(rows), True, value)


def image():
    return torch.randn(3, 16, 16), torch.randint(5, ())


def vector():
    return torch.randn(8), torch.randint(5, ())


def mlp(inputs=8, outputs=5):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, outputs))


def classified(model, **options):
    return lambda batch: Mean(
        F.cross_entropy(model(batch[0]), batch[1], reduction="none", **options)
    )


def pretrained_kind(name, head, **config):
    import transformers

    sizes = {
        "vocab_size": WORDS,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(name, **sizes | config)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def causal(name, **config):
    def collate(rows):
        ids = padded(rows)
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": padded(rows, -100)}

    def make():
        model = pretrained_kind(name, "CausalLM", **config)
        return model, text, collate, own_loss(model, lambda b: (b["labels"][:, 1:] != -100).sum())

    return make


def own_loss(model, count):
    return lambda batch: Mean.from_mean(model(**batch).loss, count(batch))


def labels(batch):
    return (batch["labels"] != -100).sum()


def encoder(name, head, **config):
    def collate(rows):
        ids = padded(rows)
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        if head == "SequenceClassification":
            return batch | {"labels": ids[:, 0] % 2}
        if head == "TokenClassification":
            return batch | {"labels": (ids % 2).masked_fill(ids == 0, -100)}
        if head == "Seq2SeqLM":
            return batch | {"labels": padded((row[: 2 + row[0] % 5] for row in rows), -100)}
        hidden = torch.bernoulli(torch.full(ids.shape, 0.3)).bool() & (ids != 0)
        other = torch.where(torch.rand(ids.shape) < 0.8, 3, torch.randint(WORDS, ids.shape))
        return batch | {"input_ids": other.where(hidden, ids), "labels": ids.where(hidden, -100)}

    def make():
        model = pretrained_kind(name, head, **config)
        return model, text, collate, own_loss(model, labels)

    return make


def vision(name, **config):
    def make():
        model = pretrained_kind(name, "ImageClassification", image_size=16, num_labels=5, **config)
        return model, image, None, classified(lambda x: model(x).logits, label_smoothing=0.1)

    return make


def checkpointed_llama():
    model, *rest = causal("llama", attention_dropout=0.1, use_cache=False)()
    model.gradient_checkpointing_enable()
    return model, *rest


def convnet():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.2)),
        *(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.ReLU(), nn.Flatten(), mlp(200)),
    )
    return model, image, None, classified(model)


def class_weights():
    model, weights = mlp(), torch.rand(5) + 0.1

    def loss(batch):
        mean = F.cross_entropy(model(batch[0]).float(), batch[1], weights)
        return Mean.from_mean(mean, weights[batch[1]].sum())

    return model, vector, None, loss


def packed_lstm():
    layers = nn.Embedding(WORDS, 8), nn.LSTM(8, 8, 2, dropout=0.3), nn.Linear(8, 2)
    embedding, recurrent, out = model = nn.ModuleList(layers)

    def loss(ids):
        packed = pack_padded_sequence(embedding(ids), (ids != 0).sum(1), True, False)
        return Mean(
            F.cross_entropy(out(recurrent(packed)[1][0][-1]), ids[:, 0] % 2, reduction="none")
        )

    return model, text, padded, loss


def contrastive():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
    embedding, _ = model = nn.ModuleList([nn.Embedding(WORDS, 16), layer])

    def encode(ids):
        return F.normalize(layer(embedding(ids), src_key_padding_mask=ids == 0)[:, 0])

    return model, text, padded, Joint(encode, lambda rows: (rows @ rows.T).logsumexp(1).mean())


def ctc():
    model = nn.Sequential(nn.Embedding(WORDS, 8), mlp(8, 6))

    def loss(ids):
        scores, lengths = model(ids).float().log_softmax(-1).transpose(0, 1), (ids != 0).sum(1)
        return Mean(F.ctc_loss(scores, 1 + ids[:, :1] % 5, lengths, lengths**0, reduction="none"))

    return model, text, padded, loss


def variational():
    encode, decode = model = nn.ModuleList([mlp(8, 6), mlp(3, 8)])

    def loss(batch):
        mean, spread = encode(batch[0]).float().chunk(2, 1)
        code = torch.distributions.Normal(mean, spread.exp())
        divergence = torch.distributions.kl_divergence(code, torch.distributions.Normal(0, 1))
        rebuilt = decode(code.rsample().to(batch[0].dtype))
        return Mean((rebuilt - batch[0]) ** 2) + 1e-3 * Sum(divergence)

    return model, vector, None, loss


def diffusion(times):
    def make():
        model = mlp(9, 8)
        nn.init.zeros_(model[-1].weight)

        def loss(batch):
            x = batch[0]
            t, noise = times(len(x))[:, None].to(x), torch.randn_like(x)
            return Mean((model(torch.cat([t * x + (1 - t) * noise, t], 1)) - noise) ** 2)

        return model, vector, None, loss

    return make


def gradient_penalty():
    model = mlp(8, 1)
    nn.utils.parametrizations.spectral_norm(model[0])

    def loss(batch):
        mixed = (torch.rand(len(batch[0]), 1).to(batch[0]) * batch[0]).requires_grad_()
        [slope] = torch.autograd.grad(model(mixed).sum(), mixed, create_graph=True)
        return Mean(model(batch[0])) + 10 * Mean((slope.norm(dim=1) - 1) ** 2)

    return model, vector, None, loss


def distillation():
    """The student starts as the teacher, so one term's gradient is rounding alone."""
    student, teacher = model = nn.ModuleList([mlp().eval(), mlp().eval().requires_grad_(False)])
    teacher.load_state_dict(student.state_dict())

    def loss(batch):
        own, other = (each(batch[0]).log_softmax(1) for each in (student, teacher))
        kept = Mean(F.kl_div(own, other, reduction="none", log_target=True).sum(1))
        penalty = Mean.from_mean(student[0].weight.square().sum(), len(own))
        return Mean(F.nll_loss(own, batch[1], reduction="none")) + kept + 1e-4 * penalty

    return model, vector, None, loss


def recommender():
    table, out = model = nn.ModuleList([nn.Embedding(WORDS, 8, max_norm=1), mlp(8, 1)])

    def loss(ids):
        score = out(table(torch.stack([ids[:, 0], torch.randint(WORDS, (len(ids),))], 1)))
        return Mean(-F.logsigmoid(score[:, 0] - score[:, 1]))

    return model, text, padded, loss


def sparse_table():
    model = nn.EmbeddingBag(WORDS, 5, sparse=True, padding_idx=0)
    return model, text, padded, lambda ids: Mean(model(ids) ** 2)


def sampled(draw):
    def make():
        model = nn.Sequential(mlp(), nn.RReLU())
        return model, vector, None, lambda batch: Mean(draw(model(batch[0]).float().exp()) ** 2)

    return make


def augmented_in_collate():
    def collate(samples):
        rows = [x.flip(0) if random.random() < 0.5 else x for x, _ in samples]
        noise = torch.from_numpy(np.random.randn(len(rows), 8)).to(rows[0])
        return torch.stack(rows) + noise, torch.stack([y for _, y in samples])

    model = mlp()
    return model, vector, collate, classified(model)


def packed_documents():
    embedding, project = model = nn.ModuleList([nn.Embedding(WORDS, 8), nn.Linear(8, 24)])

    def collate(rows):
        return torch.cat(rows), torch.cat([torch.full_like(row, n) for n, row in enumerate(rows)])

    def loss(batch):
        ids, document = batch
        mask = (document[:, None] == document).tril()
        parts = project(embedding(ids))[None].chunk(3, -1)
        return Mean(F.scaled_dot_product_attention(*parts, mask, dropout_p=0.1) ** 2)

    return model, text, collate, loss


SEQUENCES = {"decoder_start_token_id": 0, "d_ff": 48, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
DROPPED = {"attention_dropout": 0.1, "num_key_value_heads": 2}

MODELS = {
    "gpt2": causal("gpt2"),
    "llama": causal("llama", **DROPPED),
    "llama, checkpointed": checkpointed_llama,
    "llama, dynamic rope": causal(
        "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "gemma2": causal("gemma2", head_dim=8, sliding_window=4, **DROPPED),
    "opt, layer drop": causal("opt", ffn_dim=48, word_embed_proj_dim=32, layerdrop=0.2),
    "mixtral": causal("mixtral", num_local_experts=4, router_jitter_noise=0.1, **DROPPED),
    "bert, masked": encoder("bert", "MaskedLM"),
    "roberta, classes": encoder("roberta", "SequenceClassification"),
    "distilbert, tags": encoder("distilbert", "TokenClassification", hidden_dim=48),
    "t5": encoder("t5", "Seq2SeqLM", d_kv=8, num_decoder_layers=2, **SEQUENCES),
    "bart": encoder("bart", "Seq2SeqLM", decoder_layers=2, decoder_attention_heads=4, **SEQUENCES),
    "vit": vision("vit", patch_size=4, hidden_dropout_prob=0.1),
    "convnext, drop path": vision(
        "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 2], drop_path_rate=0.2
    ),
    "convnet": convnet,
    "class weights": class_weights,
    "packed lstm": packed_lstm,
    "contrastive": contrastive,
    "ctc": ctc,
    "variational": variational,
    "diffusion": diffusion(lambda n: torch.randint(1000, (n,)) / 1000),
    "diffusion, stratified": diffusion(lambda n: (torch.rand(()) + torch.arange(n) / n) % 1),
    "diffusion, numpy": diffusion(lambda n: torch.from_numpy(np.random.rand(n))),
    "gradient penalty": gradient_penalty,
    "distillation": distillation,
    "recommender": recommender,
    "sparse table": sparse_table,
    "beta": sampled(lambda rate: torch.distributions.Beta(rate, 1).rsample()),
    "poisson": sampled(lambda rate: rate * torch.poisson(rate.detach())),
    "augmented in collate": augmented_in_collate,
    "packed documents": packed_documents,
}
