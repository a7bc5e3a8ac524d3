"""The models that are trained, with their collate functions and losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, GPT2Model

from benchmarks.texts import LONGEST, PRETRAINED

VOCABULARY = 2048


def _config(quick: bool, dropout: float = 0.0) -> GPT2Config:
    # Dropout would make padding dearer still on a CPU, and hide whether the peers' runs agree.
    return GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LONGEST,
        n_embd=8 if quick else 192,
        n_layer=1 if quick else 3,
        n_head=1 if quick else 3,
        attn_pdrop=dropout,
        embd_pdrop=dropout,
        resid_pdrop=dropout,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )


def small_gpt2(quick: bool, dropout: float = 0.0) -> nn.Module:
    return GPT2LMHeadModel(_config(quick, dropout))


def small_bert(quick: bool, dropout: float) -> nn.Module:
    """Of the small GPT-2's size."""
    like = _config(quick)
    config = BertConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=LONGEST,
        hidden_size=like.n_embd,
        intermediate_size=4 * like.n_embd,
        num_hidden_layers=like.n_layer,
        num_attention_heads=like.n_head,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return BertForMaskedLM(config)


def distilgpt2() -> nn.Module:
    model: nn.Module = GPT2LMHeadModel.from_pretrained(PRETRAINED, use_cache=False)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Weights mapped from a file escape the meter.
    return model


def pad(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Pads to the micro-batch's longest sequence."""
    labels = pad_sequence([sample["input_ids"] for sample in samples], True, -100)
    mask = (labels != -100).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": mask, "labels": labels}


def targets(batch: dict[str, Tensor], shift: int = 1) -> Tensor:
    return (batch["labels"][:, shift:] != -100).sum()


class DigitsMLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.layers(images), labels)}


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input + super().forward(input))


class SmallResNet(nn.Module):
    """Seven BatchNorm layers, for images of 3 x 32 x 32."""

    def __init__(self, quick: bool) -> None:
        super().__init__()
        width = 4 if quick else 32

        def normed(channels: int = width, stride: int = 1) -> list[nn.Module]:
            return [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)]

        self.layers = nn.Sequential(
            *normed(3, 2),
            nn.ReLU(),
            *(_Residual(*normed(), nn.ReLU(), *normed()) for _ in range(3)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(width, 10),
        )

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.layers(images), labels)}


class PairEncoder(nn.Module):
    """Embeds the two halves of each sequence."""

    def __init__(self, quick: bool) -> None:
        super().__init__()
        self.body = GPT2Model(_config(quick))

    def forward(self, input_ids: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        halves = input_ids.reshape(2 * len(input_ids), -1)
        embeddings = F.normalize(self.body(halves).last_hidden_state.mean(1))
        return embeddings[0::2], embeddings[1::2]


def info_nce(first: Tensor, second: Tensor) -> Tensor:
    return F.cross_entropy(first @ second.T / 0.05, torch.arange(len(first), device=first.device))
