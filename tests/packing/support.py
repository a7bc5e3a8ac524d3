"""Small causal models, ragged samples, and a padded whole-batch loop that knows no samestep."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import samestep as ss

VOCABULARY, LONGEST, RATE = 23, 20, 0.3


def samples(size=29, seed=0):
    """One has a single token, one is the longest, and some have a prompt with no labels."""
    generator = np.random.default_rng(seed)
    lengths = [1, LONGEST, *generator.integers(2, 12, size - 2)]
    found = []
    for nth, length in enumerate(lengths):
        tokens = generator.integers(1, VOCABULARY, length).tolist()
        prompt = length // 2 * (nth % 3 == 0)
        found.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return found


def lengths_of(data):
    return [len(sample["input_ids"]) for sample in data]


def pad(rows):
    ids, labels = ([torch.as_tensor(r[name]) for r in rows] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], True),
        "labels": pad_sequence(labels, True, -100),
    }


def flatten(rows):
    """A user's own packing, into one row."""
    ids, labels = (torch.tensor([t for r in rows for t in r[n]]) for n in ("input_ids", "labels"))
    positions = torch.cat([torch.arange(length) for length in lengths_of(rows)])
    labels[positions == 0] = -100
    return {"input_ids": ids[None], "position_ids": positions[None], "labels": labels[None]}


class Own(nn.Module):
    """Sequence-first, with heads folded into the batch, and no row wider than `LONGEST`."""

    def __init__(self, dropout=0.0, separates=True):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, 8), nn.Embedding(LONGEST, 8)
        self.attention = nn.MultiheadAttention(8, 2, dropout)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(8, VOCABULARY)
        self.separates = separates

    def forward(self, input_ids, position_ids=None, **_):
        rows, width = input_ids.shape
        slots = torch.arange(width)
        positions = slots.expand(rows, -1) if position_ids is None else position_ids
        sample = (positions == 0).cumsum(1) * self.separates
        hidden = (slots > slots[:, None]) | (sample[:, None] != sample[:, :, None])
        kept = self.drop(torch.ones(rows, width, dtype=self.head.weight.dtype))
        x = (self.tokens(input_ids) * kept[..., None] + self.places(positions)).transpose(0, 1)
        x = x + self.attention(x, x, x, attn_mask=hidden.repeat_interleave(2, 0))[0]
        flat = self.drop(self.drop(x).transpose(0, 1).flatten(0, 1))
        return {"logits": self.head(flat).view(rows, width, -1)}


def make_model(kind="gpt2", dropout=0.0, **changes):
    torch.manual_seed(0)
    if kind == "own":
        return Own(dropout, **changes).double()
    import transformers

    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    wide = {"hidden_size": 8, "intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4}
    own = {
        "gpt2": rates | {"n_embd": 8},
        "llama": wide | {"attention_dropout": dropout},
        "mixtral": wide | {"num_local_experts": 3, "experts_implementation": "eager"},
        "roberta": {"hidden_size": 8, "intermediate_size": 8, "is_decoder": True},
        "llama4_text": wide | {"moe_layers": [], "intermediate_size_mlp": 8, "no_rope_layers": [0]},
        "bloom": {"hidden_size": 8},
    }[kind]
    settings = own | {"num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}
    settings["max_position_embeddings"] = 4 * LONGEST
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0,
        **settings | changes,
    )
    return transformers.AutoModelForCausalLM.from_config(config).double().train()


def token_losses(model, batch):
    logits = model(**{name: each for name, each in batch.items() if name != "labels"})["logits"]
    labels = batch["labels"][:, 1:]
    return F.cross_entropy(logits[:, :-1].mT, labels, reduction="none"), labels != -100


def by_token(model, batch):
    losses, is_target = token_losses(model, batch)
    return ss.Mean(losses, where=is_target)


def sample_losses(model, batch):
    """Each sample's mean, for padded and for packed batches."""
    losses, is_target = token_losses(model, batch)
    if "position_ids" not in batch:
        return losses.sum(1) / is_target.sum(1).clamp(min=1)
    starts = batch["position_ids"] == 0
    owners = (starts.flatten().cumsum(0) - 1).view_as(starts)[:, 1:].flatten()
    sums, counts = (
        losses.new_zeros(int(starts.sum())).index_add(0, owners, each.flatten().to(losses))
        for each in (losses, is_target)
    )
    return sums / counts.clamp(min=1)


def make_plan(data, **changes):
    settings = {"batch_size": 13, "epochs": 2, "lengths": lengths_of(data)}
    return ss.Plan(len(data), **settings | changes)


def weights(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def whole_batches(model, data, plan):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for number in range(1, plan.steps + 1):
        losses, is_target = token_losses(model, pad([data[n] for n in plan.samples(number)]))
        optimizer.zero_grad()
        (losses.sum() / is_target.sum()).backward()
        optimizer.step()
    return weights(model)


def train(model, loss=by_token, *, plan=None, data=None, seen=None, **options):
    """The weights, and each step's result."""
    data = data or samples()
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), RATE))
    options = {"collate": ss.pack, "packed": True, "progress": False} | options

    def watched(batch):
        if seen is not None:
            seen(batch)
        return loss(model, batch)

    with ss.Run(plan or make_plan(data), data, state={"net": learner}, **options) as run:
        results = [dict(step.update(learner, watched)) for step in run]
    return weights(model), results


def padded(model, loss=by_token, **options):
    return train(model, loss, collate=pad, packed=False, **options)


def assert_same(first, second, tolerance=1e-11):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)
