"""Ragged token sequences, and the samples that a short run takes from them."""

import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from transformers import AutoTokenizer

PRETRAINED = "distilbert/distilgpt2"
LONGEST = 512
END_OF_TEXT = 50256

Tokens = list[int]
T = TypeVar("T")


def medquad(data: Path) -> list[Tokens]:
    return _gpt2_tokens([f"{row['question']} {row['answer']}" for row in _rows(data / "medquad")])


def medquad_pairs(data: Path) -> list[tuple[Tokens, Tokens]]:
    """Each question with its answer."""
    rows = _rows(data / "medquad")
    questions, answers = (
        _gpt2_tokens([row[side] for row in rows]) for side in ("question", "answer")
    )
    return [(question[:-1], answer) for question, answer in zip(questions, answers, strict=True)]


def ewt(data: Path) -> list[Tokens]:
    return _gpt2_tokens([" ".join(row["words"]) for row in _rows(data / "ud_ewt")])


def demo() -> list[Tokens]:
    """The demo's text, a token for each word or sign, so that nothing is downloaded."""
    from samestep.demo.text import paragraphs

    words = (re.findall(r"\w+|\S", paragraph) for paragraph in paragraphs())
    return _ended([[zlib.crc32(word.encode()) % END_OF_TEXT for word in row] for row in words])


def representative(items: list[T], count: int, size: Callable[[T], int]) -> list[T]:
    """`count` items at even quantiles of their size, in random order.

    A few steps drawn blindly could be far more or less ragged than the whole dataset.
    """
    ordered = sorted(items, key=size)
    quantiles = (np.random.default_rng(0).permutation(count) + 0.5) / count
    return [ordered[int(quantile * len(ordered))] for quantile in quantiles]


def equalized(sequences: list[Tokens], rows: int) -> list[Tokens]:
    """Each group of `rows` sequences recut to one length. Under `rows` tokens are left over."""
    recut: list[Tokens] = []
    for start in range(0, len(sequences), rows):
        tokens = np.concatenate(sequences[start : start + rows])
        recut += tokens[: len(tokens) - len(tokens) % rows].reshape(rows, -1).tolist()
    return recut


def _rows(folder: Path) -> list[dict[str, Any]]:
    with (folder / "train.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _gpt2_tokens(texts: list[str]) -> list[Tokens]:
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    return _ended(tokenizer(texts, truncation=True, max_length=LONGEST)["input_ids"])


def _ended(sequences: list[Tokens]) -> list[Tokens]:
    # The end token also gives a one-word sentence something to predict.
    return [[*tokens, END_OF_TEXT][:LONGEST] for tokens in sequences]
