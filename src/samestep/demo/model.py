"""A small causal transformer over bytes, and its batches."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

CONTEXT = 256
IGNORED = -100
_BYTES, _WIDTH, _HEADS, _LAYERS = 256, 64, 2, 2


def encode(text: str) -> Tensor:
    return torch.tensor(list(text.encode()[: CONTEXT + 1]))


def collate(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Inputs and next bytes, padded to the longest sample of this micro-batch."""
    inputs = pad_sequence([sample[:-1] for sample in samples], batch_first=True)
    return inputs, pad_sequence([sample[1:] for sample in samples], True, IGNORED)


class _Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        )
        self.mix = nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            self.project(hidden).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        # Padding comes last, so a causal mask keeps it from every real position.
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return torch.add(hidden, self.dropout(self.feed_forward(hidden)))


class LanguageModel(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTES, _WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, _WIDTH))
        blocks = [_Block(dropout) for _ in range(_LAYERS)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _BYTES))

    def forward(self, inputs: Tensor) -> Tensor:
        """The logits, one row for each position."""
        hidden = self.embedding(inputs) + self.positions[: inputs.shape[1]]
        return torch.flatten(self.body(hidden), 0, 1)
