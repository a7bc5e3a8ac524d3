"""Notices for logged numbers whose mean over the micro-batches may not be what the user meant.

Nothing shows what a number is a mean of, so its name decides what is said, and never its value.
"""

import re
from functools import cache
from typing import Any

_NOT_MEANS = "ppl|perplexity|rmse|f1(score)?|auc|auroc|r2|mcc|pearson|spearman"
_SOMETIMES_MEANS = "precision|recall|bleu|m?iou|std"


def _has_word(name: str, words: str) -> bool:
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", name.lower()))


def is_no_mean(name: str) -> bool:
    return _has_word(name, _NOT_MEANS)


@cache
def about_kind(name: str) -> str | None:
    if _has_word(name, f"{_NOT_MEANS}|{_SOMETIMES_MEANS}"):
        return (
            f'"{name}" is averaged over micro-batches. Its name suggests that it is not a mean, '
            "and then it depends on the layout. Log a torchmetrics object or the very value that "
            "it returns, or work it out from logged means in a hook that ends the batch or epoch."
        )
    return None


def about_weight(name: str, batch_size: Any, rows: int) -> str | None:
    if "loss" not in name.lower() and batch_size is None:
        return (
            f'"{name}" is averaged as a mean over `count`, like the loss. To confirm that, or if '
            "it is a mean over something else, pass that number as its `batch_size`."
        )
    if "loss" in name.lower() and isinstance(batch_size, int) and batch_size == rows:
        return (
            f'"{name}" is logged with `batch_size` set to the samples, and is averaged so. If it '
            "is a mean over `count`, as the loss is, remove `batch_size`."
        )
    return None


def about_fixed_size(name: str) -> str:
    return (
        f'"{name}" is logged with the same `batch_size` for micro-batches of different sizes, so '
        "its mean depends on the layout. Pass each batch's real size, such as `len(x)`."
    )


def about_no_weight(name: str) -> str:
    return (
        f'"{name}" is a plain number beside a loss whose terms do not count samples. Nothing says '
        "what it is a mean over, so its value would follow the layout. Log a `Mean`, or pass the "
        "number of things that it is over as `batch_size`."
    )


def about_mean_metric(name: str) -> str:
    return (
        f'The MeanMetric "{name}" is given one number beside a loss whose terms do not count '
        "samples, so its value would follow the layout. Pass it the number of things that the "
        "number is a mean over as its `weight`, or log a `Mean`."
    )


def about_mixture(name: str) -> str:
    return f'"{name}" was logged as a term and as a plain number. Log the same kind every time.'
