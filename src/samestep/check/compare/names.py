"""Which reported numbers are losses or metrics. Timings and counters rightly follow the layout."""

import re
from collections.abc import Iterator, Sequence

_METRIC = re.compile(
    r"loss|acc(?!um|el)|error|perplex|precision|recall|score|entropy|objective|metric|correct"
    r"|recon|likelihood|penalty|reward|\b(err|r?mse|mae|f1|auc|auroc|ppl|nll|m?iou|dice|bleu"
    r"|rouge.?|bp[bc]|r2|kld?|elbo|b?ce|top.?|map|psnr|ssim|[wc]er|cost|xent|l[12])\b"
)
_HELD_OUT = re.compile(r"\b(val|valid|validation|eval|test|dev|held|heldout)\b")
_OTHER = re.compile(
    r"time|hp metric|per sec|speed|throughput|memory|flos|norm\b"
    r"|\b(scale|lr|sec|secs|seconds|ms|count)\b"
)
_COUNTER = re.compile(
    r"\b(steps?|epochs?|samples|examples|tokens|size|batch|batches|n|num|seen|iter|mfu)\b"
)
_NUMBER = re.compile(r"(?<![\w.])(?:-?\d+\.\d+(?:e[-+]?\d+)?|(\d+) ?/ ?([1-9]\d*))")
_ANY_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.(\d+))?(?:e([-+]?\d+))?")


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", " ", name.lower())


def is_held_out(name: str) -> bool:
    return bool(_HELD_OUT.search(_words(name)))


def is_metric(name: str) -> bool:
    words = _words(name)
    if _OTHER.search(words):
        return False
    return bool(_METRIC.search(words)) or (is_held_out(name) and not _COUNTER.search(words))


def is_housekeeping(name: str) -> bool:
    words = _words(name)
    return bool(_OTHER.search(words) or _COUNTER.search(words) or "learning rate" in words)


def printed_metrics(text: str) -> Iterator[tuple[str, float]]:
    """Each decimal or fraction in a line whose label names a result other than training's."""
    start = 0
    for match in _NUMBER.finditer(text):
        label, start = _words(text[start : match.start()]).strip(), match.end()
        label = " ".join(word for word in label.split() if not word.isdigit())
        if not is_metric(label) or "train" in label:
            continue
        if match[1] is None:
            yield label, float(match[0])
        elif _METRIC.search(label):  # "validation 3/7" is progress.
            yield label, int(match[1]) / int(match[2])


def printed_numbers(text: str) -> Iterator[tuple[str, float, float]]:
    """Each decimal in a line: the words before it, its value, and the worth of its last digit."""
    start = 0
    for match in _ANY_NUMBER.finditer(text):
        label, start = " ".join(_words(text[start : match.start()]).split()[-3:]), match.end()
        if match[1]:
            yield label, float(match[0]), 10.0 ** min(int(match[2] or 0) - len(match[1]), 300)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(repr, names[:8])) + more
