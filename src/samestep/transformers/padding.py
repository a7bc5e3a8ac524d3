"""Takes a micro-batch's padding out of its labels, inputs and predictions.

How much a sample is padded depends on its neighbours. What is left is what the sample gives when it
is collated alone, at the start of its row, and -100 after it, as Trainer pads between batches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.data.batches import map_leaves, tensors_in
from samestep.data.pack import IGNORED
from samestep.noise.draws import Draws


class Extent(NamedTuple):
    """Where the samples lie in the second dimension of one of a batch's tensors."""

    width: int
    rows: list[slice]


Extents = dict[str, Extent]


def collate_and_measure(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, Extents]:
    if not isinstance(samples, list):
        return collate(samples), {}
    copies = map_leaves(samples, lambda leaf: leaf)  # A collator may pop or pad in place.
    batch = collate(samples)
    if not isinstance(batch, Mapping):
        return batch, {}
    with Draws.suspended():
        alone = [collate([sample]) for sample in copies] if copies[1:] else [batch]
    extents = {}
    for name, whole in batch.items():
        parts: list[Any] = [each.get(name) for each in alone]
        if _has_rows(whole, len(parts)) and all(_has_rows(part, 1) for part in parts):
            extents[name] = _extent(whole, parts)
    if mask := extents.get("attention_mask"):
        # It shows the side even where a collator changes tokens at random.
        for name, extent in extents.items():
            if _lengths(extent) == _lengths(mask) and _is_padding_outside(batch[name], mask):
                extents[name] = mask
    return batch, extents


def _is_padding_outside(whole: Tensor, extent: Extent) -> bool:
    is_outside = torch.ones(whole.shape[:2], dtype=torch.bool)
    for marks, row in zip(is_outside, extent.rows, strict=True):
        marks[row] = False
    outside = whole[is_outside]
    return bool((outside == outside[:1]).all())


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and len(value) == rows


def _lengths(extent: Extent) -> list[int]:
    return [extent.width, *(row.stop - row.start for row in extent.rows)]


def _extent(whole: Tensor, parts: list[Tensor]) -> Extent:
    width, rows = whole.shape[1], []
    for row, [own] in zip(whole, parts, strict=True):
        spare = max(0, width - len(own))
        is_left = spare and row[spare:].equal(own) and not row[: len(own)].equal(own)
        rows.append(slice(spare, width) if is_left else slice(0, width - spare))
    return Extent(width, rows)


def unpadded(
    pieces: Sequence[Any], extents: Sequence[Extents], names: Callable[[int, Tensor], list[str]]
) -> list[Any]:
    """`pieces` holds one output of each micro-batch.

    `names(nth, tensor)` gives the batch's entries that the output's nth tensor may run along. It
    does so with the first that is as wide in every micro-batch.
    """
    leaves = [tensors_in(piece) for piece in pieces]
    if len(set(map(len, leaves))) != 1:
        return list(pieces)
    changed: dict[int, Tensor] = {}
    for nth, tensors in enumerate(zip(*leaves, strict=True)):
        for name in names(nth, tensors[0]):
            pairs = [(t, own.get(name)) for t, own in zip(tensors, extents, strict=True)]
            fitting = [(t, e) for t, e in pairs if e and t.shape[:2] == (len(e.rows), e.width)]
            if len(fitting) == len(pairs):
                changed |= {id(t): _rows(t, extent.rows, IGNORED) for t, extent in fitting}
                break
    return [map_leaves(piece, lambda leaf: changed.get(id(leaf), leaf)) for piece in pieces]


def _rows(tensor: Tensor, rows: list[slice], fill: int) -> Tensor:
    if all(row == slice(0, tensor.shape[1]) for row in rows):
        return tensor
    width = max(row.stop - row.start for row in rows)
    result = tensor.new_full(
        (len(rows), width, *tensor.shape[2:]), fill if tensor.is_signed() else 0
    )
    for target, source, row in zip(result, tensor, rows, strict=True):
        target[: row.stop - row.start] = source[row]
    return result


def generated_alone(tokens: Tensor, prompts: Extent | None, pad: int) -> Tensor:
    """Generated tokens, less the padding after them, and that of the `prompts` they start with."""
    if prompts is not None:
        pairs = zip(tokens, prompts.rows, strict=True)
        rows = [torch.cat([row[own], row[prompts.width :]]) for row, own in pairs]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad)
    used = (tokens != pad).any(0).nonzero()
    return tokens[:, : int(used.max()) + 1 if len(used) else 1]


def widened(tensors: list[Tensor], least: int, fill: int) -> list[Tensor]:
    width = max(least, *(each.shape[1] for each in tensors))
    return [torch.nn.functional.pad(t, (0, width - t.shape[1]), value=fill) for t in tensors]
