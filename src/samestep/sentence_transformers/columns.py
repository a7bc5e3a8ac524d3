"""Reads from a dataset what the plan and the cut need: lengths, equal values and labels."""

import hashlib
import json
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.arguments import Integers
from samestep.errors import InputError
from samestep.rng.generators import preserved, seed_all

_ROWS_AT_ONCE = 1000
# Beyond so many samples, tokenising them all would hold up the start.
_TOKENISED_UP_TO = 50_000


def first_rows(dataset: Any, count: int) -> list[Any]:
    with preserved():
        seed_all(0)
        return [dataset[index] for index in range(min(count, len(dataset)))]


def collated(trainer: Any, rows: list[Any]) -> Any:
    with preserved():
        seed_all(0)
        return trainer.data_collator(rows)


def input_names(trainer: Any, dataset: Any) -> list[str]:
    others = {"dataset_name", *trainer.data_collator.valid_label_columns}
    return [name for name in first_rows(dataset, 1)[0] if name not in others]


def token_counts(trainer: Any, dataset: Any, *, is_exact: bool) -> Integers | None:
    """For each sample and column; None unless the columns are texts that get padded."""
    [first], names = first_rows(dataset, 1), input_names(trainer, dataset)
    if not all(isinstance(first[name], str) for name in names):
        return None
    counts, rate = list[Integers](), None
    for chunk in _chunks(dataset):
        sizes = np.array([list(map(len, chunk[name])) for name in names]).T
        if rate is not None:
            estimate = np.clip(np.ceil(sizes * rate), 1, trainer.model.max_seq_length)
            counts.append(estimate.astype(np.int64))
            continue
        rows = [dict(zip(chunk, row, strict=True)) for row in zip(*chunk.values(), strict=True)]
        if (found := _tokenised(trainer, rows)) is None:
            return None
        counts.append(found)
        if not is_exact and len(dataset) > _TOKENISED_UP_TO and found.shape == sizes.shape:
            rate = found.sum(0) / np.maximum(1, sizes.sum(0))
    return np.concatenate(counts)


def hashed_inputs(trainer: Any, dataset: Any) -> NDArray[np.uint64]:
    """For each sample and column. Equal values have equal hashes, whatever their column."""
    return _hashed(dataset, input_names(trainer, dataset))


def hashed_labels(trainer: Any, dataset: Any) -> NDArray[np.uint64]:
    [first], known = first_rows(dataset, 1), trainer.data_collator.valid_label_columns
    if not (names := [name for name in known if name in first]):
        raise InputError(
            f"`batch_sampler` groups by label, but the dataset has only the columns {list(first)}. "
            f"Name the labels' column one of {known}."
        )
    return _hashed(dataset, names[:1])[:, 0]


def _chunks(dataset: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, len(dataset), _ROWS_AT_ONCE):
        with preserved():
            seed_all(start)  # A transform may draw, and all ranks must find the same plan.
            chunk = dataset[start : start + _ROWS_AT_ONCE]
        yield chunk


def _tokenised(trainer: Any, rows: list[Any]) -> Integers | None:
    columns, _ = trainer.collect_features(collated(trainer, rows))
    counts = []
    for column in columns:
        if "cu_seq_lens_q" in column:
            counts.append(column["cu_seq_lens_q"].diff())
        elif getattr(column.get("attention_mask"), "ndim", 0) == 2:
            counts.append(column["attention_mask"].sum(1))
        else:
            return None
    return np.maximum(1, np.stack(counts, 1)).astype(np.int64) if counts else None


def _hashed(dataset: Any, names: list[str]) -> NDArray[np.uint64]:
    blocks = [
        np.stack([np.frombuffer(b"".join(map(_hash, chunk[name])), "<u8") for name in names], 1)
        for chunk in _chunks(dataset)
    ]
    return np.concatenate(blocks)


def _hash(value: Any) -> bytes:
    text = value if isinstance(value, str) else json.dumps(value, default=_plain)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()


def _plain(value: Any) -> Any:
    """A tensor, an image or a clip, in a form for JSON."""
    if hasattr(value, "tolist"):
        return value.tolist()
    stored = getattr(value, "_hf_encoded", value)
    return hashlib.sha256(pickle.dumps(stored)).hexdigest()
