"""`pack`, and how a run tells it which rows to make."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from samestep.arguments import Integers
from samestep.data.packing import Packing, row_edges
from samestep.errors import InputError
from samestep.noise.draws import Draws
from samestep.noise.placement import Placement

IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


class Form(NamedTuple):
    """Rows that a trial asks for, whatever they cost."""

    per_row: int = 6
    filling: int = 0
    """Added to the fullest row."""


class Packer:
    """Entered around a call of `collate`, which may call `pack` at any depth.

    With no `packing` each sample gets a row, which is right for any causal model.
    """

    def __init__(self, packing: Packing | None, samples: int, form: Form | None = None) -> None:
        self.packing = packing
        self.placements: list[Placement] = []
        """One for each call."""
        self.has_boundaries = False
        """Whether the caller asked for them."""
        self._samples = samples
        self._form = form

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    @property
    def placement(self) -> Placement | None:
        """Where the micro-batch's samples lie, if rows are shared and that is clear."""
        is_clear = len(self.placements) == 1 and len(self.placements[0].lengths) == self._samples
        return self.placements[0] if is_clear and self.packing else None

    def place(self, lengths: list[int], *, in_one_row: bool) -> Placement:
        packing, form, ends = self.packing, self._form, list(accumulate(lengths))
        if in_one_row and packing is None:
            packing = Packing(has_rows=False)
        if packing is None:
            edges, rows, width = list(range(len(ends))), len(ends), max(lengths)
        elif form is not None:
            per_row = form.per_row if packing.has_rows and not in_one_row else len(ends)
            edges = list(range(0, len(ends), per_row))
            rows = len(edges)
            width = max(sum(lengths[edge : edge + per_row]) for edge in edges) + form.filling
        else:
            is_other = in_one_row and packing.has_rows
            rows, width = (1, ends[-1]) if is_other else packing.shape(lengths)
            edges = row_edges(ends, width)
        sizes = np.array(lengths)
        starts = np.array(ends) - sizes
        for row, (first, stop) in enumerate(pairwise([*edges, len(ends)])):
            starts[first:stop] += row * width - starts[first]
        self.placements.append(Placement(sizes, starts, rows, width))
        if (draws := Draws.current()) is not None:
            draws.placement = self.placement  # `collate` may go on to draw for the packed rows.
        return self.placements[-1]


_current: ContextVar[Packer | None] = ContextVar("packer", default=None)


def pack(samples: Sequence[Mapping[str, Any]], *, boundaries: bool = False) -> dict[str, Any]:
    """A `collate` for causal language models: samples end to end, in a few rows.

    Samples are dicts with `input_ids`, and perhaps `labels`. They keep their order, row by row,
    and only their first tokens have position 0. Those tokens and the filling have the label -100.

    With `boundaries` there is one row, and what a kernel for variable lengths needs, under
    transformers' names. A run asks for that by itself if its model uses flash attention.
    """
    if not isinstance(samples, Sequence) or not samples:
        raise InputError(f"`pack` was given {samples!r:.60}. Pass a list of samples.")
    tokens, targets = zip(*map(_tokens_and_labels, samples), strict=True)
    packer = _current.get() or Packer(Packing(), len(samples))
    packer.has_boundaries |= boundaries
    placement = packer.place(list(map(len, tokens)), in_one_row=boundaries)
    owners, places = placement.owners()
    is_real = places < placement.lengths[owners]
    input_ids, labels = np.zeros_like(places), np.full_like(places, IGNORED)
    input_ids[is_real], labels[is_real] = np.concatenate(tokens), np.concatenate(targets)
    labels[places == 0] = IGNORED
    # The filling's positions go on, but not past those that the model is known to take.
    positions = np.minimum(places, max(1, placement.lengths.max() - 1))
    arrays = {"input_ids": input_ids, "position_ids": positions, "labels": labels}
    batch: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if boundaries or (packer.packing is not None and packer.packing.has_boundaries):
        edges = np.append(placement.starts, placement.width).astype(np.int32)
        batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(edges)
        batch["max_length_q"] = batch["max_length_k"] = int(np.diff(edges).max())
    return batch


def _tokens_and_labels(sample: Any) -> tuple[Integers, Integers]:
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        raise InputError(
            f"`pack` takes dicts with `input_ids`, but a sample is {sample!r:.60}. Tokenise the "
            "dataset first."
        )
    if "seq_lengths" in sample:
        raise InputError(
            "A sample has `seq_lengths`, so it is packed already, and its parts would see each "
            "other. Give `pack` the samples as they were before."
        )
    tokens = labels = _row(sample, "input_ids")
    if sample.get("labels") is not None:
        labels = _row(sample, "labels", len(tokens))
    elif unread := [name for name in _MASKS if name in sample]:
        raise InputError(
            f"A sample has `{unread[0]}`, which `pack` does not read, so every token would be "
            f"trained on. Give it `labels` that are {IGNORED} where that mask is 0."
        )
    if sample.get("attention_mask") is not None:
        is_real = _row(sample, "attention_mask", len(tokens)) != 0
        tokens, labels = tokens[is_real], labels[is_real]
    # An empty sample takes one slot, so that positions still count the samples.
    return (tokens, labels) if len(tokens) else (np.zeros(1, np.int64), np.zeros(1, np.int64))


def _row(sample: Mapping[str, Any], name: str, length: int | None = None) -> Integers:
    value = sample[name]
    row = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    if row.ndim != 1 or (row.size and row.dtype.kind not in "biu"):
        raise InputError(
            f"A sample's `{name}` is {value!r:.60}. `pack` needs a flat sequence of whole numbers, "
            "one for each token."
        )
    if length not in (None, len(row)):
        raise InputError(
            f"A sample has {length} `input_ids` and {len(row)} `{name}`. `pack` needs one for each "
            "token; the model shifts the labels."
        )
    return row.astype(np.int64, copy=False)
